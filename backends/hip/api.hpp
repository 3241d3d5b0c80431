#pragma once

#ifdef __HIP_PLATFORM_NVIDIA__
#include "backends/hip/nvidia_compat.hpp"
#endif

#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "DrvGPU/core/backends.hpp"
#include "backends/kernel/move_kernel.hpp"

// Each entry is (name, parameters). These have one ABI from ROCm 5 to 7.
#define DRVGPU_HIP_CALLS(X)                                                                   \
    X(RuntimeGetVersion, (int*))                                                              \
    X(GetLastError, ())                                                                       \
    X(PeekAtLastError, ())                                                                    \
    X(GetDeviceCount, (int*))                                                                 \
    X(GetDevice, (int*))                                                                      \
    X(SetDevice, (int))                                                                       \
    X(DeviceGetName, (char*, int, hipDevice_t))                                               \
    X(DeviceGetPCIBusId, (char*, int, int))                                                   \
    X(DeviceTotalMem, (std::size_t*, hipDevice_t))                                            \
    X(DeviceGetAttribute, (int*, hipDeviceAttribute_t, int))                                  \
    X(DeviceCanAccessPeer, (int*, int, int))                                                  \
    X(DeviceEnablePeerAccess, (int, unsigned))                                                \
    X(DeviceSynchronize, ())                                                                  \
    X(MemGetInfo, (std::size_t*, std::size_t*))                                               \
    X(Malloc, (void**, std::size_t))                                                          \
    X(Free, (void*))                                                                          \
    X(HostMalloc, (void**, std::size_t, unsigned))                                            \
    X(HostFree, (void*))                                                                      \
    X(MallocManaged, (void**, std::size_t, unsigned))                                         \
    X(HostRegister, (void*, std::size_t, unsigned))                                           \
    X(HostUnregister, (void*))                                                                \
    X(HostGetDevicePointer, (void**, void*, unsigned))                                        \
    X(PointerGetAttributes, (hipPointerAttribute_t*, const void*))                            \
    X(MemGetAddressRange, (hipDeviceptr_t*, std::size_t*, hipDeviceptr_t))                    \
    X(MemPrefetchAsync, (const void*, std::size_t, int, hipStream_t))                         \
    X(MemAdvise, (const void*, std::size_t, hipMemoryAdvise, int))                            \
    X(MemcpyAsync, (void*, const void*, std::size_t, hipMemcpyKind, hipStream_t))             \
    X(Memcpy2DAsync, (void*, std::size_t, const void*, std::size_t, std::size_t, std::size_t, \
                      hipMemcpyKind, hipStream_t))                                            \
    X(MemsetAsync, (void*, int, std::size_t, hipStream_t))                                    \
    X(MemsetD16Async, (hipDeviceptr_t, unsigned short, std::size_t, hipStream_t))             \
    X(MemsetD32Async, (hipDeviceptr_t, int, std::size_t, hipStream_t))                        \
    X(ModuleLoadData, (hipModule_t*, const void*))                                            \
    X(ModuleGetFunction, (hipFunction_t*, hipModule_t, const char*))                          \
    X(ModuleLaunchKernel, (hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned,   \
                           unsigned, unsigned, hipStream_t, void**, void**))                  \
    X(DeviceGetStreamPriorityRange, (int*, int*))                                             \
    X(StreamCreateWithPriority, (hipStream_t*, unsigned, int))                                \
    X(StreamDestroy, (hipStream_t))                                                           \
    X(StreamIsCapturing, (hipStream_t, hipStreamCaptureStatus*))                              \
    X(StreamQuery, (hipStream_t))                                                             \
    X(StreamSynchronize, (hipStream_t))                                                       \
    X(StreamWaitEvent, (hipStream_t, hipEvent_t, unsigned))                                   \
    X(EventCreateWithFlags, (hipEvent_t*, unsigned))                                          \
    X(IpcGetMemHandle, (hipIpcMemHandle_t*, void*))                                           \
    X(IpcOpenMemHandle, (void**, hipIpcMemHandle_t, unsigned))                                \
    X(IpcCloseMemHandle, (void*))                                                             \
    X(IpcGetEventHandle, (hipIpcEventHandle_t*, hipEvent_t))                                  \
    X(IpcOpenEventHandle, (hipEvent_t*, hipIpcEventHandle_t))                                 \
    X(EventDestroy, (hipEvent_t))                                                             \
    X(EventRecord, (hipEvent_t, hipStream_t))                                                 \
    X(EventQuery, (hipEvent_t))                                                               \
    X(EventSynchronize, (hipEvent_t))                                                         \
    X(EventElapsedTime, (float*, hipEvent_t, hipEvent_t))

// Calls that only some of AMD's runtimes have, and that are null elsewhere. Handles whose types
// ROCm 5.2's headers lack are void*.
#define DRVGPU_LATER_HIP_CALLS(X)                                                                  \
    X(StreamGetId, (hipStream_t, unsigned long long*))                                             \
    X(PointerGetAttribute, (void*, int, const void*))                                              \
    X(StreamGetCaptureInfo_v2, (hipStream_t, hipStreamCaptureStatus*, unsigned long long*, void**, \
                                void* const**, std::size_t*))                                      \
    X(StreamUpdateCaptureDependencies, (hipStream_t, void**, std::size_t, unsigned))               \
    X(GraphNodeGetDependencies, (void*, void**, std::size_t*))                                     \
    X(UserObjectCreate, (void**, void*, void (*)(void*), unsigned, unsigned))                      \
    X(UserObjectRelease, (void*, unsigned))                                                        \
    X(GraphRetainUserObject, (void*, void*, unsigned, unsigned))                                   \
    X(MemcpyBatchAsync, (void**, void**, std::size_t*, std::size_t, void*, std::size_t*,           \
                         std::size_t, std::size_t*, hipStream_t))                                  \
    X(MemGetAllocationGranularity, (std::size_t*, const HipPageProperties*, int))                  \
    X(MemAddressReserve, (void**, std::size_t, std::size_t, void*, unsigned long long))            \
    X(MemAddressFree, (void*, std::size_t))                                                        \
    X(MemCreate, (void**, std::size_t, const HipPageProperties*, unsigned long long))              \
    X(MemRelease, (void*))                                                                         \
    X(MemMap, (void*, std::size_t, std::size_t, void*, unsigned long long))                        \
    X(MemUnmap, (void*, std::size_t))                                                              \
    X(MemSetAccess, (void*, std::size_t, const HipAccess*, std::size_t))

namespace drv_gpu_lib::detail {

// The types of virtual memory, as ROCm 6 and 7 lay them out. ROCm 5's headers have another layout.
struct HipLocation {
    int on_device = 1;
    int device = 0;
};
struct HipPageProperties {
    int pinned = 1;
    int shareable_as = 0;
    HipLocation location;
    void* for_windows = nullptr;
    std::uint64_t flags = 0;
};
struct HipAccess {
    HipLocation location;
    int read_and_write = 3;
};

/// Every call that the backend makes into the HIP runtime.
struct HipApi {
    // NOLINTBEGIN(readability-identifier-naming,bugprone-macro-parentheses): HIP's names.
#define DRVGPU_DECLARE(name, parameters) hipError_t(*name) parameters = nullptr;
    DRVGPU_HIP_CALLS(DRVGPU_DECLARE)
    DRVGPU_LATER_HIP_CALLS(DRVGPU_DECLARE)
#undef DRVGPU_DECLARE
    const char* (*GetErrorName)(hipError_t) = nullptr;
    /// These may be null.
    hipError_t (*GetDeviceProperties)(hipDeviceProp_t*, int) = nullptr;
    hipError_t (*ThreadExchangeStreamCaptureMode)(hipStreamCaptureMode*) = nullptr;
    // NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)
    /// Gives the code object of a source for an architecture. Null where there is no compiler.
    std::string (*compile)(const char* source, const std::string& architecture) = nullptr;
    /// Shared by the copies of this table.
    std::shared_ptr<LoadedKernels> kernels = std::make_shared<LoadedKernels>();
};

/// Opens the installed runtime, once. Throws Unsupported.
[[nodiscard]] const HipApi& LoadHipApi();

/// Keeps our failures out of the thread's last error, where the application would take them for
/// its own. If an error was waiting there already, one stays; but before ROCm 7 every call, even
/// one that succeeds, overwrites it, and nothing can put it back.
class HipErrorShield {
public:
    explicit HipErrorShield(const HipApi& api) noexcept
        : api_(api), was_clean_(api.PeekAtLastError() == hipSuccess) {}
    HipErrorShield(const HipErrorShield&) = delete;
    HipErrorShield& operator=(const HipErrorShield&) = delete;
    ~HipErrorShield();

private:
    const HipApi& api_;
    bool was_clean_;
};

/// Throws for any result but success. `device` is a description, and may be empty.
void CheckHip(const HipApi& api, hipError_t result, const char* call, std::size_t bytes = 0,
              const std::string& device = {});

[[nodiscard]] DeviceInfo DescribeHipDevice(const HipApi& api, int index);
[[nodiscard]] std::size_t CountHipDevices(const HipApi& api);

[[nodiscard]] std::shared_ptr<IBackend> OpenHipBackend(const HipApi& api, int index,
                                                       const ExternalHandles* handles);

}  // namespace drv_gpu_lib::detail
