#pragma once

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 300
#endif
#ifndef CL_USE_DEPRECATED_OPENCL_1_2_APIS
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#endif
#include <CL/cl.h>

#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/detail/system/process.hpp"

// OpenCL 1.2, which every loader has.
#define DRVGPU_OPENCL_CALLS(X)                \
    X(GetPlatformIDs)                         \
    X(GetPlatformInfo)                        \
    X(GetDeviceIDs)                           \
    X(GetDeviceInfo)                          \
    X(GetExtensionFunctionAddressForPlatform) \
    X(CreateContext)                          \
    X(RetainContext)                          \
    X(ReleaseContext)                         \
    X(GetContextInfo)                         \
    X(CreateCommandQueue)                     \
    X(RetainCommandQueue)                     \
    X(ReleaseCommandQueue)                    \
    X(GetCommandQueueInfo)                    \
    X(Flush)                                  \
    X(Finish)                                 \
    X(CreateBuffer)                           \
    X(CreateSubBuffer)                        \
    X(RetainMemObject)                        \
    X(ReleaseMemObject)                       \
    X(GetMemObjectInfo)                       \
    X(GetImageInfo)                           \
    X(SetMemObjectDestructorCallback)         \
    X(EnqueueReadBuffer)                      \
    X(EnqueueWriteBuffer)                     \
    X(EnqueueCopyBuffer)                      \
    X(EnqueueReadBufferRect)                  \
    X(EnqueueWriteBufferRect)                 \
    X(EnqueueCopyBufferRect)                  \
    X(EnqueueFillBuffer)                      \
    X(EnqueueMapBuffer)                       \
    X(EnqueueUnmapMemObject)                  \
    X(EnqueueReadImage)                       \
    X(EnqueueWriteImage)                      \
    X(EnqueueCopyImageToBuffer)               \
    X(EnqueueCopyBufferToImage)               \
    X(EnqueueMarkerWithWaitList)              \
    X(EnqueueBarrierWithWaitList)             \
    X(CreateProgramWithSource)                \
    X(BuildProgram)                           \
    X(ReleaseProgram)                         \
    X(CreateKernel)                           \
    X(ReleaseKernel)                          \
    X(GetKernelWorkGroupInfo)                 \
    X(SetKernelArg)                           \
    X(EnqueueNDRangeKernel)                   \
    X(WaitForEvents)                          \
    X(GetEventInfo)                           \
    X(GetEventProfilingInfo)                  \
    X(ReleaseEvent)

// Later calls, which are null in an old loader. The device's capabilities say whether they work.
#define DRVGPU_LATER_OPENCL_CALLS(X)    \
    X(CreateCommandQueueWithProperties) \
    X(CreateBufferWithProperties)       \
    X(SVMAlloc)                         \
    X(SVMFree)                          \
    X(EnqueueSVMMemcpy)                 \
    X(EnqueueSVMMemFill)                \
    X(EnqueueSVMMap)                    \
    X(EnqueueSVMUnmap)                  \
    X(EnqueueSVMMigrateMem)

namespace drv_gpu_lib::detail {

/// Every call that the backend makes into the ICD loader.
struct ClApi {
    // NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define DRVGPU_DECLARE(name) decltype(&cl##name) name = nullptr;
    DRVGPU_OPENCL_CALLS(DRVGPU_DECLARE)
    DRVGPU_LATER_OPENCL_CALLS(DRVGPU_DECLARE)
#undef DRVGPU_DECLARE
};

/// Opens the installed loader, once. Throws Unsupported.
[[nodiscard]] const ClApi& LoadClApi();

/// Throws for any result but success. `device` is a description, and may be empty.
void CheckCl(cl_int result, const char* call, std::size_t bytes = 0,
             const std::string& device = {});

template <typename Handle>
struct ClRelease {
    cl_int (*release)(Handle) = nullptr;
    void operator()(Handle handle) const noexcept {
        if (!IsProcessHalted()) release(handle);
    }
};

/// One reference to an OpenCL object.
template <typename Handle>
using ClRef = std::unique_ptr<std::remove_pointer_t<Handle>, ClRelease<Handle>>;

/// Reads a fixed-size property through one of the clGet...Info calls.
template <typename Value, typename Query, typename Object>
[[nodiscard]] Value QueryCl(Query query, Object object, cl_uint what, const char* call) {
    Value value{};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some properties are handles.
    CheckCl(query(object, what, sizeof(Value), static_cast<void*>(&value), nullptr), call);
    return value;
}

/// The devices of all platforms, GPUs first. Throws Unsupported if there is none.
[[nodiscard]] std::vector<cl_device_id> ListClDevices(const ClApi& api);
[[nodiscard]] DeviceInfo DescribeClDevice(const ClApi& api, cl_device_id device, int index);
/// For a device with cl_amd_device_attribute_query.
[[nodiscard]] std::optional<std::size_t> FindFreeClMemory(const ClApi& api, cl_device_id device);
[[nodiscard]] std::string GetClText(const ClApi& api, cl_device_id device, cl_uint what);
[[nodiscard]] std::string GetClText(const ClApi& api, cl_platform_id platform, cl_uint what);

[[nodiscard]] std::shared_ptr<IBackend> OpenClBackend(const ClApi& api, int index,
                                                      const ExternalHandles* handles);
[[nodiscard]] std::vector<std::shared_ptr<IBackend>> OpenAllClBackends(const ClApi& api);

}  // namespace drv_gpu_lib::detail
