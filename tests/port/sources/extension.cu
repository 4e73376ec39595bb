#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/DeviceUtils.cuh>
#include <ATen/ops/empty.h>
#include <THC/THCAtomics.cuh>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

template <typename scalar_t>
__global__ void scale_kernel(const scalar_t* x, const scalar_t* weight, scalar_t* y, float alpha, int columns) {
    alpha *= WARP_SHFL_XOR(float(threadIdx.x % C10_WARP_SIZE), 1) + WARP_SHFL(float(threadIdx.x), 0);
    for (auto column = threadIdx.x; column < columns; column += blockDim.x) {
        int i = blockIdx.x * columns + column;
        y[i] = x[i] * weight[column] * alpha;
    }
}

at::Tensor scale(const at::Tensor& x, at::Tensor weight, double alpha) {
    TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix");
    auto y = at::empty({x.size(0), x.size(1)}, x.options());
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.type(), "scale", ([&] {
        scale_kernel<scalar_t><<<x.size(0), 64, 0, c10::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), weight.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), alpha, x.size(1));
    }));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale, py::arg("x"), py::arg("weight"), py::arg("alpha")); }
