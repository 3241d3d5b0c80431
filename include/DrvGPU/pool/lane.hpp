#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "DrvGPU/pool/heap.hpp"
#include "DrvGPU/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// One stream's part of a pool, with a lock of its own, so that streams do not contend.
///
/// Note [Lanes]
/// Every free block of a lane may be used at once by work on the lane's stream. Each also carries
/// a ticket of that stream, after which anyone may use it. A block that was last used on other
/// streams, or that the host can touch, is *pending*: it stays out of the heap until its fences
/// are reached, or until the lane's stream has been made to wait for them.
///
/// All calls but Allocate and Free need `account.lock` held. Only those two run without the
/// pool's mutex, so under the mutex a lane's stream does not change.
class alignas(64) Lane {
public:
    Lane(const PoolContext& context, std::size_t granule)
        : account(context.type),
          ledger_(context.ledger),
          granule_(granule),
          stream_ordered_(context.IsStreamOrdered()) {}

    /// Null if nothing fits, or if the lane is not `stream`'s.
    [[nodiscard]] void* Allocate(const Timeline& stream, const PoolRequest& request) {
        std::unique_lock lock(account.lock);
        if (stream_.get() != &stream) return nullptr;
        const std::size_t bytes = AlignUp(request.size, granule_);
        NodeId id = recent_;
        if (id != 0 && heap[id].Size() == bytes && request.alignment <= granule_) {
            recent_ = 0;
        } else {
            id = Take(bytes, request);
            if (id == 0) return nullptr;
        }
        Node& node = heap[id];
        node.state = request.owner;
        node.previous = static_cast<std::uint32_t>(bytes - request.size);
        void* const pointer = reinterpret_cast<void*>(node.Address());
        const bool over_quota = account.Add(request.size);
        lock.unlock();
        if (over_quota) ledger_.Settle();
        return pointer;
    }

    /// The common free: a raw block of stream-ordered memory on its own stream, which `stream` is
    /// if it is not null. False, with nothing changed, for any other case.
    [[nodiscard]] bool FreeInOrder(const void* pointer, const Timeline* stream) noexcept {
        const std::lock_guard lock(account.lock);
        if (!quick_free_ || (stream != nullptr && stream != stream_.get())) return false;
        const NodeId id = heap.Lookup(reinterpret_cast<std::uintptr_t>(pointer));
        if (heap[id].state != BlockState::Raw) return false;
        Uncount(id);
        stamp_ = stream_->Now();
        PassRecent();
        // The next request is often for the same size. If not, the neighbours will have arrived.
        recent_ = id;
        heap.Prefetch(id);
        return true;
    }

    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order) {
        std::unique_lock lock(account.lock);
        const NodeId id = heap.Lookup(reinterpret_cast<std::uintptr_t>(pointer));
        if (id == 0) return FreeResult::Unknown;
        const FreeResult result = CheckOwner(heap[id].state, order.owner);
        if (result != FreeResult::Freed) return result;
        if (!Succeeds([&] { ReservePending(order.own_stream ? 1 : order.count); })) {
            const TimelinePtr stream = stream_;
            lock.unlock();
            return Free(pointer, WaitOut(order, stream));
        }
        if (!order.own_stream) {
            Retire(id, order.fences, order.count);
            return result;
        }
        const Fence own{stream_, stream_ ? stream_->Now() : 0};
        Retire(id, &own, 1);
        lock.unlock();
        if (own.timeline && own.timeline->IsBare()) own.timeline->Seal();
        return result;
    }

    [[nodiscard]] const TimelinePtr& GetStream() const noexcept { return stream_; }

    /// Gives the lane to another stream, or to none, and returns the old one. All work of the old
    /// stream that the lane's blocks were used for must be complete.
    TimelinePtr Rebind(TimelinePtr stream) noexcept {
        FlushRecent();
        heap.ForEachFree([&](NodeId id) { heap[id].note = 0; });
        stamp_ = 0;
        quick_free_ = stream_ordered_ && stream && !stream->IsBare();
        stream_.swap(stream);
        return stream;
    }

    /// Coalesces the last few blocks that were freed.
    void FlushRecent() noexcept {
        for (NodeId* const id : {&older_[1], older_.data(), &recent_}) {
            if (*id != 0) heap.Release(std::exchange(*id, 0), GetNote());
        }
    }

    /// The note for a block that is safe on this lane's stream as of now.
    [[nodiscard]] std::uint32_t GetNote() const noexcept {
        return static_cast<std::uint32_t>(stamp_);
    }
    /// Call after making the lane's stream wait: other streams must then wait for that too.
    void Restamp(Ticket ticket) noexcept { stamp_ = std::max(stamp_, ticket); }
    /// After this fence, no free block of the lane is in use.
    [[nodiscard]] Fence GetFence() const noexcept { return {stream_, stamp_}; }
    /// A note has the low half of a ticket. Taking the latest ticket that fits it errs on the safe
    /// side.
    [[nodiscard]] Fence GetFence(NodeId id) const noexcept {
        return {stream_, stamp_ - static_cast<std::uint32_t>(GetNote() - heap[id].note)};
    }

    [[nodiscard]] std::size_t GetPendingBytes() const noexcept { return pending_bytes_; }

    /// Adds the fences of the oldest pending blocks, until those make up `bytes`.
    void CollectPending(FenceSet& fences, std::size_t bytes = kUnlimited) const {
        std::size_t covered = 0;
        for (std::size_t i = 0; i < pending_.size(); ++i) {
            if (i != 0 && pending_[i].id != pending_[i - 1].id) {
                covered += heap[pending_[i - 1].id].Size();
                if (covered >= bytes) return;
            }
            fences.Add(pending_[i].fence);
        }
    }

    /// Frees the pending blocks whose fences are all reached, or covered by `awaited`. Fences that
    /// it drops go to `dropped`, as the last reference to a timeline must not die under the lock.
    void ReleasePending(const FenceSet& awaited, std::vector<TimelinePtr>& dropped) {
        const auto is_over = [&](const Fence& fence) {
            const std::vector<Fence>& all = awaited.GetFences();
            return fence.Reached() || std::any_of(all.begin(), all.end(), [&](const Fence& other) {
                       return other.timeline == fence.timeline && other.ticket >= fence.ticket;
                   });
        };
        for (const Pending& entry : pending_) {
            if (std::find(dropped.begin(), dropped.end(), entry.fence.timeline) == dropped.end()) {
                dropped.push_back(entry.fence.timeline);
            }
        }
        const auto release = [&](const Pending& entry) {
            if (!is_over(entry.fence)) return false;
            if (--heap[entry.id].note == 0) {
                pending_bytes_ -= heap[entry.id].Size();
                heap.Release(entry.id, GetNote());
            }
            return true;
        };
        pending_.erase(std::remove_if(pending_.begin(), pending_.end(), release), pending_.end());
    }

    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the pool works on these.
    Account account;

private:
    struct Pending {
        Fence fence;
        NodeId id;  ///< The node's note counts its entries.
    };

    /// Moves the last freed block on. In a large heap it takes two more frees to be coalesced,
    /// during which the records that this touches come from memory.
    void PassRecent() noexcept {
        if (recent_ == 0) return;
        NodeId done = std::exchange(recent_, 0);
        if (heap.IsLarge()) {
            if (older_[0] != 0) heap.PrefetchLists(older_[0]);
            done = std::exchange(older_[1], std::exchange(older_[0], done));
        }
        if (done != 0) heap.Release(done, GetNote());
    }

    [[nodiscard]] NodeId Take(std::size_t bytes, const PoolRequest& request) {
        PassRecent();
        const std::size_t padded = bytes + (std::max(request.alignment, granule_) - granule_);
        const Zone zone = GetZone(padded);
        NodeId id = heap.Find(zone, padded, request.pressed);
        if (id == 0) {
            FlushRecent();
            id = heap.Find(zone, padded, request.pressed);
        }
        if (id == 0 && request.pressed) {
            id = heap.Find(zone == Zone::Small ? Zone::Large : Zone::Small, padded, true);
        }
        return id == 0 ? 0 : heap.Take(id, AlignUp(heap[id].Address(), request.alignment), bytes);
    }

    void Uncount(NodeId id) noexcept {
        account.Subtract(heap[id].Size() - heap[id].previous);
        heap[id].state = BlockState::Held;
    }

    void ReservePending(std::size_t count) {
        if (pending_.capacity() < pending_.size() + count) {
            pending_.reserve((2 * pending_.size()) + count);
        }
    }

    /// `pending_` has room for `count` more.
    void Retire(NodeId id, const Fence* fences, std::size_t count) {
        Uncount(id);
        heap[id].note = 0;
        for (const Fence* fence = fences; fence != fences + count; ++fence) {
            if (fence->Reached()) continue;
            if (stream_ordered_ && fence->timeline == stream_) {
                Restamp(fence->ticket);
            } else {
                pending_.push_back({*fence, id});
                ++heap[id].note;
            }
        }
        if (heap[id].note != 0) {
            pending_bytes_ += heap[id].Size();
        } else {
            FlushRecent();
            recent_ = id;
        }
    }

    UsageLedger& ledger_;
    const std::size_t granule_;
    const bool stream_ordered_;
    bool quick_free_ = false;
    NodeId recent_ = 0;  ///< The last block freed, not yet coalesced.
    std::array<NodeId, 2> older_{};
    TimelinePtr stream_;
    Ticket stamp_ = 0;  ///< The newest ticket of any free block.
    std::vector<Pending> pending_;
    std::size_t pending_bytes_ = 0;

public:
    Heap heap;
    std::atomic<Lane*> next{nullptr};
    // NOLINTEND(misc-non-private-member-variables-in-classes)
};

}  // namespace drv_gpu_lib::detail
