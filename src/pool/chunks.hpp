#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

#include "src/core/suspended_ranges.hpp"
#include "src/pool/pool_types.hpp"
#include "src/system/profiler.hpp"

// Pages behind reserved addresses, in chunks that can each go back alone.
namespace drv_gpu_lib::detail {

using ChunkMap = std::map<std::uintptr_t, Chunk>;

/// A chunk costs the same driver calls whatever its size, but can only go back whole, so each
/// hole may strand two. A fixed share of the limit bounds both the calls and the waste.
[[nodiscard]] inline std::size_t GetChunkLimit(const PoolContext& context,
                                               std::size_t page) noexcept {
    return std::max(page, FloorPowerOfTwo(context.budget.GetLimit() / 512));
}

/// A request that cannot succeed should not take the rest of the device on its way there. An
/// integrated GPU reports the page cache as used, so there only the driver's refusal counts.
inline void RequireRoom(const PoolContext& context, std::size_t bytes) {
    if (bytes > context.budget.GetRoom()) throw OverBudget();
    const DeviceInfo& device = context.GetBackend().GetDeviceInfo();
    if (bytes >= kGiB && device.is_gpu && !device.integrated &&
        context.GetBackend().GetFreeMemory().value_or(kUnlimited) < bytes) {
        throw OutOfMemory("the device has less free memory than that");
    }
}

/// All or nothing; the caller confirms the charges. With the `start` of a buffer that may shrink,
/// no chunk is more than a page or an eighth of what lies before it.
[[nodiscard]] inline ChunkMap CommitChunks(const PoolContext& context, IVirtualMemory& memory,
                                           const Range& range,
                                           std::optional<std::uintptr_t> start = std::nullopt) {
    if (context.suspended) ThrowSuspended();
    const ProfilerRange growing("grow");
    RequireRoom(context, range.size);
    const std::size_t page = memory.GetPageSize();
    ChunkMap fresh;
    for (std::uintptr_t at = range.begin; at < range.End();) {
        std::size_t bytes = std::min(GetChunkLimit(context, page), range.End() - at);
        if (start) bytes = std::min(bytes, std::max(page, (at - *start) / 8 / page * page));
        Chunk& chunk = fresh[at];
        chunk.charge = context.Claim(bytes);
        chunk.allocation = memory.CommitPages(reinterpret_cast<void*>(at), bytes);
        at += bytes;
    }
    return fresh;
}

}  // namespace drv_gpu_lib::detail
