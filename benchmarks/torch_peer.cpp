#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// PyTorch has one allocator for the process. Each of these leaves it empty for the next.
class Torch final : public tools::Allocator {
public:
    explicit Torch(bool expandable) {
        caching::init(1);
        c10::CachingAllocator::setAllocatorSettings(expandable ? "expandable_segments:True"
                                                               : "expandable_segments:False");
        caching::resetPeakStats(0);
    }
    Torch(const Torch&) = delete;
    Torch& operator=(const Torch&) = delete;
    ~Torch() override {
        detail::Attempt("emptying PyTorch's cache", [] { caching::emptyCache(); });
    }

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return caching::raw_alloc_with_stream(bytes, stream.GetNative<cudaStream_t>());
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        caching::raw_delete(pointer);
    }
    /// Its cached blocks name their stream, which it expects to live for ever.
    void ForgetStream(const Stream& /*stream*/) override { caching::emptyCache(); }
    std::size_t GetPeakReserved() override {
        return static_cast<std::size_t>(caching::getDeviceStats(0).reserved_bytes[0].peak);
    }
};

}  // namespace

AllocatorPtr MakeTorch(bool expandable) {
    return std::make_unique<Torch>(expandable);
}

}  // namespace drv_gpu_lib::benchmarks
