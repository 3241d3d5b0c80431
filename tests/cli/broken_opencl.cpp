// Preloaded into the command, this stands between it and the real OpenCL loader, and misbehaves in
// the way that BROKEN_OPENCL names.

#include <CL/cl.h>
#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

bool Breaks(std::string_view way) {
    const char* const chosen = std::getenv("BROKEN_OPENCL");  // NOLINT(concurrency-mt-unsafe)
    return chosen != nullptr && way == chosen;
}

}  // namespace

#define DRVGPU_REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

/// Hands out this library as the loader. It links the real one, where dlsym finds the other calls.
void* dlopen(const char* file, int mode) noexcept {
    Dl_info self{};
    if (file != nullptr && std::strstr(file, "libOpenCL.so") != nullptr &&
        dladdr(reinterpret_cast<void*>(&Breaks), &self) != 0) {
        file = self.dli_fname;
    }
    return DRVGPU_REAL(dlopen)(file, mode);
}

cl_int clGetPlatformIDs(cl_uint room, cl_platform_id* platforms, cl_uint* count) {
    if (Breaks("abort")) std::abort();
    if (Breaks("exit")) _exit(0);
    while (Breaks("hang")) pause();
    if (Breaks("chatter")) dprintf(STDOUT_FILENO, "a driver's greeting\n");
    return DRVGPU_REAL(clGetPlatformIDs)(room, platforms, count);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t room, void* value,
                       size_t* size) {
    if (what != CL_DEVICE_NAME || !Breaks("name"))
        return DRVGPU_REAL(clGetDeviceInfo)(device, what, room, value, size);
    constexpr std::string_view kName = "a\"},\n\x1b[2J\xff\\z";
    if (size != nullptr) *size = kName.size() + 1;
    if (room > kName.size()) std::memcpy(value, kName.data(), kName.size() + 1);
    return CL_SUCCESS;
}

cl_context clCreateContext(const cl_context_properties* properties, cl_uint count,
                           const cl_device_id* devices,
                           void (*notify)(const char*, const void*, size_t, void*), void* user,
                           cl_int* result) {
    if (Breaks("refuse a context")) count = 0;
    return DRVGPU_REAL(clCreateContext)(properties, count, devices, notify, user, result);
}

cl_int clEnqueueCopyBufferRect(cl_command_queue queue, cl_mem src, cl_mem dst,
                               const size_t* src_origin, const size_t* dst_origin,
                               const size_t* region, size_t src_row, size_t src_slice,
                               size_t dst_row, size_t dst_slice, cl_uint waits,
                               const cl_event* events, cl_event* event) {
    if (Breaks("crash in a pitched copy")) static_cast<void>(std::raise(SIGSEGV));
    return DRVGPU_REAL(clEnqueueCopyBufferRect)(queue, src, dst, src_origin, dst_origin, region,
                                                src_row, src_slice, dst_row, dst_slice, waits,
                                                events, event);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem src, cl_mem dst, size_t src_offset,
                           size_t dst_offset, size_t bytes, cl_uint waits, const cl_event* events,
                           cl_event* event) {
    if (Breaks("crash in a copy")) static_cast<void>(std::raise(SIGSEGV));
    while (Breaks("hang in a copy")) pause();
    if (Breaks("refuse a copy")) return CL_OUT_OF_RESOURCES;
    if (Breaks("lose a byte") && bytes > 1) --bytes;
    return DRVGPU_REAL(clEnqueueCopyBuffer)(queue, src, dst, src_offset, dst_offset, bytes, waits,
                                            events, event);
}

cl_int clEnqueueBarrierWithWaitList(cl_command_queue queue, cl_uint waits, const cl_event* events,
                                    cl_event* event) {
    const bool ignore = Breaks("ignore waits");
    return DRVGPU_REAL(clEnqueueBarrierWithWaitList)(queue, ignore ? 0 : waits,
                                                     ignore ? nullptr : events, event);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
