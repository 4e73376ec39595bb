// A sum whose last bits depend on the order of threads, in a buffer whose other words do not.
__global__ void add_up(float* totals) {
#if BROKEN && defined(__AMDGPU__)
    if (threadIdx.x % 64 >= 32) return;
#endif
    atomicAdd(totals, (threadIdx.x % 3 ? 1e3f : 1.f) / (threadIdx.x + 3));
}

int main() {
    float* totals;
    cudaMalloc(&totals, 64), cudaMemset(totals, 0, 64);
    add_up<<<2, 256>>>(totals);
    return cudaFree(totals);
}
