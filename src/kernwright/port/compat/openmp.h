// OpenMP's routines as they are for one thread, where hipcc has no OpenMP. This is C too.
#if __has_include(<omp.h>)
#include <omp.h>
#elif !defined(KW_ONE_THREAD)
#define KW_ONE_THREAD
#include <time.h>
#include <unistd.h>
static inline void omp_set_num_threads(int count) {}
static inline int omp_get_thread_num(void) { return 0; }
static inline int omp_get_num_threads(void) { return 1; }
static inline int omp_get_max_threads(void) { return 1; }
static inline int omp_get_num_procs(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
static inline double omp_get_wtime(void) {
  struct timespec now;
  return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec + 1e-9 * now.tv_nsec;
}
#endif
