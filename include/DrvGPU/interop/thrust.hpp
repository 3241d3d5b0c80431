#pragma once

#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <cstddef>
#include <type_traits>

#include "DrvGPU/memory/memory_manager.hpp"

// The manager, and the stream if one is given, must outlive these allocators and their memory.

namespace drv_gpu_lib {

/// The temporary storage of Thrust's algorithms:
/// `thrust::sort(thrust::cuda::par(scratch).on(stream), ...)`, with the same stream.
class ThrustScratch {
public:
    explicit ThrustScratch(MemoryManager& memory, StreamRef stream = {}) noexcept
        : memory_(&memory), stream_(stream) {}

    // NOLINTBEGIN(readability-identifier-naming): the names that Thrust calls.
    using value_type = char;
    [[nodiscard]] char* allocate(std::size_t bytes) const {
        return static_cast<char*>(memory_->Allocate(bytes, stream_));
    }
    void deallocate(char* pointer, std::size_t /*bytes*/) const noexcept {
        memory_->Free(pointer, stream_);
    }
    // NOLINTEND(readability-identifier-naming)

private:
    MemoryManager* memory_;
    StreamRef stream_;
};

/// The allocator of a thrust::device_vector. Its memory is for any stream, as cudaMalloc's is.
template <typename T>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
public:
    // NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): the standard's terms.
    using pointer = thrust::device_ptr<T>;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    using is_always_equal = std::false_type;
    template <typename Other>
    struct rebind {
        using other = ThrustAllocator<Other>;
    };

    ThrustAllocator(MemoryManager& memory) noexcept : memory_(&memory) {}
    template <typename Other>
    __host__ __device__ ThrustAllocator(const ThrustAllocator<Other>& other) noexcept
        : memory_(other.GetManager()) {}

    [[nodiscard]] pointer allocate(std::size_t count) {
        return pointer(
            static_cast<T*>(memory_->Allocate(detail::SaturatingMultiply(count, sizeof(T)))));
    }
    void deallocate(pointer block, std::size_t /*count*/) noexcept { memory_->Free(block.get()); }
    // NOLINTEND(readability-identifier-naming,google-explicit-constructor)

    [[nodiscard]] __host__ __device__ MemoryManager* GetManager() const noexcept { return memory_; }
    __host__ __device__ bool operator==(const ThrustAllocator& other) const noexcept {
        return memory_ == other.memory_;
    }
    __host__ __device__ bool operator!=(const ThrustAllocator& other) const noexcept {
        return memory_ != other.memory_;
    }

private:
    MemoryManager* memory_;
};

}  // namespace drv_gpu_lib
