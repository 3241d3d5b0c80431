#include "benchmarks/version_0_1.hpp"

// The include path leads to the headers of version 0.1, whose library is built under this name.
#define drv_gpu_lib drv_gpu_lib_0_1
#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/memory/memory_manager.hpp"
#undef drv_gpu_lib

namespace drv_gpu_lib::benchmarks {
namespace {

namespace v01 = ::drv_gpu_lib_0_1;

const v01::Stream& AsStream(void* handle) noexcept {
    return *static_cast<const v01::Stream*>(handle);
}

class Pool01 final : public tools::HandleAllocator {
public:
    explicit Pool01(v01::IBackend& backend) : memory_(&backend) {}

    void* Allocate(std::size_t bytes, const tools::StreamHandle& stream) override {
        return memory_.Allocate(bytes, AsStream(stream.Get()));
    }
    void Free(void* pointer, std::size_t /*bytes*/, const tools::StreamHandle& stream) override {
        memory_.Free(pointer, AsStream(stream.Get()));
    }
    void Trim() override { memory_.Trim(); }
    std::size_t GetPeakReserved() override {
        return memory_.GetSnapshot().total.peak_reserved_bytes;
    }
    std::size_t GetCacheHits() override { return memory_.GetSnapshot().total.cache_hits; }

private:
    v01::MemoryManager memory_;
};

class Version01 final : public EarlierVersion {
public:
    explicit Version01(v01::BackendType type) : backend_(v01::CreateBackend(type)) {}

    std::unique_ptr<tools::HandleAllocator> MakeAllocator() override {
        return std::make_unique<Pool01>(*backend_);
    }

    tools::StreamHandle Borrow(tools::StreamHandle native) override {
        struct Borrowed {
            tools::StreamHandle native;
            v01::Stream stream;
        };
        v01::Stream stream = v01::Stream::Borrow(*backend_, native.Get());
        const auto both =
            std::make_shared<Borrowed>(Borrowed{std::move(native), std::move(stream)});
        return {std::shared_ptr<void>(both, &both->stream),
                [](void* handle) { AsStream(handle).Synchronize(); }};
    }

private:
    std::shared_ptr<v01::IBackend> backend_;
};

}  // namespace

std::shared_ptr<EarlierVersion> OpenVersion01(bool on_cuda) {
    return std::make_shared<Version01>(on_cuda ? v01::BackendType::CUDA : v01::BackendType::CPU);
}

}  // namespace drv_gpu_lib::benchmarks
