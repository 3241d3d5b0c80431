#include <cstdint>

#include "benchmarks/cuda_check.hpp"
#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

class CudaMalloc final : public tools::Allocator {
public:
    explicit CudaMalloc(bool managed) noexcept : managed_(managed) {}

    void* Allocate(std::size_t bytes, const Stream& /*stream*/) override {
        void* pointer = nullptr;
        CheckRuntime(managed_ ? cudaMallocManaged(&pointer, bytes) : cudaMalloc(&pointer, bytes));
        return pointer;
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        CheckRuntime(cudaFree(pointer));
    }

private:
    bool managed_;
};

class CudaMallocAsync final : public tools::Allocator {
public:
    CudaMallocAsync() {
        cudaMemPoolProps properties{};
        properties.allocType = cudaMemAllocationTypePinned;
        properties.location.type = cudaMemLocationTypeDevice;
        cudaMemPool_t pool = nullptr;
        CheckRuntime(cudaMemPoolCreate(&pool, &properties));
        pool_.reset(pool);
        std::uint64_t keep_all = UINT64_MAX;
        CheckRuntime(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    }

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        void* pointer = nullptr;
        CheckRuntime(cudaMallocFromPoolAsync(&pointer, bytes, pool_.get(),
                                             stream.GetNative<cudaStream_t>()));
        return pointer;
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& stream) override {
        CheckRuntime(cudaFreeAsync(pointer, stream.GetNative<cudaStream_t>()));
    }
    void Trim() override { CheckRuntime(cudaMemPoolTrimTo(pool_.get(), 0)); }
    std::size_t GetPeakReserved() override {
        std::uint64_t bytes = 0;
        CheckRuntime(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrReservedMemHigh, &bytes));
        return bytes;
    }

private:
    struct Destroy {
        void operator()(cudaMemPool_t pool) const noexcept {
            cudaDeviceSynchronize();
            cudaMemPoolTrimTo(pool, 0);
            cudaMemPoolDestroy(pool);
        }
    };
    std::unique_ptr<CUmemPoolHandle_st, Destroy> pool_;
};

class CudaCopies final : public VendorCopies {
public:
    std::shared_ptr<std::byte> AllocatePinned(std::size_t bytes) override {
        void* pointer = nullptr;
        CheckRuntime(cudaHostAlloc(&pointer, bytes, cudaHostAllocDefault));
        return {static_cast<std::byte*>(pointer), cudaFreeHost};
    }
    void Upload(void* device, std::size_t offset, const void* host, std::size_t bytes,
                bool wait) override {
        CheckRuntime(cudaMemcpyAsync(static_cast<std::byte*>(device) + offset, host, bytes,
                                     cudaMemcpyHostToDevice));
        if (wait) CheckRuntime(cudaStreamSynchronize(nullptr));
    }
    void Download(void* host, void* device, std::size_t bytes) override {
        CheckRuntime(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost));
        CheckRuntime(cudaStreamSynchronize(nullptr));
    }
    void CopyOnDevice(void* dst, void* src, std::size_t bytes) override {
        CheckRuntime(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice));
        CheckRuntime(cudaStreamSynchronize(nullptr));
    }
    void UploadPlainly(void* device, const void* host, std::size_t bytes) override {
        CheckRuntime(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
    }
    void DownloadPlainly(void* host, void* device, std::size_t bytes) override {
        CheckRuntime(cudaMemcpy(host, device, bytes, cudaMemcpyDeviceToHost));
    }

    void CopyInLoop(const Scatter& pieces) override {
        for (std::size_t i = 0; i < pieces.dst_offsets.size(); ++i) {
            CheckRuntime(
                cudaMemcpyAsync(static_cast<std::byte*>(pieces.dst) + pieces.dst_offsets[i],
                                static_cast<std::byte*>(pieces.src) + pieces.src_offsets[i],
                                pieces.piece_bytes, GetKind(pieces)));
        }
        CheckRuntime(cudaStreamSynchronize(nullptr));
    }
    std::function<void()> PrepareBatch([[maybe_unused]] const Scatter& pieces) override {
#if CUDART_VERSION >= 13000
        std::vector<void*> dsts;
        std::vector<const void*> srcs;
        for (std::size_t i = 0; i < pieces.dst_offsets.size(); ++i) {
            dsts.push_back(static_cast<std::byte*>(pieces.dst) + pieces.dst_offsets[i]);
            srcs.push_back(static_cast<std::byte*>(pieces.src) + pieces.src_offsets[i]);
        }
        return [dsts, srcs, sizes = std::vector(dsts.size(), pieces.piece_bytes)] {
            cudaMemcpyAttributes attributes{};
            attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
            std::size_t first = 0;
            CheckRuntime(cudaMemcpyBatchAsync(dsts.data(), srcs.data(), sizes.data(), sizes.size(),
                                              &attributes, &first, 1, cudaStreamPerThread));
            CheckRuntime(cudaStreamSynchronize(cudaStreamPerThread));
        };
#else
        return nullptr;
#endif
    }
    void CopyRows(const Scatter& ends, std::size_t rows, std::size_t dst_pitch) override {
        CheckRuntime(cudaMemcpy2DAsync(ends.dst, dst_pitch, ends.src, ends.piece_bytes,
                                       ends.piece_bytes, rows, GetKind(ends)));
        CheckRuntime(cudaStreamSynchronize(nullptr));
    }

private:
    static cudaMemcpyKind GetKind(const Scatter& pieces) noexcept {
        if (pieces.kind == Scatter::Kind::Across) return cudaMemcpyDeviceToDevice;
        return pieces.kind == Scatter::Kind::Up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    }
};

}  // namespace

AllocatorPtr MakeCudaMalloc() {
    return std::make_unique<CudaMalloc>(false);
}

AllocatorPtr MakeCudaMallocManaged() {
    return std::make_unique<CudaMalloc>(true);
}

AllocatorPtr MakeCudaMallocAsync() {
    return std::make_unique<CudaMallocAsync>();
}

std::unique_ptr<VendorCopies> MakeCudaCopies() {
    return std::make_unique<CudaCopies>();
}

}  // namespace drv_gpu_lib::benchmarks
