#pragma once

#include <mutex>
#include <optional>

#include "src/pool/chunk_source.hpp"

namespace drv_gpu_lib::detail {

/// The pages from which all graph heaps of a pool take the room for their small blocks, so that a
/// graph with a few kilobytes of scratch does not hold a page of its own. Thread-safe.
class SmallGraphBlocks {
public:
    explicit SmallGraphBlocks(const PoolContext& context) : source_(context, kMinAlignment) {}

    /// Room that nothing is using. Throws OutOfMemory.
    [[nodiscard]] Range Take(std::size_t bytes) {
        const std::lock_guard lock(mutex_);
        NodeId hole = free_.Find(Zone::Small, bytes, /*thorough=*/true);
        while (hole == 0) {
            if (const auto plan = source_.MakePlan(free_, Zone::Small, bytes, /*exact=*/false)) {
                Add(source_.Grow(*plan));
                hole = free_.Find(Zone::Small, bytes, /*thorough=*/true);
            } else {
                source_.Extend(Zone::Small, bytes, /*holds=*/0);
            }
        }
        const Range range{free_[hole].Address(), bytes, Zone::Small};
        free_.Remove(hole, range.begin, range.size);
        return range;
    }

    /// For any part of such room, once nothing is using it again.
    void Return(const Range& range) {
        const std::lock_guard lock(mutex_);
        Add(range);
    }

    /// Gives the free pages back to the driver, and returns their bytes.
    std::size_t Release() {
        std::unique_lock lock(mutex_);
        return source_.Release(free_, lock, kUnlimited);
    }

    [[nodiscard]] bool IsBoundary(std::uintptr_t address) {
        const std::lock_guard lock(mutex_);
        return source_.IsBoundary(address);
    }
    [[nodiscard]] bool IsEmpty() {
        const std::lock_guard lock(mutex_);
        return source_.IsEmpty();
    }
    [[nodiscard]] std::size_t GetFreeBytes() {
        const std::lock_guard lock(mutex_);
        return free_.GetFreeBytes();
    }
    void ForEachChunk(const ChunkVisitor& visit) {
        const std::lock_guard lock(mutex_);
        source_.ForEachChunk(visit);
    }

private:
    void Add(const Range& range) {
        free_.Add(range, !source_.IsBoundary(range.begin), !source_.IsBoundary(range.End()), 0);
    }

    std::mutex mutex_;
    ChunkSource source_;
    Heap free_;
};

}  // namespace drv_gpu_lib::detail
