#ifdef DRVGPU_HAS_OPENCL

#include "benchmarks/peers.hpp"
#include "examples/kernels/opencl_loader.hpp"

// DRVGPU_CL gives the loader's own functions, so these are plain OpenCL calls.

namespace drv_gpu_lib::benchmarks {
namespace {

using tools::CheckClResult;

cl_mem CreateClBuffer(IBackend& backend, cl_mem_flags flags, std::size_t bytes) {
    cl_int result = CL_SUCCESS;
    cl_mem buffer = DRVGPU_CL(clCreateBuffer)(static_cast<cl_context>(backend.GetNativeContext()),
                                              flags, bytes, nullptr, &result);
    CheckClResult(result, "clCreateBuffer");
    return buffer;
}

class ClCreateBuffer final : public tools::Allocator {
public:
    explicit ClCreateBuffer(IBackend& backend) noexcept : backend_(backend) {}

    void* Allocate(std::size_t bytes, const Stream& /*stream*/) override {
        return CreateClBuffer(backend_, CL_MEM_READ_WRITE, bytes);
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        DRVGPU_CL(clReleaseMemObject)(static_cast<cl_mem>(pointer));
    }

private:
    IBackend& backend_;
};

class ClCopies final : public VendorCopies {
public:
    explicit ClCopies(IBackend& backend)
        : backend_(backend), queue_(static_cast<cl_command_queue>(backend.GetNativeQueue())) {}

    std::shared_ptr<std::byte> AllocatePinned(std::size_t bytes) override {
        const std::shared_ptr<_cl_mem> buffer(
            CreateClBuffer(backend_, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes),
            DRVGPU_CL(clReleaseMemObject));
        cl_int result = CL_SUCCESS;
        void* const mapped =
            DRVGPU_CL(clEnqueueMapBuffer)(queue_, buffer.get(), CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
                                          0, bytes, 0, nullptr, nullptr, &result);
        CheckClResult(result, "clEnqueueMapBuffer");
        return {static_cast<std::byte*>(mapped), [buffer, queue = queue_](void* address) {
                    DRVGPU_CL(clEnqueueUnmapMemObject)(queue, buffer.get(), address, 0, nullptr,
                                                       nullptr);
                    DRVGPU_CL(clFinish)(queue);
                }};
    }
    void Upload(void* device, std::size_t offset, const void* host, std::size_t bytes,
                bool wait) override {
        CheckClResult(DRVGPU_CL(clEnqueueWriteBuffer)(queue_, static_cast<cl_mem>(device), CL_FALSE,
                                                      offset, bytes, host, 0, nullptr, nullptr),
                      "clEnqueueWriteBuffer");
        // A blocking write may return before the device has the data.
        if (wait) CheckClResult(DRVGPU_CL(clFinish)(queue_), "clFinish");
    }
    void Download(void* host, void* device, std::size_t bytes) override {
        CheckClResult(DRVGPU_CL(clEnqueueReadBuffer)(queue_, static_cast<cl_mem>(device), CL_TRUE,
                                                     0, bytes, host, 0, nullptr, nullptr),
                      "clEnqueueReadBuffer");
    }
    void CopyOnDevice(void* dst, void* src, std::size_t bytes) override {
        CheckClResult(DRVGPU_CL(clEnqueueCopyBuffer)(queue_, static_cast<cl_mem>(src),
                                                     static_cast<cl_mem>(dst), 0, 0, bytes, 0,
                                                     nullptr, nullptr),
                      "clEnqueueCopyBuffer");
        CheckClResult(DRVGPU_CL(clFinish)(queue_), "clFinish");
    }

private:
    IBackend& backend_;
    cl_command_queue queue_;
};

}  // namespace

AllocatorPtr MakeClCreateBuffer(IBackend& backend) {
    return std::make_unique<ClCreateBuffer>(backend);
}

std::unique_ptr<VendorCopies> MakeClCopies(IBackend& backend) {
    return std::make_unique<ClCopies>(backend);
}

}  // namespace drv_gpu_lib::benchmarks

#endif
