#include <rmm/aligned.hpp>
#include <rmm/cuda_device.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <type_traits>

#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

using RmmPool = rmm::mr::pool_memory_resource;

template <typename Resource>
class Rmm final : public tools::Allocator {
public:
    explicit Rmm(std::size_t initial_bytes)
        : resource_(rmm::mr::cuda_memory_resource(), initial_bytes) {}

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return resource_.allocate(stream.GetNative<cudaStream_t>(), bytes,
                                  rmm::CUDA_ALLOCATION_ALIGNMENT);
    }
    void Free(void* pointer, std::size_t bytes, const Stream& stream) override {
        resource_.deallocate(stream.GetNative<cudaStream_t>(), pointer, bytes,
                             rmm::CUDA_ALLOCATION_ALIGNMENT);
    }
    std::size_t GetPeakReserved() override {
        if constexpr (std::is_same_v<Resource, RmmPool>) return resource_.pool_size();
        return 0;
    }

private:
    Resource resource_;
};

}  // namespace

AllocatorPtr MakeRmmPool() {
    return std::make_unique<Rmm<RmmPool>>(0);
}

AllocatorPtr MakeRmmArena() {
    return std::make_unique<Rmm<rmm::mr::arena_memory_resource>>(
        rmm::percent_of_free_device_memory(75));
}

}  // namespace drv_gpu_lib::benchmarks
