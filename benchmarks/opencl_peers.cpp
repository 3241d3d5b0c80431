#ifdef DRVGPU_HAS_OPENCL

#include <array>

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
    void UploadPlainly(void* device, const void* host, std::size_t bytes) override {
        CheckClResult(DRVGPU_CL(clEnqueueWriteBuffer)(queue_, static_cast<cl_mem>(device), CL_TRUE,
                                                      0, bytes, host, 0, nullptr, nullptr),
                      "clEnqueueWriteBuffer");
    }
    void DownloadPlainly(void* host, void* device, std::size_t bytes) override {
        Download(host, device, bytes);
    }

    void CopyInLoop(const Scatter& pieces) override {
        for (std::size_t i = 0; i < pieces.dst_offsets.size(); ++i) {
            CheckClResult(Enqueue(pieces, pieces.dst_offsets[i], pieces.src_offsets[i]), "a copy");
        }
        CheckClResult(DRVGPU_CL(clFinish)(queue_), "clFinish");
    }
    std::function<void()> PrepareBatch(const Scatter& /*pieces*/) override { return nullptr; }
    void CopyRows(const Scatter& ends, std::size_t rows, std::size_t dst_pitch) override {
        const std::array<std::size_t, 3> zero{};
        const std::array<std::size_t, 3> box = {ends.piece_bytes, rows, 1};
        auto* const dst = static_cast<cl_mem>(ends.dst);
        CheckClResult(ends.kind == Scatter::Kind::Across
                          ? DRVGPU_CL(clEnqueueCopyBufferRect)(
                                queue_, static_cast<cl_mem>(ends.src), dst, zero.data(),
                                zero.data(), box.data(), 0, 0, dst_pitch, 0, 0, nullptr, nullptr)
                          : DRVGPU_CL(clEnqueueWriteBufferRect)(
                                queue_, dst, CL_FALSE, zero.data(), zero.data(), box.data(),
                                dst_pitch, 0, 0, 0, ends.src, 0, nullptr, nullptr),
                      "a rectangular copy");
        CheckClResult(DRVGPU_CL(clFinish)(queue_), "clFinish");
    }

private:
    [[nodiscard]] cl_int Enqueue(const Scatter& pieces, std::size_t to, std::size_t from) const {
        auto* const dst = static_cast<cl_mem>(pieces.dst);
        auto* const src = static_cast<cl_mem>(pieces.src);
        const std::size_t bytes = pieces.piece_bytes;
        if (pieces.kind == Scatter::Kind::Up) {
            return DRVGPU_CL(clEnqueueWriteBuffer)(queue_, dst, CL_FALSE, to, bytes,
                                                   static_cast<std::byte*>(pieces.src) + from, 0,
                                                   nullptr, nullptr);
        }
        if (pieces.kind == Scatter::Kind::Down) {
            return DRVGPU_CL(clEnqueueReadBuffer)(queue_, src, CL_FALSE, from, bytes,
                                                  static_cast<std::byte*>(pieces.dst) + to, 0,
                                                  nullptr, nullptr);
        }
        return DRVGPU_CL(clEnqueueCopyBuffer)(queue_, src, dst, from, to, bytes, 0, nullptr,
                                              nullptr);
    }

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
