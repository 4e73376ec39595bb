// A sum whose last bits depend on the order of threads, beside a pointer. Its input comes from a file.
#include <stdio.h>

struct Sums {
    float total, *next, waves[8];
};

__global__ void add_up(Sums* sums, float large) {
#if BROKEN && defined(__AMDGPU__)
    if (threadIdx.x % 64 >= 32) return;
#endif
    atomicAdd(&sums->total, (threadIdx.x % 3 ? large : 1.f) / (threadIdx.x + 3));
    sums->next = sums->waves + 1;
}

int main() {
    float large;
    FILE* input = fopen("atomics.txt", "r");
    if (!input || fscanf(input, "%f", &large) != 1) return 1;
    cudaDeviceProp device;
    cudaGetDeviceProperties(&device, 0);
    printf("Version\t%d.%d\nShared bytes: %zu\n", device.major, device.minor, device.sharedMemPerBlock);
    Sums* sums;
    cudaMallocManaged(&sums, sizeof *sums), cudaMemset(sums, 0, sizeof *sums);
    sums->waves[0] = sizeof cos(large);
    add_up<<<2, 256>>>(sums, large);
    return cudaFree(sums);
}
