#include "backends/opencl/context.hpp"

#include <array>

#include "backends/driver_error.hpp"

namespace drv_gpu_lib::detail {

ClContext::ClContext(const ClApi& api, cl_context context, cl_device_id device, int index)
    : api_(api),
      device_(device),
      info_(DescribeClDevice(api, device, index)),
      description_("OpenCL device " + std::to_string(index) + " (" + info_.name + ")") {
    if (context != nullptr) {
        Check(api_.RetainContext(context), "clRetainContext");
    } else {
        auto* const platform = QueryCl<cl_platform_id>(api_.GetDeviceInfo, device,
                                                       CL_DEVICE_PLATFORM, "clGetDeviceInfo");
        const std::array<cl_context_properties, 3> properties = {
            CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(platform), 0};
        cl_int result = CL_SUCCESS;
        context = api_.CreateContext(properties.data(), 1, &device, nullptr, nullptr, &result);
        Check(result, "clCreateContext");
    }
    context_ = {context, {api_.ReleaseContext}};
    service_ = CreateQueue(/*timed=*/false);
}

void ClContext::CheckAllocation(cl_int result, const char* call, std::size_t bytes) const {
    if (result == CL_OUT_OF_RESOURCES) {
        ThrowDriverError(call, bytes, description_, "CL_OUT_OF_RESOURCES", result, true);
    }
    Check(result, call, bytes);
}

ClRef<cl_command_queue> ClContext::CreateQueue(bool timed) const {
    cl_int result = CL_SUCCESS;
    cl_command_queue queue = api_.CreateCommandQueue(
        GetContext(), device_, timed ? CL_QUEUE_PROFILING_ENABLE : 0, &result);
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
