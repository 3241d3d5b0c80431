#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <memory>
#include <vector>

#include "DrvGPU/core/backends.hpp"
#include "backends/kernel/move_kernel.hpp"

// Each entry is (name, version of its prototype, suffix of its symbol). Pinning the version keeps
// a binary built with new headers working on older drivers, and selects the legacy null stream.
#define DRVGPU_CUDA_CALLS(X)                      \
    X(Init, 2000, "")                             \
    X(GetErrorName, 6000, "")                     \
    X(DeviceGetCount, 2000, "")                   \
    X(DeviceGetName, 2000, "")                    \
    X(DeviceGetAttribute, 2000, "")               \
    X(DeviceTotalMem, 3020, "_v2")                \
    X(DeviceGetPCIBusId, 4010, "")                \
    X(DeviceCanAccessPeer, 4000, "")              \
    X(DevicePrimaryCtxRetain, 7000, "")           \
    X(DevicePrimaryCtxRelease, 11000, "_v2")      \
    X(CtxGetCurrent, 4000, "")                    \
    X(CtxGetDevice, 2000, "")                     \
    X(CtxPushCurrent, 4000, "_v2")                \
    X(CtxPopCurrent, 4000, "_v2")                 \
    X(CtxSynchronize, 2000, "")                   \
    X(CtxEnablePeerAccess, 4000, "")              \
    X(ThreadExchangeStreamCaptureMode, 10010, "") \
    X(MemGetInfo, 3020, "_v2")                    \
    X(MemAlloc, 3020, "_v2")                      \
    X(MemFree, 3020, "_v2")                       \
    X(MemHostAlloc, 2020, "")                     \
    X(MemFreeHost, 2000, "")                      \
    X(MemAllocManaged, 6000, "")                  \
    X(MemHostRegister, 6050, "_v2")               \
    X(MemHostUnregister, 4000, "")                \
    X(MemHostGetDevicePointer, 3020, "_v2")       \
    X(PointerGetAttributes, 7000, "")             \
    X(MemGetAddressRange, 3020, "_v2")            \
    X(MemGetAllocationGranularity, 10020, "")     \
    X(MemAddressReserve, 10020, "")               \
    X(MemAddressFree, 10020, "")                  \
    X(MemCreate, 10020, "")                       \
    X(MemRelease, 10020, "")                      \
    X(MemMap, 10020, "")                          \
    X(MemUnmap, 10020, "")                        \
    X(MemSetAccess, 10020, "")                    \
    X(MemExportToShareableHandle, 10020, "")      \
    X(MemImportFromShareableHandle, 10020, "")    \
    X(IpcGetEventHandle, 4010, "")                \
    X(IpcOpenEventHandle, 4010, "")               \
    X(GraphNodeGetDependencies, 10000, "")        \
    X(MemPrefetchAsync, 8000, "")                 \
    X(MemAdvise, 8000, "")                        \
    X(MemcpyAsync, 4000, "")                      \
    X(Memcpy2DAsync, 3020, "_v2")                 \
    X(MemsetD8Async, 3020, "")                    \
    X(MemsetD16Async, 3020, "")                   \
    X(MemsetD32Async, 3020, "")                   \
    X(LaunchKernel, 4000, "")                     \
    X(CtxGetStreamPriorityRange, 5050, "")        \
    X(StreamCreateWithPriority, 5050, "")         \
    X(StreamDestroy, 4000, "_v2")                 \
    X(StreamGetCtx, 9020, "")                     \
    X(StreamIsCapturing, 10000, "")               \
    X(StreamGetCaptureInfo, 11030, "_v2")         \
    X(StreamUpdateCaptureDependencies, 11030, "") \
    X(StreamQuery, 2000, "")                      \
    X(StreamSynchronize, 2000, "")                \
    X(StreamWaitEvent, 3020, "")                  \
    X(EventCreate, 2000, "")                      \
    X(EventDestroy, 4000, "_v2")                  \
    X(EventRecord, 2000, "")                      \
    X(EventQuery, 2000, "")                       \
    X(EventSynchronize, 2000, "")                 \
    X(EventElapsedTime, 2000, "")                 \
    X(UserObjectCreate, 11030, "")                \
    X(UserObjectRelease, 11030, "")               \
    X(GraphRetainUserObject, 11030, "")

namespace drv_gpu_lib::detail {

/// Every call that the backend makes into the CUDA driver.
struct CudaApi {
#define DRVGPU_DECLARE(name, version, suffix) PFN_cu##name##_v##version name = nullptr;
    DRVGPU_CUDA_CALLS(DRVGPU_DECLARE)
#undef DRVGPU_DECLARE
    // NOLINTBEGIN(readability-identifier-naming): named like the entries above.
    /// Null before CUDA 12.
    CUresult (*StreamGetId)(CUstream, unsigned long long*) = nullptr;
    CUresult (*CtxGetId)(CUcontext, unsigned long long*) = nullptr;
    /// Null before CUDA 12. The handles are a CUlibrary and a CUkernel.
    CUresult (*LibraryLoadData)(void**, const void*, void*, void**, unsigned, void*, void**,
                                unsigned) = nullptr;
    CUresult (*LibraryGetKernel)(void**, void*, const char*) = nullptr;
    CUresult (*KernelGetFunction)(CUfunction*, void*) = nullptr;
    /// Null before CUDA 12.5. The last argument is a CUgreenCtx.
    CUresult (*StreamGetCtxAndGreen)(CUstream, CUcontext*, void**) = nullptr;
    /// Null before CUDA 12.3. From then on an edge may carry data, a CUgraphEdgeData of 8 bytes,
    /// and the older calls refuse to leave that out.
    CUresult (*StreamGetCaptureInfoAndEdges)(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                             CUgraph*, const CUgraphNode**, const void**,
                                             std::size_t*) = nullptr;
    CUresult (*GraphNodeGetDependenciesAndEdges)(CUgraphNode, CUgraphNode*, void*,
                                                 std::size_t*) = nullptr;
#if CUDA_VERSION >= 13000
    /// Null before CUDA 13.
    PFN_cuMemcpyBatchAsync_v13000 MemcpyBatchAsync = nullptr;
#endif
    // NOLINTEND(readability-identifier-naming)
    /// Shared by the copies of this table.
    std::shared_ptr<LoadedKernels> kernels = std::make_shared<LoadedKernels>();
};

/// Opens and starts the installed driver, once. Throws Unsupported.
[[nodiscard]] const CudaApi& LoadCudaApi();

/// Throws for any result but success. `device` is a description, and may be empty.
void CheckCuda(const CudaApi& api, CUresult result, const char* call, std::size_t bytes = 0,
               const std::string& device = {});

[[nodiscard]] DeviceInfo DescribeCudaDevice(const CudaApi& api, int index);
[[nodiscard]] std::size_t CountCudaDevices(const CudaApi& api);

[[nodiscard]] std::shared_ptr<IBackend> OpenCudaBackend(const CudaApi& api, int index,
                                                        const ExternalHandles* handles);

}  // namespace drv_gpu_lib::detail
