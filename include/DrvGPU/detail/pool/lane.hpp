#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "DrvGPU/detail/order/device_context.hpp"
#include "DrvGPU/detail/pool/block_counter.hpp"
#include "DrvGPU/detail/pool/heap.hpp"
#include "DrvGPU/detail/pool/uncovered_frees.hpp"
#include "DrvGPU/detail/pool/unfenced_frees.hpp"
#include "DrvGPU/detail/system/atomic_array.hpp"
#include "DrvGPU/detail/system/thread_state.hpp"

namespace drv_gpu_lib::detail {

struct PoolContext;
struct FreeOrder;
enum class FreeResult : std::uint8_t;

/// In a slab, a free block of this size is kept for large requests; see PoolContext::SavesHole.
inline constexpr std::size_t kHugeHole = kGiB;

struct PoolRequest {
    std::size_t size = 0;
    std::size_t alignment = kMinAlignment;
    /// The name of the open tag, or null.
    const std::string* tag = nullptr;
    unsigned flags = MemoryFlags::Default;
    BlockState owner = BlockState::Raw;
    /// The first attempt failed: take anything that fits, and grow by no more than is needed.
    bool pressed = false;
};

/// Freed bytes that only the device fence makes usable by all.
struct UnfencedBytes {
    std::size_t all = 0;
    /// Of those, what streams keep for themselves, and what they have kept and cannot reuse.
    std::size_t kept = 0;
    std::size_t abandoned = 0;

    /// False if the fence needs no device fence.
    bool Add(const Fence& fence, std::size_t bytes) noexcept {
        if (!fence.NeedsDeviceFence()) return false;
        all += bytes;
        if (fence.timeline->KeepsFrees()) (fence.timeline->IsClosed() ? abandoned : kept) += bytes;
        return true;
    }
    void Add(const FenceSet& fences, std::size_t bytes) noexcept {
        for (const Fence& fence : fences) {
            if (Add(fence, bytes)) return;
        }
    }
};

/// A block of a lane. The pointer is null if there is none.
struct CarvedBlock {
    void* pointer = nullptr;
    NodeId node = 0;
};

/// One stream's part of a pool, with a lock of its own, so that streams do not contend.
///
/// Note [Lanes]
/// Every free block of a lane may be used at once by work on the lane's stream. Each also carries
/// a ticket of that stream, after which anyone may use it. A block that was last used on other
/// streams, or that the host can touch, is *pending*: it stays out of the heap until its fences
/// are reached, or until the lane's stream has been made to wait for them.
///
/// Memory for which no stream is named has lanes of the whole device. Their free blocks are idle,
/// so work on any stream may use them at once, and a freed block waits for the device fence.
///
/// Threads that keep colliding on one stream, as they may when none is named, go on to lanes of
/// their own for small blocks. Large ones stay in the stream's first lane, where they pack best.
///
/// A *pin* keeps the lane with its stream, and the manager alive. Each buffer has one, in place of
/// reference counts that all threads would share.
class alignas(64) Lane {
public:
    Lane(const PoolContext& context, std::size_t granule) noexcept;

    /// Every allocation from a heap. It gives nothing if nothing fits, or if the lane is not that
    /// stream's. Unless `caught_up`, it also leaves to the slow path a lane that has to CatchUp.
    /// With `pin`, a block comes with one.
    [[nodiscard, gnu::always_inline]] CarvedBlock Allocate(const StreamKey& stream,
                                                           const PoolRequest& request, bool pin,
                                                           bool caught_up) {
        BlockCounter::Due due = 0;
        const CarvedBlock block = AllocateQuietly(stream, request, pin, due, caught_up);
        if (due != 0) counter_.Publish(due);
        return block;
    }

    /// The common free: a raw block of stream-ordered memory on its own stream, which `stream` is
    /// if it is not null. False, with nothing changed, for any other case.
    [[nodiscard, gnu::always_inline]] bool FreeInOrder(const void* pointer,
                                                       const StreamKey* stream) noexcept {
        BlockCounter::Due due = 0;
        {
            const std::lock_guard lock(lock_);
            if (stream != nullptr && (stream->handle != key_.handle ||
                                      (stream->id != key_.id && stream->id != StreamKey::kAnyId))) {
                return false;
            }
            const NodeId id = heap_.Lookup(reinterpret_cast<std::uintptr_t>(pointer));
            if (heap_[id].state != BlockState::Raw || reuse_ == Reuse::AfterFences) return false;
            const bool named = stream != nullptr && reuse_ != Reuse::AfterDeviceFence;
            if (!named && device_.MayBeFreedInCapture(*stream_)) return false;
            if (!ReleaseInOrder(id, /*in_use=*/true, due)) return false;
        }
        if (due != 0) counter_.Publish(due);
        return true;
    }

    /// The same for the block of a buffer that was used on no other stream. It ends the pin too.
    /// Unless the buffer was `taken` for work, only earlier owners' work can be using the block.
    [[nodiscard]] bool FreeBufferInOrder(const CarvedBlock& block, bool taken) noexcept {
        if (taken && device_.MayBeFreedInCapture(*stream_)) return false;
        const NodeId id = block.node;
        BlockCounter::Due due = 0;
        {
            const std::lock_guard lock(lock_);
            heap_.PrefetchIndex(reinterpret_cast<std::uintptr_t>(block.pointer));
            assert(heap_[id].state == BlockState::Buffer && pins_ != 0);
            if (manager_ || stream_->IsClosed() || reuse_ == Reuse::AfterFences ||
                !ReleaseInOrder(id, taken, due)) {
                return false;
            }
            if (due == 0) {
                --pins_;
                return true;
            }
        }
        counter_.Publish(due);
        Unpin();
        return true;
    }

    /// The last pin may take the manager with it, and so the lane.
    DRVGPU_API void Unpin() noexcept;

    [[nodiscard]] const PoolContext& GetContext() const noexcept { return context_; }
    /// It does not change while the lane is pinned.
    [[nodiscard]] const TimelinePtr& GetStream() const noexcept { return stream_; }

    // The rest serves the pool's slow paths, and is in src/pool/lane.cpp. Each takes the lock.

    /// A part of a free block that another lane can have once the fence is reached.
    struct Offer {
        Range range;
        Fence fence;
        NodeId node = 0;
    };
    struct Demand {
        Zone zone = Zone::Small;
        std::size_t least = 0;
        std::size_t most = 0;
        /// Take even what the lane would like to keep.
        bool pressed = false;
        /// What the taker has been made to wait for.
        Fence followed{};
    };
    struct IdleBytes {
        std::size_t free = 0;
        std::size_t pending = 0;
        std::size_t largest = 0;
    };

    /// Allocate, for a caller that holds a lock, and so calls Publish later.
    [[nodiscard, gnu::always_inline]] CarvedBlock AllocateQuietly(const StreamKey& stream,
                                                                  const PoolRequest& request,
                                                                  bool pin, BlockCounter::Due& due,
                                                                  bool caught_up = true) {
        if (!lock_.try_lock()) LockAfterCollision();
        const std::lock_guard lock(lock_, std::adopt_lock);
        if (stream.handle != key_.handle || stream.id != key_.id) return {};
        if (has_unfenced_ && !AdvanceUnfenced(request.size) && !caught_up) return {};
        const bool labelled = counter_.Prepare(request.tag);
        const std::size_t bytes = AlignUp(request.size, granule_);
        NodeId id = recent_;
        if (id != 0 && heap_[id].Size() == bytes && request.alignment <= granule_) {
            recent_ = 0;
        } else {
            id = Take(bytes, request.alignment, request.pressed);
            if (id == 0) return {};
        }
        Node& node = heap_[id];
        node.state = request.owner;
        node.live = {static_cast<std::uint32_t>(bytes - request.size),
                     counter_.Add(request.size, labelled, serial_, due)};
        if (pin) ++pins_;
        return {reinterpret_cast<void*>(node.Address()), id};
    }
    void Publish(BlockCounter::Due due) noexcept { counter_.Publish(due); }

    /// Any free.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order);
    /// The stream of a live block, which is null if it has gone and its work is done.
    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer);
    /// Records the event that earlier frees could not, or runs the device fence if too much is
    /// waiting for it. The caller has a pin, and names the lane's stream.
    void CatchUp(std::size_t request);
    void MeasureUnfenced(UnfencedBytes& bytes);

    /// Pins the lane if it is that stream's.
    [[nodiscard]] bool TryPin(const Timeline& stream) noexcept;
    /// Makes the pins that the lane has, if any, keep `manager`.
    void KeepWhilePinned(const std::shared_ptr<void>& manager) noexcept;
    /// Lets go of a stream that is gone and whose work is done, and says whether the lane is now
    /// without one. Nobody tells us when a bare handle goes, so one with no live block counts as
    /// gone when it has not allocated for `patience`.
    bool TryUnbind(std::chrono::steady_clock::duration patience);
    /// Gives a lane that has no stream to `stream`, with a pin. A transient handle gets none that
    /// has live blocks: freeing one of those would use the handle, which may have gone by then.
    [[nodiscard]] bool TryBind(const TimelinePtr& stream) noexcept;

    /// Frees the pending blocks whose fences are reached. False if none was pending.
    bool ReleaseFinished();
    /// Frees pending blocks by making the stream wait for them. The caller has a pin.
    bool FollowPending();
    /// Makes the stream wait for `fence`. The caller has a pin.
    bool Follow(const Fence& fence);
    /// Adds what must be reached before all that was freed is usable by any stream. With
    /// `live_too`, also the stream that live blocks may be in use on.
    void CollectFences(FenceSet& fences, bool live_too);
    /// Adds the fences of the older half of the pending bytes, unless the lane is of a live Stream
    /// other than `asking`. Returns all the pending bytes in the first case, and else 0.
    std::size_t CollectBacklog(const Timeline& asking, FenceSet* fences);

    /// For a miss. It gives how much to ask of others, and lets a lane that has given memory away
    /// keep more from now on, so that busy streams do not take it from each other in turn.
    [[nodiscard]] std::size_t NoteMiss(std::size_t bytes);
    /// With `take`, a range whose fence is reached or followed leaves the lane.
    [[nodiscard]] std::optional<Offer> FindSpare(const Demand& demand, bool take);
    /// Takes out the free block that ends a run at `address`, if it is spare and any stream may
    /// use it.
    [[nodiscard]] std::optional<Range> TakeSpareBefore(std::uintptr_t address);
    /// The same for both ends of the runs from `cursor` on, `runs` at a time. `holes` has room for
    /// two of each, and `cursor` starts at 0. Returns how many runs it looked at.
    std::size_t TakeSpareEnds(std::size_t runs, std::uintptr_t& cursor, std::vector<Offer>& holes);
    /// Takes out the free block that is exactly `range`, if any stream may use it.
    [[nodiscard]] bool TakeIfFinished(const Range& range);
    /// The free bytes that the lane does not want to keep.
    [[nodiscard]] std::size_t MeasureSpare();
    /// Takes out up to `most` free blocks that could help to free a whole chunk: those of `least`
    /// bytes or more, and those at the end of a run. `holes` has room for them, and `cursor`
    /// starts at 0. False when that is all.
    bool TakeHoles(std::size_t least, std::size_t most, std::uintptr_t& cursor,
                   std::vector<Offer>& holes);
    /// Adds a range that the lane's stream may use.
    void Receive(const Range& range, bool join_left, bool join_right);

    [[nodiscard]] IdleBytes MeasureIdle(bool largest_too);
    /// Calls `visit(heap, counter)` under the lock.
    template <typename Visit>
    auto Inspect(Visit visit) {
        const std::lock_guard lock(lock_);
        FlushRecent();
        return visit(std::as_const(heap_), std::as_const(counter_));
    }

private:
    enum class Reuse : std::uint8_t {
        AfterFences,  ///< The host can touch the memory, or each free needs an event.
        InOrder,
        InOrderUncovered,  ///< In order, on a handle that gets an event only now and then.
        AfterDeviceFence,
    };
    struct Pending {
        Fence fence;
        NodeId id;
    };

    [[nodiscard, gnu::always_inline]] bool ReleaseInOrder(NodeId id, bool in_use,
                                                          BlockCounter::Due& due) noexcept {
        const Ticket now = stream_->Now();
        if (reuse_ == Reuse::InOrderUncovered && !LeaveUncovered(id, now)) return false;
        Uncount(id, BlockCounter::kOwnStream, due);
        if (reuse_ != Reuse::AfterDeviceFence) {
            newest_ticket_ = now;
        } else if (in_use) {
            unfenced_.Push(heap_, id, now);
            has_unfenced_ = true;
            return true;
        }
        if (recent_ != 0) PassRecent();
        // The next request is often for the same size. If not, the neighbours will have arrived.
        recent_ = id;
        heap_.Prefetch(id);
        return true;
    }

    /// Makes the oldest block that the fence has reached the next to be reused. False if the lane
    /// has to CatchUp.
    [[nodiscard, gnu::noinline]] bool AdvanceUnfenced(std::size_t request) noexcept {
        if (reuse_ != Reuse::AfterDeviceFence) return false;
        if (request > kMiB) FlushRecent();
        const NodeId id = unfenced_.PopReached(heap_, *stream_);
        if (id == 0) return !unfenced_.IsFull(max_unfenced_, request);
        if (recent_ != 0) PassRecent();
        recent_ = id;
        return true;
    }

    /// False if this free needs an event.
    [[nodiscard, gnu::noinline]] bool LeaveUncovered(NodeId id, Ticket now) noexcept {
        if (eager_frees_ != 0) return false;
        if (now != uncovered_.GetTicket()) ForgetCovered();
        const std::size_t most = std::max(max_pending_, counter_.GetAccount().live_bytes / 8);
        if (!uncovered_.TryAdd(heap_[id].GetRange(), now, most)) return false;
        if (uncovered_.GetBytes() > reported_uncovered_) ReportUncovered();
        return true;
    }
    /// Brings the pool's sum of uncovered bytes up to date.
    DRVGPU_API void ReportUncovered() noexcept;

    void ForgetCovered() noexcept {
        if (uncovered_.IsEmpty() || !stream_->IsCovered(uncovered_.GetTicket())) return;
        unlisted_ticket_ = std::max(unlisted_ticket_, uncovered_.GetTicket());
        uncovered_.Clear();
    }

    [[gnu::always_inline]] void Uncount(NodeId id, std::uint64_t stream,
                                        BlockCounter::Due& due) noexcept {
        Node& node = heap_[id];
        assert(node.IsLive());
        counter_.Subtract(node.Size() - node.live.padding, node.live.label, stream, due);
        node.state = BlockState::Held;
    }

    /// Moves the last freed block on. In a large heap it takes two more frees to be coalesced,
    /// during which the records that this touches come from memory.
    [[gnu::flatten]] void PassRecent() noexcept {
        NodeId done = std::exchange(recent_, 0);
        if (heap_.IsLarge()) {
            if (older_[0] != 0) heap_.PrefetchLists(older_[0]);
            done = std::exchange(older_[1], std::exchange(older_[0], done));
        }
        if (done != 0) heap_.Release(done, static_cast<std::uint32_t>(newest_ticket_));
    }

    /// Coalesces the last few blocks that were freed, and those that the fence has reached.
    [[gnu::noinline]] void FlushRecent() noexcept {
        for (NodeId* const id : {&older_[1], older_.data(), &recent_}) {
            if (*id != 0)
                heap_.Release(std::exchange(*id, 0), static_cast<std::uint32_t>(newest_ticket_));
        }
        ReleaseFenced();
    }

    void ReleaseFenced() noexcept {
        while (!unfenced_.IsEmpty()) {
            const NodeId id = unfenced_.PopReached(heap_, *stream_);
            if (id == 0) return;
            heap_.Release(id, 0);
        }
    }

    [[nodiscard, gnu::noinline, gnu::flatten]] NodeId Take(std::size_t bytes, std::size_t alignment,
                                                           bool pressed) {
        if (recent_ != 0) PassRecent();
        ReleaseFenced();
        const std::size_t padded = bytes + (std::max(alignment, granule_) - granule_);
        const Zone zone = GetZone(padded);
        const auto find = [&]() -> NodeId {
            const NodeId found = heap_.Find(zone, padded, pressed);
            const bool huge = heap_.GetFit() == Fit::Best && heap_[found].Size() >= kHugeHole;
            return huge && !pressed && SavesHole(found, padded) ? 0 : found;
        };
        NodeId id = find();
        if (id == 0) {
            FlushRecent();
            id = find();
        }
        if (id == 0 && pressed) {
            id = heap_.Find(zone == Zone::Small ? Zone::Large : Zone::Small, padded, true);
        }
        return id == 0 ? 0 : heap_.Take(id, heap_.ChooseAddress(id, bytes, alignment), bytes);
    }

    DRVGPU_API void LockAfterCollision() noexcept;

    // These need the lock.
    [[nodiscard]] DRVGPU_API bool SavesHole(NodeId id, std::size_t bytes) const noexcept;
    void Restamp(Ticket ticket) noexcept;
    [[nodiscard]] Ticket GetTicket(NodeId id) const noexcept;
    [[nodiscard]] Offer MakeOffer(NodeId id) const noexcept;
    [[nodiscard]] std::size_t GetSpareBytes() const noexcept;
    [[nodiscard]] std::optional<Range> TakeIfSpare(NodeId id);
    void SetKept(std::size_t bytes) noexcept;
    void Retire(NodeId id, const FreeOrder& order) noexcept;
    void CollectPending(FenceSet& fences, std::size_t bytes) const;
    template <typename Resolve>
    bool ResolvePending(Resolve resolve);

    // What every allocation and free touches comes first.
    SpinLock lock_;
    Reuse reuse_ = Reuse::AfterFences;
    /// There may be frees that an allocation has to look after.
    bool has_unfenced_ = false;
    NodeId recent_ = 0;  ///< The last block freed, not yet coalesced.
    StreamKey key_{StreamKey::kNoSlot, this, 0};
    TimelinePtr stream_;
    const std::size_t granule_;
    Ticket newest_ticket_ = 0;  ///< Of any free block.
    std::size_t pins_ = 0;
    std::shared_ptr<void> manager_;  ///< Set only once its MemoryManager has gone.
    std::uint64_t serial_ = 0;
    std::array<NodeId, 2> older_{};
    UnfencedFrees unfenced_;
    DeviceContext& device_;
    std::size_t max_unfenced_ = 0;
    BlockCounter counter_;
    Heap heap_;

    /// How many more frees get an event each, so that a short-lived handle leaves nothing behind.
    unsigned eager_frees_ = 0;
    const std::size_t max_pending_;
    Ticket unlisted_ticket_ = 0;          ///< The newest of any free bytes that `uncovered_` lacks.
    std::size_t reported_uncovered_ = 0;  ///< The lane's share of the pool's sum.
    /// What was freed on a transient handle by calls that could not record an event on it.
    Ticket unsealed_ticket_ = 0;
    std::size_t unsealed_bytes_ = 0;
    UncoveredFrees uncovered_;

    const PoolContext& context_;
    std::vector<Pending> pending_;
    std::size_t pending_bytes_ = 0;
    std::size_t kept_bytes_ = 0;  ///< Free bytes that others take only when memory is short.
    bool gave_away_ = false;      ///< Since its last miss.
    const void* last_collider_ = nullptr;
    std::size_t seen_count_ = 0;  ///< The allocations that TryUnbind last saw, and since when.
    std::chrono::steady_clock::time_point seen_since_;
};

/// The lanes of a pool by the slots of their streams. What it gives is a hint, and may be null.
class LaneTable {
public:
    static constexpr std::uint32_t kChoices = 16;

    [[nodiscard]] static std::uint32_t ChooseFor(std::size_t bytes) noexcept {
        return GetZone(bytes) == Zone::Small ? this_thread.lane_choice : 0;
    }

    [[nodiscard]] Lane* Get(std::uint32_t slot, std::uint32_t choice) const noexcept {
        return by_choice_[choice].Get(slot);
    }
    /// The one that this thread most likely got a block from.
    [[nodiscard]] Lane* GetForFree(std::uint32_t slot) const noexcept {
        return Get(slot, this_thread.lane_choice);
    }
    /// One thread at a time.
    void Set(std::uint32_t slot, std::uint32_t choice, Lane* lane) {
        by_choice_[choice].Set(slot, lane);
    }

private:
    std::array<AtomicArray<Lane*>, kChoices> by_choice_;
};

/// What the inline paths read of a manager's own pools, or of those of a MemoryPool.
struct PoolFront {
    /// The largest request that a lane may serve at once; 0 in checking mode, and while suspended.
    std::atomic<std::size_t> carving_limit{0};
    std::array<LaneTable, kMemoryTypes.size()> lanes;
    /// The arenas that allocate from it, which they may do after its MemoryPool has gone.
    std::atomic<std::size_t> arenas{0};
    /// See MemoryPoolOptions.
    std::atomic<bool> graphs_share_memory{false};
};

}  // namespace drv_gpu_lib::detail
