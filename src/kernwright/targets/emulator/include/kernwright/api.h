// The runtime API of either dialect, on devices whose memory is the host's and whose work is done at once.
#pragma once

#if KW_HIP
#define API(name) hip##name
#define KW_DIALECT(cuda, hip) hip
#else
#define API(name) cuda##name
#define KW_DIALECT(cuda, hip) cuda
#endif

enum KW_DIALECT(cudaError, hipError_t) {
  API(Success) = kwemu::success,
  API(ErrorInvalidValue) = kwemu::invalid_value,
  API(ErrorMemoryAllocation) = kwemu::out_of_memory,
  API(ErrorInitializationError) = 3,
  API(ErrorInvalidConfiguration) = kwemu::invalid_configuration,
  API(ErrorInsufficientDriver) = 35,
  API(ErrorNoDevice) = 100,
  API(ErrorInvalidDevice) = kwemu::invalid_device,
  API(ErrorNotReady) = 600,
  API(ErrorIllegalAddress) = 700,
  API(ErrorLaunchOutOfResources) = 701,
  API(ErrorPeerAccessAlreadyEnabled) = 704,
  API(ErrorAssert) = 710,
  API(ErrorLaunchFailure) = kwemu::launch_failure,
  API(ErrorNotSupported) = 801,
  API(ErrorUnknown) = 999,
};
#if KW_HIP
constexpr hipError_t hipErrorOutOfMemory = hipErrorMemoryAllocation;
#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define HIP_INCLUDE_HIP_DRIVER_TYPES_H
#define HIP_INCLUDE_HIP_HIP_RUNTIME_H
#define HIP_SYMBOL(name) name
#define HIP_DYNAMIC_SHARED(type, name) typedef type kw_type_##name[]; KW_DYNAMIC_SHARED(name, kw_type_##name);
#define hipLaunchKernelGGL(kernel, grid, block, bytes, stream, ...) \
  ::kwemu::launcher(KW_NAME(kernel), ::kwemu::configure(grid, block, bytes, stream), [&](auto&... kw_arguments) { kernel(kw_arguments...); })(__VA_ARGS__)
#define KW_AXES(name, builtin) inline const unsigned &name##_x = builtin.x, &name##_y = builtin.y, &name##_z = builtin.z;
KW_AXES(hipThreadIdx, threadIdx) KW_AXES(hipBlockIdx, blockIdx) KW_AXES(hipBlockDim, blockDim) KW_AXES(hipGridDim, gridDim)
#else
using cudaError_t = cudaError;
#define CUDART_VERSION 12000
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#define CUDA_VERSION 12000
#define CUDART_CB
#define __DRIVER_TYPES_H__
#define __CUDA_RUNTIME_H__
#endif

namespace kwemu {
using Error = API(Error_t);
constexpr Error ok = API(Success);
struct Event;
template <class T> Error answer(T* place, std::decay_t<T> value) { return *place = value, ok; }
template <class Handle> Error make_handle(Handle* handle) { return answer(handle, Handle(16)); }
template <class T> Error allocate(T** pointer, size_t bytes, bool is_on_host = false) {
  return (*pointer = (T*)(bytes ? allocate(bytes, is_on_host) : nullptr)) || !bytes ? ok : Error(fail(out_of_memory));
}
inline Error free_memory(void* pointer) { return !pointer || release(pointer) ? ok : Error(fail(invalid_value)); }
inline Error copy_memory(void* to, const void* from, size_t bytes, bool from_symbol = false) {
  check_copy(from, bytes, false), check_copy(to, bytes, true), record_copy(from, bytes, from_symbol);
  return memmove(to, from, bytes), ok;
}
inline Error fill_memory(void* to, int value, size_t bytes) { return check_copy(to, bytes, true), memset(to, value, bytes), ok; }

template <class... Parameters>
Error launch_packed(bool is_cooperative, const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t bytes = 0,
                    Stream* = nullptr) {
  auto launch = launcher(name, configure(grid, block, bytes), kernel);
  launch.configuration.is_cooperative = is_cooperative;
  struct InOrder {  // braces evaluate from left to right
    InOrder(decltype(launch)& launch, Parameters... values) { launch(values...); }
  } unpacked{launch, *static_cast<Parameters*>(*arguments++)...};
  return Error(launch_status());
}
}  // namespace kwemu

using API(Stream_t) = kwemu::Stream*;
using API(Event_t) = kwemu::Event*;
using API(MemPool_t) = struct KwMemoryPool*;
enum API(MemPoolAttr) { API(MemPoolAttrReleaseThreshold) = 4 };
enum API(MemLocationType) { API(MemLocationTypeDevice) = 1 };
enum API(MemAccessFlags) { API(MemAccessFlagsProtNone), API(MemAccessFlagsProtRead), API(MemAccessFlagsProtReadWrite) = 3 };
struct API(MemLocation) { API(MemLocationType) type; int id; };
struct API(MemAccessDesc) { API(MemLocation) location; API(MemAccessFlags) flags; };
enum KW_DIALECT(cudaLimit, hipLimit_t) { API(LimitStackSize), API(LimitPrintfFifoSize), API(LimitMallocHeapSize) };
enum API(MemcpyKind) { API(MemcpyHostToHost), API(MemcpyHostToDevice), API(MemcpyDeviceToHost), API(MemcpyDeviceToDevice), API(MemcpyDefault) };
enum API(FuncAttribute) { API(FuncAttributeMaxDynamicSharedMemorySize) = 8, API(FuncAttributePreferredSharedMemoryCarveout) };
enum KW_DIALECT(cudaFuncCache, hipFuncCache_t) { API(FuncCachePreferNone), API(FuncCachePreferShared), API(FuncCachePreferL1), API(FuncCachePreferEqual) };
enum API(ComputeMode) { API(ComputeModeDefault), API(ComputeModeExclusive), API(ComputeModeProhibited), API(ComputeModeExclusiveProcess) };
constexpr API(Stream_t) API(StreamPerThread) = nullptr, API(StreamLegacy) = nullptr;
constexpr int API(StreamDefault) = 0, API(StreamNonBlocking) = 1, API(CpuDeviceId) = -1;
constexpr int API(EventDefault) = 0, API(EventBlockingSync) = 1, API(EventDisableTiming) = 2;
constexpr int API(MemAttachGlobal) = 1, API(MemAttachHost) = 2, API(MemAttachSingle) = 4;
constexpr int API(HostRegisterDefault) = 0, API(HostRegisterPortable) = 1, API(HostRegisterMapped) = 2;
constexpr int API(DeviceScheduleAuto) = 0, API(DeviceScheduleBlockingSync) = 4, API(DeviceBlockingSync) = 4, API(DeviceMapHost) = 8;
#define KW_HOST_FLAG(name) KW_DIALECT(cudaHostAlloc##name, hipHostMalloc##name)
constexpr int KW_HOST_FLAG(Default) = 0, KW_HOST_FLAG(Portable) = 1, KW_HOST_FLAG(Mapped) = 2, KW_HOST_FLAG(WriteCombined) = 4;

#include "properties.h"
#define KW_FIELD(field, cuda, hip, value) field,
#define KW_SET(field, cuda, hip, value) device->field = value;
#define KW_ATTRIBUTE(field, cuda, hip, value) KW_DIALECT(cudaDevAttr##cuda, hipDeviceAttribute##hip),
#define KW_VALUE(field, cuda, hip, value) value,

struct KW_DIALECT(cudaDeviceProp, hipDeviceProp_t) {
  char name[256], gcnArchName[256];
  int KW_PROPERTIES(KW_FIELD) maxThreadsDim[3], maxGridSize[3];
  size_t KW_SIZES(KW_FIELD) totalGlobalMem;
};
enum KW_DIALECT(cudaDeviceAttr, hipDeviceAttribute_t) { KW_PROPERTIES(KW_ATTRIBUTE) KW_SIZES(KW_ATTRIBUTE) };

inline kwemu::Error API(DeviceGetAttribute)(int* value, KW_DIALECT(cudaDeviceAttr, hipDeviceAttribute_t) attribute, int) {
  constexpr int values[] = {KW_PROPERTIES(KW_VALUE) KW_SIZES(KW_VALUE)};
  return kwemu::answer(value, values[attribute]);
}
inline kwemu::Error API(GetDeviceProperties)(KW_DIALECT(cudaDeviceProp, hipDeviceProp_t)* device, int) {
  *device = {"Kernwright emulator", "emulator"};
  KW_PROPERTIES(KW_SET) KW_SIZES(KW_SET)
  for (int axis = 0; axis < 3; ++axis) device->maxThreadsDim[axis] = axis < 2 || KW_HIP ? 1024 : 64, device->maxGridSize[axis] = axis ? 65535 : INT_MAX;
  return device->totalGlobalMem = size_t(4) << 30, kwemu::ok;
}
inline kwemu::Error API(GetDeviceCount)(int* count) { return kwemu::answer(count, kwemu::device_count()); }
inline kwemu::Error API(GetDevice)(int* device) { return kwemu::answer(device, kwemu::current_device()); }
inline kwemu::Error API(SetDevice)(int device) { return kwemu::Error(kwemu::choose_device(device)); }
inline kwemu::Error API(DeviceCanAccessPeer)(int* can, int one, int other) { return kwemu::answer(can, one != other); }
inline kwemu::Error API(RuntimeGetVersion)(int* version) { return kwemu::answer(version, 12000); }
inline kwemu::Error API(DriverGetVersion)(int* version) { return kwemu::answer(version, 12000); }
inline kwemu::Error API(MemGetInfo)(size_t* free, size_t* total) { return *free = *total = size_t(4) << 30, kwemu::ok; }

inline kwemu::Error API(GetLastError)() { return kwemu::Error(kwemu::last_error(true)); }
inline kwemu::Error API(PeekAtLastError)() { return kwemu::Error(kwemu::last_error(false)); }
#define KW_ERROR_TEXT(name, text) error == API(name) ? text:
#define KW_ERROR_NAME(name, text) error == API(name) ? KW_NAME(API(name)):
inline const char* API(GetErrorString)(kwemu::Error error) { return KW_ERRORS(KW_ERROR_TEXT) "unknown error"; }
inline const char* API(GetErrorName)(kwemu::Error error) { return KW_ERRORS(KW_ERROR_NAME) KW_NAME(API(ErrorUnknown)); }

#define KW_ALLOCATOR(name, is_on_host) \
  template <class T, class... Rest> kwemu::Error name(T** pointer, size_t bytes, Rest...) { return kwemu::allocate(pointer, bytes, is_on_host); }
KW_ALLOCATOR(API(Malloc), false) KW_ALLOCATOR(API(MallocAsync), false)
KW_ALLOCATOR(API(MallocManaged), true) KW_ALLOCATOR(API(MallocHost), true) KW_ALLOCATOR(API(HostAlloc), true)
inline kwemu::Error API(Free)(void* pointer) { return kwemu::free_memory(pointer); }
inline kwemu::Error API(FreeHost)(void* pointer) { return kwemu::free_memory(pointer); }
inline kwemu::Error API(FreeAsync)(void* pointer, kwemu::Stream*) { return kwemu::free_memory(pointer); }
#if KW_HIP
KW_ALLOCATOR(hipHostMalloc, true)
inline kwemu::Error hipHostFree(void* pointer) { return kwemu::free_memory(pointer); }
#endif
template <class T> kwemu::Error API(MallocPitch)(T** pointer, size_t* pitch, size_t width, size_t height) {
  return kwemu::allocate(pointer, (*pitch = (width + 255) / 256 * 256) * height);
}
template <class T> kwemu::Error API(HostGetDevicePointer)(T** device, void* host, unsigned) { return kwemu::share_with_host(), kwemu::answer(device, (T*)host); }
template <class T> kwemu::Error API(GetSymbolAddress)(void** address, T& symbol) { return kwemu::answer(address, (void*)&symbol); }

#define KW_TRANSFERS(suffix)                                                                                                 \
  inline kwemu::Error API(Memcpy##suffix)(void* to, const void* from, size_t bytes, API(MemcpyKind) = {}, kwemu::Stream* = nullptr) { \
    return kwemu::copy_memory(to, from, bytes);                                                                                        \
  }                                                                                                                          \
  inline kwemu::Error API(Memset##suffix)(void* to, int value, size_t bytes, kwemu::Stream* = nullptr) { return kwemu::fill_memory(to, value, bytes); } \
  inline kwemu::Error API(Memcpy2D##suffix)(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, \
                                         API(MemcpyKind), kwemu::Stream* = nullptr) {                                           \
    for (size_t row = 0; row < height; ++row) kwemu::copy_memory((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width); \
    return kwemu::ok;                                                                                                           \
  }                                                                                                                          \
  inline kwemu::Error API(Memset2D##suffix)(void* to, size_t pitch, int value, size_t width, size_t height, kwemu::Stream* = nullptr) { \
    for (size_t row = 0; row < height; ++row) kwemu::fill_memory((char*)to + row * pitch, value, width);                     \
    return kwemu::ok;                                                                                                        \
  }                                                                                                                          \
  inline kwemu::Error API(MemcpyPeer##suffix)(void* to, int, const void* from, int, size_t bytes, kwemu::Stream* = nullptr) { \
    return kwemu::copy_memory(to, from, bytes);                                                                              \
  }                                                                                                                          \
  template <class T>                                                                                                         \
  kwemu::Error API(MemcpyToSymbol##suffix)(T& symbol, const void* from, size_t bytes, size_t offset = 0, API(MemcpyKind) = {},  \
                                        kwemu::Stream* = nullptr) {                                                             \
    return offset + bytes > sizeof symbol ? kwemu::Error(kwemu::fail(kwemu::invalid_value)) : kwemu::copy_memory((char*)&symbol + offset, from, bytes); \
  }                                                                                                                          \
  template <class T>                                                                                                         \
  kwemu::Error API(MemcpyFromSymbol##suffix)(void* to, T& symbol, size_t bytes, size_t offset = 0, API(MemcpyKind) = {},        \
                                          kwemu::Stream* = nullptr) {                                                           \
    return offset + bytes > sizeof symbol ? kwemu::Error(kwemu::fail(kwemu::invalid_value)) : kwemu::copy_memory(to, (char*)&symbol + offset, bytes, true); \
  }
KW_TRANSFERS() KW_TRANSFERS(Async)

// Work is finished when its call returns, so there is nothing to order, wait for or hint at.
#define KW_ALREADY_DONE(name) template <class... Arguments> kwemu::Error API(name)(Arguments...) { return kwemu::ok; }
KW_DONE_AT_ONCE(KW_ALREADY_DONE)
inline kwemu::Error API(HostRegister)(void*, size_t, unsigned) { return kwemu::share_with_host(), kwemu::ok; }
#define KW_CREATOR(name) template <class Handle, class... Rest> kwemu::Error API(name)(Handle* handle, Rest...) { return kwemu::make_handle(handle); }
KW_MAKE_HANDLES(KW_CREATOR)
inline kwemu::Error API(DeviceGetStreamPriorityRange)(int* least, int* greatest) { return *least = *greatest = 0, kwemu::ok; }
// The emulator measures nothing: every interval is the same, and not zero because programs divide by it.
inline kwemu::Error API(EventElapsedTime)(float* milliseconds, kwemu::Event*, kwemu::Event*) { return kwemu::answer(milliseconds, 1); }
using API(HostFn_t) = void (*)(void*);
inline kwemu::Error API(LaunchHostFunc)(kwemu::Stream*, API(HostFn_t) function, void* data) { return function(data), kwemu::ok; }
inline kwemu::Error API(StreamAddCallback)(kwemu::Stream* stream, void (*callback)(kwemu::Stream*, kwemu::Error, void*), void* data, unsigned) {
  return callback(stream, kwemu::ok, data), kwemu::ok;
}

template <class Kernel> kwemu::Error API(FuncSetAttribute)(Kernel, API(FuncAttribute) attribute, int value) {
  if (attribute != API(FuncAttributeMaxDynamicSharedMemorySize)) return kwemu::ok;
  if (value < 0 || value > KW_SHARED_BYTES) return kwemu::Error(kwemu::fail(kwemu::invalid_value));
  return kwemu::allow_dynamic_shared(value), kwemu::ok;
}
template <class Kernel> kwemu::Error API(OccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, Kernel, int threads, size_t) {
  return kwemu::answer(blocks, min(2048 / threads, 32));
}
template <class Kernel> kwemu::Error API(OccupancyMaxPotentialBlockSize)(int* grid, int* block, Kernel, size_t = 0, int most = 0) {
  return *grid = 32, *block = most ? min(most, 256) : 256, kwemu::ok;
}

#if !KW_HIP
// Their names before CUDA 4.
inline cudaError_t cudaThreadSynchronize() { return cudaDeviceSynchronize(); }
inline cudaError_t cudaThreadExit() { return cudaDeviceReset(); }

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct { int programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};
template <class... Parameters, class... Arguments>
cudaError cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  kwemu::launcher("kernel", kwemu::configure(config->gridDim, config->blockDim, config->dynamicSmemBytes), kernel)(Parameters(arguments)...);
  return cudaError(kwemu::launch_status());
}
#endif
#undef API
