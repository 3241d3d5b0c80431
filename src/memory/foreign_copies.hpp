#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "src/memory/ordering.hpp"

namespace drv_gpu_lib::detail {

/// Buffers of other classes are reached through their own copy methods, this much at a time.
inline constexpr std::size_t kForeignStep = 8 * kMiB;

/// Calls `work(offset, scratch, size)` for each step of `bytes`, from the end if `backwards`.
template <typename Work>
void InSteps(std::size_t bytes, bool backwards, Work work) {
    std::vector<std::byte> scratch(std::min(bytes, kForeignStep));
    for (std::size_t done = 0; done < bytes; done += scratch.size()) {
        const std::size_t size = std::min(scratch.size(), bytes - done);
        work(backwards ? bytes - done - size : done, scratch.data(), size);
    }
}

/// A blocking copy with such a buffer at one end or both. `to` and `from` are its two places.
void CopyForeign(const Destination& dst, const Operand& to, const Source& src, const Operand& from,
                 std::size_t bytes);

}  // namespace drv_gpu_lib::detail
