#pragma once

#include <algorithm>
#include <cstddef>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"

// Control over where the pages of an SVM or Unified buffer are. It changes speed, never results.
// Each call gives false where the driver has no such thing and it did nothing, and throws
// InvalidArgument for another type of memory or a range that does not fit.

namespace drv_gpu_lib {

struct ByteRange {
    std::size_t offset = 0;
    /// kUnlimited means up to the end of the buffer.
    std::size_t bytes = kUnlimited;
};

namespace detail {

/// The length of `range` in a buffer of `size` bytes. Throws InvalidArgument if it does not fit.
[[nodiscard]] inline std::size_t CountBytes(ByteRange range, std::size_t size) {
    if (range.bytes == kUnlimited) range.bytes = size - std::min(size, range.offset);
    CheckRange(range.offset, range.bytes, size);
    return range.bytes;
}

}  // namespace detail

/// Starts moving pages, in order on `stream`. Location::Device is the device of that stream.
/// Coarse-grain SVM can be moved only while it is unmapped.
DRVGPU_API bool Prefetch(IMemoryBuffer& buffer, Location location, StreamRef stream = {},
                         ByteRange range = {});

/// Advice covers whole pages, and lasts until it is reset or the buffer goes.
DRVGPU_API bool Advise(IMemoryBuffer& buffer, Advice advice, Location location = Location::Device,
                       ByteRange range = {});

}  // namespace drv_gpu_lib
