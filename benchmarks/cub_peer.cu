#include <cub/util_allocator.cuh>

#include "benchmarks/cuda_check.hpp"
#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

class Cub final : public tools::Allocator {
public:
    void* Allocate(std::size_t bytes, const Stream& stream) override {
        void* pointer = nullptr;
        CheckRuntime(cache_.DeviceAllocate(0, &pointer, bytes, stream.GetNative<cudaStream_t>()));
        return pointer;
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        CheckRuntime(cache_.DeviceFree(0, pointer));
    }
    /// It never gives memory back, so what it holds is the peak.
    std::size_t GetPeakReserved() override {
        return cache_.cached_bytes[0].free + cache_.cached_bytes[0].live;
    }

private:
    cub::CachingDeviceAllocator cache_{2U, 8U};
};

}  // namespace

AllocatorPtr MakeCub() {
    return std::make_unique<Cub>();
}

}  // namespace drv_gpu_lib::benchmarks
