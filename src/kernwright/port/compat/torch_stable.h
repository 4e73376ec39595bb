#include "torch_kernels.h"
// Then the stable ABI, as other names for the same things.
#define STD_CUDA_CHECK C10_CUDA_CHECK
#define STD_CUDA_KERNEL_LAUNCH_CHECK C10_CUDA_KERNEL_LAUNCH_CHECK
#define TORCH_SUCCESS 0
#define TORCH_ERROR_CODE_CHECK(call) TORCH_CHECK((call) == TORCH_SUCCESS)
#define STABLE_TORCH_ERROR_CODE_CHECK TORCH_ERROR_CODE_CHECK
#define THO_DISPATCH_SWITCH AT_DISPATCH_SWITCH
#define THO_DISPATCH_CASE AT_DISPATCH_CASE
#define THO_PRIVATE_CASE_TYPE_USING_HINT AT_PRIVATE_CASE_TYPE_USING_HINT
#define THO_DISPATCH_V2 AT_DISPATCH_V2
#define AT_DISPATCH_V2(element, name, body, ...) \
  c10::dispatch<__VA_ARGS__>(element, [&](auto* kw_typed) { using scalar_t [[maybe_unused]] = std::decay_t<decltype(*kw_typed)>; return body(); })
#define AT_WRAP(...) __VA_ARGS__
#define AT_EXPAND(...) __VA_ARGS__
#define AT_FLOATING_TYPES c10::kDouble, c10::kFloat
#define AT_INTEGRAL_TYPES c10::kByte, c10::kChar, c10::kInt, c10::kLong, c10::kShort
#define AT_BAREBONES_UNSIGNED_TYPES c10::kUInt16, c10::kUInt32, c10::kUInt64
#define AT_INTEGRAL_TYPES_V2 AT_INTEGRAL_TYPES, AT_BAREBONES_UNSIGNED_TYPES
#define AT_ALL_TYPES AT_INTEGRAL_TYPES, AT_FLOATING_TYPES

using AOTITorchError = int32_t;
inline AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) { return *stream = nullptr, TORCH_SUCCESS; }

namespace c10 {
template <ScalarType First, ScalarType... Rest, class Body>
auto dispatch(ScalarType element, Body body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (element != First) return dispatch<Rest...>(element, body);
  }
  TORCH_CHECK(element == First, "this dtype is not implemented");
  return body((typename TypeOf<First>::type*)nullptr);
}
}  // namespace c10

namespace torch::headeronly {
using namespace c10;
using IntHeaderOnlyArrayRef = IntArrayRef;
}  // namespace torch::headeronly

namespace torch::stable {
using c10::Device, c10::DeviceIndex, c10::DeviceType, c10::ScalarType, c10::Tensor, c10::empty_like;
using Sizes = c10::IntArrayRef;
using MaybeType = std::optional<ScalarType>;
template <class... Place> Tensor empty(Sizes sizes, MaybeType element = {}, Place...) { return c10::empty(sizes, element.value_or(c10::kFloat)); }
template <class... Place> Tensor full(Sizes sizes, double value, MaybeType element = {}, Place...) { return stable::empty(sizes, element).fill_(value); }
template <class... Place> Tensor new_empty(const Tensor& like, Sizes sizes, MaybeType element = {}, Place...) { return c10::empty(sizes, element.value_or(like.element)); }
template <class... Place> Tensor new_zeros(const Tensor& like, Sizes sizes, MaybeType element = {}, Place...) { return new_empty(like, sizes, element).zero_(); }
inline Tensor view(const Tensor& tensor, Sizes sizes) { return tensor.view(sizes); }
inline Tensor reshape(const Tensor& tensor, Sizes sizes) { return tensor.reshape(sizes); }
#define KW_FUNCTION_OF(method) template <class... More> Tensor method(const Tensor& tensor, More... more) { return tensor.method(more...); }
KW_FUNCTION_OF(contiguous) KW_FUNCTION_OF(clone) KW_FUNCTION_OF(copy_) KW_FUNCTION_OF(fill_) KW_FUNCTION_OF(zero_)
KW_FUNCTION_OF(narrow) KW_FUNCTION_OF(select) KW_FUNCTION_OF(transpose) KW_FUNCTION_OF(flatten) KW_FUNCTION_OF(squeeze)
KW_FUNCTION_OF(unsqueeze) KW_FUNCTION_OF(to);
namespace accelerator {
using c10::DeviceGuard, c10::DeviceIndex;
struct Stream {
  int64_t id() const { return 0; }
  void* nativeHandle() const { return nullptr; }
};
inline Stream getCurrentStream(DeviceIndex) { return {}; }
inline DeviceIndex getCurrentDeviceIndex() { return 0; }
}  // namespace accelerator
}  // namespace torch::stable
