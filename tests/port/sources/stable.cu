#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/core/Dispatch_v2.h>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

template <class T>
__global__ void firsts_kernel(const T* x, float* y, int columns) {
    const float first = __shfl_sync(~0u, float(x[blockIdx.x * columns + threadIdx.x % columns]), 0);
    y[blockIdx.x * 64 + threadIdx.x] = first;
}

template <class T>
void launch(const Tensor& x, Tensor& y, cudaStream_t stream) {
    firsts_kernel<<<x.size(0), 64, 0, stream>>>(x.const_data_ptr<T>(), y.mutable_data_ptr<float>(), x.size(1));
}

Tensor firsts(const Tensor& given) {
    const Tensor x = torch::stable::contiguous(given);
    STD_TORCH_CHECK(x.device().type() == torch::headeronly::DeviceType::CUDA, "x must be on a GPU");
    const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    Tensor y = torch::stable::new_empty(x, {x.size(0), 64}, ScalarType::Float);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
    THO_DISPATCH_V2(x.scalar_type(), "firsts", AT_WRAP([&] {
        launch<scalar_t>(x, y, static_cast<cudaStream_t>(stream));
    }), AT_EXPAND(AT_FLOATING_TYPES), ScalarType::Half);
    STD_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}

STABLE_TORCH_LIBRARY_IMPL(example, CUDA, m) { m.impl("firsts", TORCH_BOX(&firsts)); }
