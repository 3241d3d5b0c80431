#pragma once

#include <CL/cl.h>

#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/interop/device_guard.hpp"
#include "DrvGPU/memory/arena.hpp"
#include "DrvGPU/memory/images.hpp"

// An OpenCL backend's handles with their own types; none is retained for the caller. Each throws
// InvalidArgument for another backend. The last two functions need the ICD loader linked.

namespace drv_gpu_lib {

[[nodiscard]] inline cl_context GetCLContext(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::OPENCL);
    return static_cast<cl_context>(backend.GetNativeContext());
}

[[nodiscard]] inline cl_device_id GetCLDevice(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::OPENCL);
    return static_cast<cl_device_id>(backend.GetNativeDevice());
}

/// The default queue.
[[nodiscard]] inline cl_command_queue GetCLQueue(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::OPENCL);
    return static_cast<cl_command_queue>(backend.GetNativeQueue());
}

[[nodiscard]] inline cl_command_queue GetCLQueue(const Stream& stream) {
    detail::RequireVendor(stream.GetBackend(), BackendType::OPENCL);
    return stream.GetNative<cl_command_queue>();
}

namespace detail {

inline void RequireContextOf(cl_kernel kernel, const IBackend& backend) {
    cl_context context = nullptr;
    if (clGetKernelInfo(kernel, CL_KERNEL_CONTEXT, sizeof(cl_context), static_cast<void*>(&context),
                        nullptr) != CL_SUCCESS) {
        return;  // The call that follows reports a bad kernel.
    }
    if (context == backend.GetNativeContext()) return;
    throw InvalidArgument("the memory, on " + backend.Describe() +
                          ", belongs to another context than the kernel: copy it to a buffer of "
                          "the kernel's context");
}

}  // namespace detail

/// Sets a kernel's argument to a buffer of any type but Host, and takes the buffer for `queue`.
/// Memory that is not coherent goes to the kernel, and the host has it back after the next wait for
/// it. Throws InvalidArgument for memory of another context than the kernel's, which some drivers
/// would accept and then read or write other bytes.
inline void SetKernelArgument(cl_kernel kernel, cl_uint index, IMemoryBuffer& buffer,
                              StreamRef queue = {}) {
    if (buffer.GetType() == MemoryType::Host)
        throw InvalidArgument("kernels cannot reach Host memory");
    detail::Storage* const storage = detail::GetStorage(buffer);
    if (storage != nullptr) detail::RequireContextOf(kernel, storage->GetBackend());
    cl_mem handle = buffer.GetCLMemFor(queue);
    cl_int result = CL_INVALID_MEM_OBJECT;
    if (handle != nullptr || buffer.GetSize() == 0) {
        result = clSetKernelArg(kernel, index, sizeof(cl_mem), static_cast<const void*>(&handle));
    } else if (buffer.GetType() == MemoryType::SVM || buffer.GetType() == MemoryType::Unified) {
#ifdef CL_VERSION_2_0
        result = clSetKernelArgSVMPointer(
            kernel, index, storage != nullptr ? storage->GetBlock().pointer : buffer.Data());
#endif
    }
    if (result != CL_SUCCESS) {
        throw DeviceError("setting kernel argument " + std::to_string(index) +
                              " failed with OpenCL error " + std::to_string(result),
                          result);
    }
    if (storage != nullptr) storage->Lend(queue);
}

#ifdef CL_VERSION_2_0
/// Tells a kernel of all the memory that it may reach through pointers stored in an arena.
inline void DeclareToKernel(cl_kernel kernel, const ArenaAccess& access) {
    const std::vector<void*>& pointers = access.GetPointers();
    if (pointers.empty()) return;
    detail::RequireContextOf(kernel, access.GetBackend());
    const cl_int result =
        clSetKernelExecInfo(kernel, CL_KERNEL_EXEC_INFO_SVM_PTRS, pointers.size() * sizeof(void*),
                            static_cast<const void*>(pointers.data()));
    if (result == CL_SUCCESS) return;
    throw DeviceError("clSetKernelExecInfo failed with OpenCL error " + std::to_string(result),
                      result);
}
#endif

}  // namespace drv_gpu_lib
