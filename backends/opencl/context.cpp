#include "backends/opencl/context.hpp"

#include <array>

#include "backends/driver_error.hpp"

namespace drv_gpu_lib::detail {

cl_platform_id GetPlatform(const ClApi& api, cl_device_id device) {
    return QueryCl<cl_platform_id>(api.GetDeviceInfo, device, CL_DEVICE_PLATFORM,
                                   "clGetDeviceInfo");
}

std::vector<cl_device_id> GetPlatformDevices(const ClApi& api, cl_device_id device) {
    cl_platform_id platform = GetPlatform(api, device);
    cl_uint count = 0;
    CheckCl(api.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count), "clGetDeviceIDs");
    std::vector<cl_device_id> devices(count);
    CheckCl(api.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, devices.data(), nullptr),
            "clGetDeviceIDs");
    return devices;
}

std::vector<cl_device_id> GetContextDevices(const ClApi& api, cl_context context) {
    std::size_t bytes = 0;
    CheckCl(api.GetContextInfo(context, CL_CONTEXT_DEVICES, 0, nullptr, &bytes),
            "clGetContextInfo");
    std::vector<cl_device_id> devices(bytes / sizeof(cl_device_id));
    CheckCl(api.GetContextInfo(context, CL_CONTEXT_DEVICES, bytes,
                               static_cast<void*>(devices.data()), nullptr),
            "clGetContextInfo");
    return devices;
}

ClRef<cl_context> CreateClContext(const ClApi& api, const std::vector<cl_device_id>& devices) {
    const std::array<cl_context_properties, 3> properties = {
        CL_CONTEXT_PLATFORM,
        reinterpret_cast<cl_context_properties>(GetPlatform(api, devices.at(0))), 0};
    cl_int result = CL_SUCCESS;
    cl_context context = api.CreateContext(properties.data(), static_cast<cl_uint>(devices.size()),
                                           devices.data(), nullptr, nullptr, &result);
    CheckCl(result, "clCreateContext");
    return {context, {api.ReleaseContext}};
}

ClContext::ClContext(const ClApi& api, cl_context context, cl_device_id device, int index)
    : api_(api),
      device_(device),
      info_(DescribeClDevice(api, device, index)),
      description_("OpenCL device " + std::to_string(index) + " (" + info_.name + ")") {
    if (context == nullptr) {
        context_ = CreateClContext(api_, {device});
    } else {
        Check(api_.RetainContext(context), "clRetainContext");
        context_ = {context, {api_.ReleaseContext}};
    }
    // SVM belongs to the context, so it is only of a kind that all of its devices have.
    const std::vector<cl_device_id> members = GetContextDevices(api_, GetContext());
    for (cl_device_id member : members) {
        if (member == device) continue;
        const DeviceInfo other = DescribeClDevice(api_, member, index);
        const SharingSupport& own = info_.sharing;
        info_.sharing = {own.coarse_grain && other.sharing.coarse_grain,
                         own.fine_grain && other.sharing.fine_grain,
                         own.system && other.sharing.system, own.atomics && other.sharing.atomics};
        if (!other.Supports(MemoryType::SVM)) info_.memory_types = other.memory_types;
    }
    info_.portable_pinned = members.size() >= GetPlatformDevices(api_, device).size();
    const std::string platform = GetClText(api_, GetPlatform(api_, device), CL_PLATFORM_NAME);
    waits_only_for_events_ = platform == "rusticl";
    marks_by_barriers_ = platform == "NVIDIA CUDA";
    counts_queued_uses_ = platform == "Portable Computing Language";
    needs_roots_for_boxes_ = platform == "Portable Computing Language" || platform == "rusticl";
    service_ = CreateQueue(/*timed=*/false);
}

Region ClContext::GetRoot(const Region& region) const {
    constexpr const char* kCall = "clGetMemObjectInfo";
    auto* const buffer = static_cast<cl_mem>(region.base);
    auto* const parent =
        QueryCl<cl_mem>(api_.GetMemObjectInfo, buffer, CL_MEM_ASSOCIATED_MEMOBJECT, kCall);
    if (parent == nullptr) return region;
    return {
        region.space, parent,
        region.offset + QueryCl<std::size_t>(api_.GetMemObjectInfo, buffer, CL_MEM_OFFSET, kCall)};
}

void ClContext::CheckAllocation(cl_int result, const char* call, std::size_t bytes) const {
    if (result == CL_OUT_OF_RESOURCES) {
        ThrowDriverError(call, bytes, description_, "CL_OUT_OF_RESOURCES", result, true);
    }
    Check(result, call, bytes);
}

ClRef<cl_command_queue> ClContext::CreateQueue(bool timed, int priority) const {
    constexpr cl_bitfield kPriority = 0x1096;
    constexpr cl_bitfield kHigh = 1;
    constexpr cl_bitfield kLow = 4;
    const cl_command_queue_properties flags = timed ? CL_QUEUE_PROFILING_ENABLE : 0;
    const std::array<cl_bitfield, 5> properties = {CL_QUEUE_PROPERTIES, flags, kPriority,
                                                   priority > 0 ? kHigh : kLow, 0};
    cl_int result = CL_SUCCESS;
    cl_command_queue queue = priority == 0
                                 ? api_.CreateCommandQueue(GetContext(), device_, flags, &result)
                                 : api_.CreateCommandQueueWithProperties(
                                       GetContext(), device_, properties.data(), &result);
    Check(result, "clCreateCommandQueue");
    return {queue, {api_.ReleaseCommandQueue}};
}

ClRef<cl_command_queue> ClContext::RetainQueue(cl_command_queue queue) const {
    if (queue == nullptr) throw InvalidArgument("the OpenCL queue is null");
    if (QueryCl<cl_context>(api_.GetCommandQueueInfo, queue, CL_QUEUE_CONTEXT,
                            "clGetCommandQueueInfo") != GetContext()) {
        throw InvalidArgument("the queue belongs to another context than " + description_);
    }
    Check(api_.RetainCommandQueue(queue), "clRetainCommandQueue");
    return {queue, {api_.ReleaseCommandQueue}};
}

ClRef<cl_mem> ClContext::CreateBuffer(std::size_t bytes, void* host) const {
    const cl_mem_flags flags = CL_MEM_READ_WRITE | (host == nullptr ? 0 : CL_MEM_USE_HOST_PTR);
    cl_int result = CL_SUCCESS;
    cl_mem buffer = api_.CreateBuffer(GetContext(), flags, bytes, host, &result);
    CheckAllocation(result, "clCreateBuffer", bytes);
    return {buffer, {api_.ReleaseMemObject}};
}

void ClContext::AwaitService(cl_event event, const char* call, std::size_t bytes) const {
    cl_int result = api_.WaitForEvents(1, &event);
    if (result == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) {
        // The command's own status says why.
        api_.GetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof result, &result,
                          nullptr);
    } else if (result != CL_SUCCESS && api_.Finish(GetServiceQueue()) == CL_SUCCESS) {
        // The wait failed and the command did not, so the caller's state must follow the command.
        return;
    }
    CheckAllocation(result, call, bytes);
}

}  // namespace drv_gpu_lib::detail
