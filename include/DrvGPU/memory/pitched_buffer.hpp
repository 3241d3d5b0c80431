#pragma once

#include <algorithm>
#include <memory>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

/// A buffer for a 2D or 3D array, whose rows each start on an aligned address.
struct PitchedBuffer {
    std::shared_ptr<IMemoryBuffer> buffer;
    Pitch pitch;
    Extent extent;
};

/// Rows are padded to `options.alignment`, and to 512 bytes at least, which suits textures too.
[[nodiscard]] inline PitchedBuffer AllocatePitched(MemoryManager& memory, Extent extent,
                                                   AllocationOptions options = {}) {
    memory.GetBackend().CheckRequest({0, options.type, options.flags, options.alignment});
    options.alignment = std::max<std::size_t>(options.alignment, 512);
    Pitch pitch;
    pitch.row = extent.width > detail::kLargestRequest
                    ? kUnlimited
                    : detail::AlignUp(extent.width, options.alignment);
    pitch.slice = detail::SaturatingMultiply(pitch.row, extent.height);
    return {memory.AllocateBuffer(detail::SaturatingMultiply(pitch.slice, extent.depth), options),
            pitch, extent};
}

}  // namespace drv_gpu_lib
