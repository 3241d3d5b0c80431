#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "src/pool/chunk_source.hpp"
#include "src/pool/lane_set.hpp"

namespace drv_gpu_lib::detail {

/// A pool is about to grow by `request` bytes, and would first like to give `wanted` back.
struct Trade {
    std::size_t request = 0;
    std::size_t wanted = 0;
};

/// A pool of addressable memory: a lane for each stream, and the slow path that feeds them.
///
/// Memory that belongs to no lane is in one of two places. *Transit* holds ranges on their way
/// between heaps, each with the fence that makes it safe for anyone; a range stays there if the
/// move fails. The *commons* is a heap of what is safe for anyone: reserved ahead, or gathered
/// from the lanes so that it can coalesce and be trimmed.
///
/// The mutex guards those two and the chunks. It is taken before a lane's lock. It is held while
/// the driver supplies memory, but never while a stream or an event is asked, waited for or
/// released, or memory goes back.
class CarvingPool {
public:
    CarvingPool(const PoolContext& context, LaneTable& lanes);

    [[nodiscard]] LaneSet& GetLanes() noexcept { return lanes_; }
    /// How many requests needed memory from the driver.
    [[nodiscard]] std::size_t GetMisses() const noexcept { return misses_.load(); }

    /// From `lane`, which the caller has pinned. Gives nothing for a request that should get an
    /// allocation of its own. Throws OutOfMemory.
    [[nodiscard]] CarvedBlock Allocate(Lane& lane, const PoolRequest& request,
                                       const BeforeGrowth& before_growth);

    /// Gets `bytes` from the driver as one block that any stream may use.
    void Reserve(std::size_t bytes, Zone zone);

    /// Moves out of the lanes all free memory that could become part of a free chunk. What is
    /// still in use waits in transit, where no later free can make it look busy again.
    void Gather();
    /// What must be reached before all freed memory can be gathered. With `live_too`, also the
    /// streams that live blocks may be in use on.
    void CollectFences(FenceSet& fences, bool live_too);
    /// Gives gathered memory back to the driver until `wanted` bytes have gone; returns how many.
    std::size_t Release(std::size_t wanted, std::optional<Zone> only = std::nullopt);
    /// Gives back empty slabs that are too small for the request, unless they are few. It may wait
    /// for the stream of `lane`, which the caller has pinned. Returns the bytes that have gone.
    std::size_t ReleaseEmptySlabs(Lane& lane, const Trade& trade);

    void MeasureIdle(IdleMemory& idle, bool largest_too);
    void ForEachChunk(const ChunkVisitor& visit);
    /// `visit` is called under a lane's lock.
    void ForEachLive(const LiveVisitor& visit);

private:
    struct Miss;
    using Transit = Lane::Offer;

    [[nodiscard]] CarvedBlock Reuse(const Miss& miss);
    [[nodiscard]] bool IsBacklog(std::size_t pending_bytes, std::size_t request) const noexcept;
    [[nodiscard]] bool WaitForBacklog(const Miss& miss);
    [[nodiscard]] bool NeedsScarceAddresses(const Miss& miss);
    [[nodiscard]] CarvedBlock GrowFor(const Miss& miss);
    [[nodiscard]] bool IsScattered(const Miss& miss);
    [[nodiscard]] std::size_t MeasureSpareOfOthers(const Lane& lane);
    void Regroup();
    bool TakeFromCommons(const Miss& miss);
    bool TakeFromLanes(const Miss& miss, Zone zone, bool busy_too);
    void SettleTransit();

    // These need the mutex.
    [[nodiscard]] NodeId FindInCommons(Zone zone, std::size_t bytes, bool pressed) const noexcept;
    bool Move(Lane& from, Lane& to, const Lane::Demand& demand);
    void Deliver(const Range& range, Lane* lane);
    void Place(const Range& range, Lane* lane);
    void MakeRoomInTransit(std::size_t count = 1);
    [[nodiscard]] std::optional<ChunkSource::Plan> MakePlan(Lane* lane, Zone zone,
                                                            std::size_t bytes, bool exact);
    void Grow(Lane* lane, Zone zone, std::size_t bytes, bool exact);

    LaneSet lanes_;
    const PoolContext& context_;
    std::atomic<std::size_t> misses_{0};
    /// Where the search for a lane with memory to spare goes on.
    std::atomic<std::size_t> next_donor_{0};
    /// Each range that a lane receives pays towards the next Regroup, which is due at 0 or less.
    std::atomic<std::ptrdiff_t> regroup_debt_{0};

    std::mutex mutex_;
    ChunkSource source_;
    Heap commons_;
    std::vector<Transit> transit_;
    std::array<std::uintptr_t, 2> grown_to_{};  // where each zone last grew to
};

}  // namespace drv_gpu_lib::detail
