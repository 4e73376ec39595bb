// nvcc includes these unasked. Without them, the host computes cos(1.f) as a double.
#include <math.h>
#include <stdlib.h>
