#include <rmm/cuda_device.hpp>
#include <rmm/mr/device/arena_memory_resource.hpp>
#include <rmm/mr/device/cuda_memory_resource.hpp>
#include <rmm/mr/device/pool_memory_resource.hpp>

#include <type_traits>

#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

using Upstream = rmm::mr::cuda_memory_resource;
using RmmPool = rmm::mr::pool_memory_resource<Upstream>;

template <typename Resource>
class Rmm final : public tools::Allocator {
public:
    explicit Rmm(std::size_t initial_bytes) : resource_(&upstream_, initial_bytes) {}

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return resource_.allocate(bytes, rmm::cuda_stream_view(stream.GetNative<cudaStream_t>()));
    }
    void Free(void* pointer, std::size_t bytes, const Stream& stream) override {
        resource_.deallocate(pointer, bytes,
                             rmm::cuda_stream_view(stream.GetNative<cudaStream_t>()));
    }
    std::size_t GetPeakReserved() override {
        if constexpr (std::is_same_v<Resource, RmmPool>) return resource_.pool_size();
        return 0;
    }

private:
    Upstream upstream_;
    Resource resource_;
};

}  // namespace

AllocatorPtr MakeRmmPool() {
    return std::make_unique<Rmm<RmmPool>>(0);
}

AllocatorPtr MakeRmmArena() {
    return std::make_unique<Rmm<rmm::mr::arena_memory_resource<Upstream>>>(
        rmm::percent_of_free_device_memory(75));
}

}  // namespace drv_gpu_lib::benchmarks
