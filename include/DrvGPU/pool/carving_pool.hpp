#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "DrvGPU/pool/chunk_source.hpp"
#include "DrvGPU/pool/lane_set.hpp"

namespace drv_gpu_lib::detail {

/// A pool of addressable memory: a lane for each stream, and the slow path that feeds them.
///
/// Memory that belongs to no lane is in one of two places. *Transit* holds ranges on their way
/// between heaps, each with the fence that makes it safe for anyone; a range stays there if the
/// move fails. The *commons* is a heap of what is safe for anyone: reserved ahead, or gathered
/// from the lanes so that it can coalesce and be trimmed.
///
/// The mutex guards those two and the chunks. It is taken before a lane's lock, and is never held
/// while waiting for the device or giving memory back.
class CarvingPool {
public:
    explicit CarvingPool(const PoolContext& context)
        : lanes_(context, GetGranule(context.type)),
          context_(context),
          source_(context, GetGranule(context.type)) {}

    [[nodiscard]] const LaneSet& GetLanes() const noexcept { return lanes_; }
    /// How many requests needed memory from the driver.
    [[nodiscard]] std::size_t GetMisses() const noexcept { return misses_.load(); }

    /// Null for a request that should get an allocation of its own. Throws OutOfMemory.
    [[nodiscard]] void* Allocate(const TimelinePtr& stream, const PoolRequest& request) {
        const std::size_t granule = GetGranule(context_.type);
        const std::size_t bytes =
            AlignUp(request.size, granule) + (std::max(request.alignment, granule) - granule);
        const Want want{stream, request, bytes, GetZone(bytes)};

        std::unique_lock lock(mutex_);
        if (void* const pointer = Reuse(want)) return pointer;
        const FenceSet backlog = GetBacklog(want);
        if (!backlog.GetFences().empty()) {
            lock.unlock();
            backlog.Wait();
            lock.lock();
            if (void* const pointer = Reuse(want)) return pointer;
        }
        if (source_.IsTooLargeToCarve(bytes)) return nullptr;
        // Other threads on the same stream may take the new room first.
        for (Lane& lane = lanes_.Acquire(stream);;) {
            Grow(&lane, want.zone, bytes, request.pressed);
            if (void* const pointer = TakeThoroughly(lane, want)) {
                ++misses_;
                return pointer;
            }
        }
    }

    /// Gets `bytes` from the driver as one block that any stream may use.
    void Reserve(std::size_t bytes, Zone zone) {
        if (bytes > ChunkSource::kLargestRun) throw OverBudget();
        const std::lock_guard lock(mutex_);
        Grow(nullptr, zone, AlignUp(bytes, GetGranule(context_.type)), /*exact=*/true);
    }

    /// Moves all free memory out of the lanes. What is still in use waits in transit, where no
    /// later free can make it look busy again.
    void Gather() {
        const std::lock_guard lock(mutex_);
        lanes_.ForEach([&](Lane& lane) {
            ReleaseFinished(lane);
            LaneSet::TryUnbind(lane, /*bare_too=*/false);
            const std::lock_guard lane_lock(lane.account.lock);
            lane.FlushRecent();
            for (const NodeId id : lane.heap.ListFree()) {
                Depart(lane.heap, id, lane.heap[id].Size(), lane.GetFence(id));
            }
        });
        SettleTransit();
    }

    /// What must be reached before all freed memory can be gathered. With `live_too`, also the
    /// streams that live blocks may be in use on.
    void CollectFences(FenceSet& fences, bool live_too = false) {
        const std::lock_guard lock(mutex_);
        for (const Transit& entry : transit_) fences.Add(entry.fence);
        lanes_.ForEach([&](Lane& lane) {
            const std::lock_guard lane_lock(lane.account.lock);
            lane.CollectPending(fences);
            fences.Add(lane.GetFence());
            const TimelinePtr& stream = lane.GetStream();
            if (live_too && stream && !stream->IsBare() && lane.account.live_count != 0) {
                fences.Add({stream, stream->Now()});
            }
        });
    }

    /// Gives gathered memory back to the driver until `wanted` bytes have gone; returns how many.
    std::size_t Release(std::size_t wanted) {
        ChunkSource::ChunkMap leaving;
        std::vector<Range> ranges;
        std::size_t released = 0;
        std::unique_lock lock(mutex_);
        const std::vector<NodeId> holes = commons_.ListFree();
        ranges.reserve(holes.size());
        Succeeds([&] {  // With no host memory for the bookkeeping, less is released.
            for (auto hole = holes.begin(); hole != holes.end() && released < wanted; ++hole) {
                const Range range =
                    source_.FindChunks(commons_[*hole].GetRange(), wanted - released);
                if (range.size == 0) continue;
                commons_.Remove(*hole, range.begin, range.size);
                source_.Detach(range, leaving);
                ranges.push_back(range);
                released += range.size;
            }
        });
        lock.unlock();
        leaving.clear();
        lock.lock();
        // Addresses that cannot be noted are never used again, which costs no memory.
        for (const Range& range : ranges) Succeeds([&] { source_.Vacate(range); });
        return released;
    }

    void MeasureIdle(IdleMemory& idle) {
        const std::lock_guard lock(mutex_);
        const auto add_free = [&](const Heap& heap) {
            heap.ForEachFree([&](NodeId id) { idle.AddFree(heap[id].Size()); });
        };
        add_free(commons_);
        for (const Transit& entry : transit_) idle.pending_bytes += entry.range.size;
        lanes_.ForEach([&](Lane& lane) {
            const std::lock_guard lane_lock(lane.account.lock);
            lane.FlushRecent();
            add_free(lane.heap);
            idle.pending_bytes += lane.GetPendingBytes();
        });
    }

    /// Calls `visit(pointer, counted bytes, state)` for each live block, under a lane's lock.
    template <typename Visit>
    void ForEachLive(Visit visit) const {
        lanes_.ForEach([&](Lane& lane) {
            const std::lock_guard lock(lane.account.lock);
            if (lane.account.live_count == 0) return;
            lane.heap.ForEachBlock([&](const Node& node) {
                if (node.state != BlockState::Raw && node.state != BlockState::Buffer) return;
                visit(reinterpret_cast<void*>(node.Address()), node.Size() - node.previous,
                      node.state);
            });
        });
    }

private:
    struct Want {
        const TimelinePtr& stream;
        const PoolRequest& request;
        std::size_t bytes;
        Zone zone;
    };

    struct Transit {
        Range range;
        Fence fence;
    };

    /// The least that a lane takes from another, so that they do not trade crumbs.
    static constexpr std::size_t kShare = kMiB;

    /// Advice and migration work on whole pages, so managed blocks never share one.
    [[nodiscard]] static constexpr std::size_t GetGranule(MemoryType type) noexcept {
        return type == MemoryType::SVM || type == MemoryType::Unified ? 4 * kKiB : kMinAlignment;
    }

    [[nodiscard]] static void* TakeThoroughly(Lane& lane, const Want& want) {
        PoolRequest request = want.request;
        if (void* const pointer = lane.Allocate(*want.stream, request)) return pointer;
        request.pressed = true;
        return lane.Allocate(*want.stream, request);
    }

    /// Finds room without the driver, from the cheapest place to the one that makes a stream wait.
    [[nodiscard]] void* Reuse(const Want& want) {
        Lane& lane = lanes_.Acquire(want.stream);
        void* pointer = nullptr;
        const auto fits = [&] {
            pointer = lane.Allocate(*want.stream, want.request);
            return pointer != nullptr;
        };
        if (fits() || (ReleaseFinished(lane) && fits())) return pointer;
        if (TakeFromCommons(lane, want) && fits()) return pointer;
        if (TakeFromLanes(lane, want, /*busy_too=*/false) && fits()) return pointer;

        const bool may_wait = context_.IsStreamOrdered() &&
                              (want.request.pressed || IsBacklog(GetPendingBytes(lane), want)) &&
                              !want.stream->GetQueue().IsCapturing();
        if (may_wait && AwaitPending(lane) && fits()) return pointer;
        if (may_wait && want.request.pressed && TakeFromLanes(lane, want, /*busy_too=*/true))
            fits();
        return pointer;
    }

    /// Whether the host has run so far ahead of the device that waiting beats growing.
    [[nodiscard]] bool IsBacklog(std::size_t pending_bytes, const Want& want) const noexcept {
        return pending_bytes > std::max(context_.max_pending, 2 * want.bytes);
    }

    [[nodiscard]] static std::size_t GetPendingBytes(Lane& lane) noexcept {
        const std::lock_guard lock(lane.account.lock);
        return lane.GetPendingBytes();
    }

    /// What the host must wait for to keep its backlog bounded. Another live Stream bounds its own.
    /// Those that have gone, or may have, can be any number, so theirs counts for everyone.
    [[nodiscard]] FenceSet GetBacklog(const Want& want) {
        FenceSet fences;
        if (context_.IsStreamOrdered()) return fences;
        const auto counts = [&](const Lane& lane) {
            const TimelinePtr& stream = lane.GetStream();
            return !stream || stream == want.stream || stream->IsClosed() || stream->IsBare();
        };
        std::size_t pending = 0;
        lanes_.ForEach([&](Lane& lane) { pending += counts(lane) ? GetPendingBytes(lane) : 0; });
        if (!IsBacklog(pending, want)) return fences;
        lanes_.ForEach([&](Lane& lane) {
            const std::lock_guard lock(lane.account.lock);
            if (counts(lane)) lane.CollectPending(fences, lane.GetPendingBytes() / 2);
        });
        return fences;
    }

    /// These two give false if the lane had nothing pending.
    static bool ReleaseFinished(Lane& lane) {
        return ResolvePending(lane, [](const FenceSet& fences) {
            fences.Poll();
            return FenceSet();
        });
    }

    static bool AwaitPending(Lane& lane) {
        return ResolvePending(lane, [&](const FenceSet& fences) {
            FenceSet awaited;
            for (const Fence& fence : fences.GetFences()) {
                if (Follow(lane, fence)) awaited.Add(fence);
            }
            return awaited;
        });
    }

    template <typename Resolve>
    static bool ResolvePending(Lane& lane, Resolve resolve) {
        FenceSet fences;
        std::vector<TimelinePtr> dropped;
        std::unique_lock lock(lane.account.lock);
        if (lane.GetPendingBytes() == 0) return false;
        lane.CollectPending(fences);
        lock.unlock();
        const FenceSet awaited = resolve(fences);
        lock.lock();
        lane.ReleasePending(awaited, dropped);
        return true;
    }

    /// Makes the lane's stream wait for `fence` on the device.
    static bool Follow(Lane& lane, const Fence& fence) {
        if (!fence.Precede(*lane.GetStream())) return false;
        const Ticket ticket = Fence::After(lane.GetStream()).ticket;
        const std::lock_guard lock(lane.account.lock);
        lane.Restamp(ticket);
        return true;
    }

    /// Moves the first `bytes` of a free block into transit.
    void Depart(Heap& heap, NodeId id, std::size_t bytes, Fence fence) {
        if (transit_.size() == transit_.capacity()) transit_.reserve((2 * transit_.size()) + 1);
        const Range range{heap[id].Address(), bytes, heap[id].zone};
        heap.Remove(id, range.begin, range.size);
        transit_.push_back({range, std::move(fence)});
    }

    /// Moves the last range in transit to a lane that may use it, or with null to the commons.
    void Arrive(Lane* lane) {
        const Range range = transit_.back().range;
        const bool join_left = !source_.IsBoundary(range.begin);
        const bool join_right = !source_.IsBoundary(range.End());
        if (lane == nullptr) {
            commons_.Add(range, join_left, join_right, 0);
        } else {
            const std::lock_guard lock(lane->account.lock);
            lane->FlushRecent();
            lane->heap.Add(range, join_left, join_right, lane->GetNote());
        }
        transit_.pop_back();
    }

    void SettleTransit() {
        FenceSet fences;
        for (const Transit& entry : transit_) fences.Add(entry.fence);
        fences.Poll();
        const auto busy =
            std::partition(transit_.begin(), transit_.end(),
                           [](const Transit& entry) { return !entry.fence.Reached(); });
        for (auto count = transit_.end() - busy; count > 0; --count) Arrive(nullptr);
    }

    [[nodiscard]] static std::size_t GetShare(const Node& node, const Want& want) noexcept {
        return std::min(node.Size(), std::max(want.bytes, kShare));
    }

    bool TakeFromCommons(Lane& lane, const Want& want) {
        if (!transit_.empty()) SettleTransit();
        if (commons_.GetFreeBytes() == 0) return false;
        if (const NodeId id = commons_.Find(want.zone, want.bytes, /*thorough=*/true)) {
            Depart(commons_, id, GetShare(commons_[id], want), {});
            Arrive(&lane);
            return true;
        }
        // No piece is enough by itself, but each may join the lane's own, or what it grows by.
        for (const NodeId id : commons_.ListFree()) {
            if (commons_[id].zone != want.zone && !want.request.pressed) continue;
            Depart(commons_, id, commons_[id].Size(), {});
            Arrive(&lane);
        }
        return true;
    }

    bool TakeFromLanes(Lane& lane, const Want& want, bool busy_too) {
        const std::size_t least = want.request.pressed ? want.bytes : std::max(want.bytes, kShare);
        const auto take_from = [&](Lane& other) {
            if (&other == &lane) return false;
            ReleaseFinished(other);
            std::unique_lock lock(other.account.lock);
            other.FlushRecent();
            NodeId id = other.heap.Find(want.zone, least);
            if (id == 0) return false;
            Fence fence = other.GetFence(id);
            if (!busy_too && !fence.Reached()) {
                lock.unlock();
                if (!fence.Poll()) return false;
                lock.lock();
                id = other.heap.Find(want.zone, least);
                if (id == 0 || !other.GetFence(id).Reached()) return false;
                fence = {};
            }
            Depart(other.heap, id, GetShare(other.heap[id], want), fence);
            lock.unlock();
            if (!fence.Reached() && !Follow(lane, fence)) return false;
            Arrive(&lane);
            return true;
        };
        return lanes_.FindIf(take_from) != nullptr;
    }

    /// Gives a lane, or with null the commons, a free block of `bytes` from the driver.
    void Grow(Lane* lane, Zone zone, std::size_t bytes, bool exact) {
        const auto make_plan = [&] {
            if (lane == nullptr) return source_.MakePlan(commons_, zone, bytes, exact);
            const std::lock_guard lock(lane->account.lock);
            lane->FlushRecent();
            return source_.MakePlan(lane->heap, zone, bytes, exact);
        };
        std::optional<ChunkSource::Plan> plan = make_plan();
        while (!plan) {
            source_.Extend(zone, bytes);
            plan = make_plan();
        }
        transit_.reserve(transit_.size() + 1);
        transit_.push_back({source_.Grow(*plan), {}});
        Arrive(lane);
    }

    LaneSet lanes_;
    const PoolContext& context_;
    std::atomic<std::size_t> misses_{0};
    std::mutex mutex_;
    ChunkSource source_;
    Heap commons_;
    std::vector<Transit> transit_;
};

}  // namespace drv_gpu_lib::detail
