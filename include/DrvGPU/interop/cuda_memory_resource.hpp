#pragma once

#include <cuda/memory_resource>
// Where CCCL has <cuda/stream>, the other header is deprecated.
#if __has_include(<cuda/stream>)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

#include <cstddef>

#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

/// A MemoryManager's Device memory as a stream-ordered `cuda::mr` resource. The manager must
/// outlive it. Before CCCL 3.1, define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE for the whole
/// program.
class CudaMemoryResource {
public:
    explicit CudaMemoryResource(MemoryManager& memory) noexcept : memory_(&memory) {}

    // NOLINTBEGIN(readability-identifier-naming): the names of the concepts, before and from
    // CCCL 3.1.
    [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                                 std::size_t alignment = kMinAlignment) {
        return memory_->Allocate(
            bytes, {MemoryType::Device, Name(stream), MemoryFlags::Default, alignment});
    }
    void deallocate(cuda::stream_ref stream, void* pointer, std::size_t /*bytes*/,
                    std::size_t /*alignment*/ = 0) noexcept {
        memory_->Free(pointer, Name(stream));
    }
    [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                       cuda::stream_ref stream) {
        return allocate(stream, bytes, alignment);
    }
    void deallocate_async(void* pointer, std::size_t bytes, std::size_t /*alignment*/,
                          cuda::stream_ref stream) noexcept {
        deallocate(stream, pointer, bytes);
    }

    /// Memory for any stream.
    [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = kMinAlignment) {
        return memory_->Allocate(bytes, {MemoryType::Device, {}, MemoryFlags::Default, alignment});
    }
    void deallocate_sync(void* pointer, std::size_t /*bytes*/,
                         std::size_t /*alignment*/ = 0) noexcept {
        memory_->Free(pointer, StreamRef());
    }
    [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = kMinAlignment) {
        return allocate_sync(bytes, alignment);
    }
    void deallocate(void* pointer, std::size_t bytes, std::size_t /*alignment*/ = 0) noexcept {
        deallocate_sync(pointer, bytes);
    }

    friend constexpr void get_property(const CudaMemoryResource& /*resource*/,
                                       cuda::mr::device_accessible /*property*/) noexcept {}
    // NOLINTEND(readability-identifier-naming)

    bool operator==(const CudaMemoryResource& other) const noexcept {
        return memory_ == other.memory_;
    }
    bool operator!=(const CudaMemoryResource& other) const noexcept {
        return memory_ != other.memory_;
    }

private:
    /// In a stream-ordered call, stream 0 is a stream like any other.
    template <bool ZeroIsPerThread = detail::kZeroIsPerThread>
    [[nodiscard]] static StreamRef Name(cuda::stream_ref stream) noexcept {
        return ZeroIsPerThread ? StreamRef(stream.get())
                               : StreamRef::FromNativeOrLegacy(stream.get());
    }
    MemoryManager* memory_;
};

}  // namespace drv_gpu_lib
