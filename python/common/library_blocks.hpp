#pragma once

#include <algorithm>
#include <cstdint>

#include "DrvGPU/drv_gpu.hpp"

// Blocks on the terms that PyTorch's and CuPy's own pools set.
namespace drv_gpu_lib::python {

/// Both round sizes up to this, and textures rely on addresses that are multiples of it.
inline constexpr std::size_t kBlockUnit = 512;

[[nodiscard]] inline std::size_t RoundToUnit(std::size_t bytes) noexcept {
    return bytes > detail::kLargestRequest
               ? bytes
               : detail::AlignUp(std::max<std::size_t>(bytes, 1), kBlockUnit);
}

/// Asking for the alignment would pad the search, and so pass over holes that fit exactly. It is
/// needed only next to blocks of other sizes.
[[nodiscard]] inline void* AllocateUnits(MemoryManager& memory, std::size_t bytes,
                                         AllocationOptions options) {
    void* const pointer = memory.Allocate(bytes, options);
    if (reinterpret_cast<std::uintptr_t>(pointer) % kBlockUnit == 0) return pointer;
    memory.Free(pointer);
    options.alignment = kBlockUnit;
    return memory.Allocate(bytes, options);
}

/// AllocateUnits if the stream has a block at hand, and else null. It never waits.
[[nodiscard]] inline void* TryAllocateUnits(MemoryManager& memory, std::size_t bytes,
                                            StreamRef stream) {
    void* const pointer = detail::GetState(memory).TryAllocate(bytes, stream);
    if (reinterpret_cast<std::uintptr_t>(pointer) % kBlockUnit == 0) return pointer;
    memory.Free(pointer);
    return nullptr;
}

/// Waits for the device. False, at once, if that would break a graph capture.
[[nodiscard]] inline bool TrySynchronize(MemoryManager& memory) {
    try {
        detail::GetState(memory).GetDevice().Synchronize(/*by_fence=*/true);
        return true;
    } catch (const InvalidArgument&) {
        return false;
    }
}

/// Adds the work so far on a stream, without the use of its handle: those pools let a stream be
/// destroyed before the blocks that were allocated on it.
inline void AddOpenFence(detail::FenceSet& fences, const detail::TimelinePtr& stream) {
    fences.Add(stream, stream->Now());
}

}  // namespace drv_gpu_lib::python
