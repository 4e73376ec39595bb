// What the emulated device says of itself, and the calls that both forms of its runtime answer alike.
#pragma once

// Few multiprocessors, so that grids sized by them stay small and grid-stride loops go round.
// The columns: field, attribute in CUDA, attribute in HIP, value.
#define KW_PROPERTIES(X)                                                                              \
  X(warpSize, WarpSize, WarpSize, KW_LANES)                                                           \
  X(multiProcessorCount, MultiProcessorCount, MultiprocessorCount, 4)                                 \
  X(maxThreadsPerBlock, MaxThreadsPerBlock, MaxThreadsPerBlock, 1024)                                 \
  X(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor, 2048)      \
  X(major, ComputeCapabilityMajor, ComputeCapabilityMajor, KW_DIALECT(__CUDA_ARCH__ / 100, 9))        \
  X(minor, ComputeCapabilityMinor, ComputeCapabilityMinor, KW_DIALECT(__CUDA_ARCH__ / 10 % 10, 0))    \
  X(regsPerBlock, MaxRegistersPerBlock, MaxRegistersPerBlock, 65536)                                  \
  X(regsPerMultiprocessor, MaxRegistersPerMultiprocessor, MaxRegistersPerMultiprocessor, 65536)       \
  X(clockRate, ClockRate, ClockRate, 1000000)                                                         \
  X(memoryClockRate, MemoryClockRate, MemoryClockRate, 1000000)                                       \
  X(memoryBusWidth, GlobalMemoryBusWidth, MemoryBusWidth, 4096)                                       \
  X(l2CacheSize, L2CacheSize, L2CacheSize, 4 << 20)                                                   \
  X(computeMode, ComputeMode, ComputeMode, 0)                                                         \
  X(integrated, Integrated, Integrated, 0)                                                            \
  X(canMapHostMemory, CanMapHostMemory, CanMapHostMemory, 1)                                          \
  X(concurrentKernels, ConcurrentKernels, ConcurrentKernels, 1)                                       \
  X(managedMemory, ManagedMemory, ManagedMemory, 1)                                                   \
  X(concurrentManagedAccess, ConcurrentManagedAccess, ConcurrentManagedAccess, 1)                     \
  X(pageableMemoryAccess, PageableMemoryAccess, PageableMemoryAccess, 0)                              \
  X(unifiedAddressing, UnifiedAddressing, UnifiedAddressing, 1)                                       \
  X(deviceOverlap, GpuOverlap, DeviceOverlap, 1)                                                      \
  X(memoryPoolsSupported, MemoryPoolsSupported, MemoryPoolsSupported, 1)                              \
  X(asyncEngineCount, AsyncEngineCount, AsyncEngineCount, 1)                                          \
  X(cooperativeLaunch, CooperativeLaunch, CooperativeLaunch, 1)                                       \
  X(kernelExecTimeoutEnabled, KernelExecTimeout, KernelExecTimeout, 0)                                \
  X(ECCEnabled, EccEnabled, EccEnabled, 0)                                                            \
  X(isMultiGpuBoard, IsMultiGpuBoard, IsMultiGpuBoard, 0)                                             \
  X(tccDriver, TccDriver, TccDriver, 0)                                                               \
  X(pciDomainID, PciDomainId, PciDomainID, 0)                                                         \
  X(pciBusID, PciBusId, PciBusId, 0)                                                                  \
  X(pciDeviceID, PciDeviceId, PciDeviceId, 0)
// From sm_80 on, the runtime keeps 1 KB of a multiprocessor's shared memory for each block.
#define KW_RESERVED_SHARED KW_DIALECT((__CUDA_ARCH__ >= 800 ? 1024 : 0), 0)
#define KW_SIZES(X)                                                                                              \
  X(sharedMemPerBlock, MaxSharedMemoryPerBlock, MaxSharedMemoryPerBlock, KW_DIALECT(48 << 10, KW_SHARED_BYTES))  \
  X(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin, SharedMemPerBlockOptin, KW_SHARED_BYTES)               \
  X(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor, MaxSharedMemoryPerMultiprocessor, KW_SHARED_BYTES + KW_RESERVED_SHARED) \
  X(memPitch, MaxPitch, MaxPitch, INT_MAX)                                                                       \
  X(textureAlignment, TextureAlignment, TextureAlignment, 256)                                                   \
  X(texturePitchAlignment, TexturePitchAlignment, TexturePitchAlignment, 32)                                     \
  X(totalConstMem, TotalConstantMemory, TotalConstantMemory, 65536)

#define KW_ERRORS(X)                                                                                       \
  X(Success, "no error") X(ErrorInvalidValue, "invalid argument") X(ErrorMemoryAllocation, "out of memory") \
  X(ErrorInvalidConfiguration, "invalid configuration argument") X(ErrorInvalidDevice, "invalid device ordinal") \
  X(ErrorLaunchFailure, "unspecified launch failure")
#define KW_DONE_AT_ONCE(X)                                                                                  \
  X(DeviceSynchronize) X(DeviceReset) X(SetDeviceFlags) X(DeviceSetLimit) X(StreamSynchronize) X(StreamQuery) \
  X(StreamDestroy) X(StreamWaitEvent) X(EventRecord) X(EventSynchronize) X(EventQuery) X(EventDestroy)      \
  X(HostUnregister) X(MemPrefetchAsync) X(MemAdvise) X(StreamAttachMemAsync) X(MemPoolSetAccess)            \
  X(DeviceEnablePeerAccess) X(DeviceDisablePeerAccess)                                                      \
  X(MemPoolSetAttribute) X(FuncSetCacheConfig) X(DeviceSetCacheConfig) X(ProfilerStart) X(ProfilerStop)
#define KW_MAKE_HANDLES(X)                                                                                  \
  X(StreamCreate) X(StreamCreateWithFlags) X(StreamCreateWithPriority) X(EventCreate) X(EventCreateWithFlags) \
  X(DeviceGetDefaultMemPool)
