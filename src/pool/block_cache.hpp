#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "DrvGPU/detail/pool/pool_block.hpp"
#include "src/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// A pool of whole driver allocations, for memory that cannot be carved (OpenCL buffers,
/// coarse-grain SVM) or should not be (dedicated blocks, and large ones where the pool has slabs).
///
/// Sizes are rounded to fine classes, and an idle block serves any request that fills enough of
/// it. Idle blocks go back to the driver, oldest first, when a new one would take the cache past a
/// multiple of the most that was ever live in it: 1.5, or 1.17 for OpenCL buffers, which are cheap
/// to give back, for as long as seven requests in eight still find a block. In a pool
/// that trades slabs the Ceiling keeps the cache tight, and the multiple is 1.67.
class BlockCache {
public:
    explicit BlockCache(const PoolContext& context)
        : context_(context),
          counter_(context.MakeCounter(counter_lock_)),
          tight_(context.IsStreamOrdered() && context.device.GetTraits().releases_cheaply) {}

    [[nodiscard]] std::size_t GetMisses() const noexcept { return misses_.load(); }

    /// With `recycle` false the block has the exact size, and goes back when it is freed.
    [[nodiscard]] PoolBlock Allocate(const TimelinePtr& stream, const PoolRequest& request,
                                     bool recycle, const BeforeGrowth& before_growth) {
        Entries taken = recycle ? Reuse(stream, request) : Entries();
        if (taken.empty() && before_growth.fence(request.size) && recycle)
            taken = Reuse(stream, request);
        const bool miss = taken.empty();
        if (miss && recycle) before_growth.trade(GetClassSize(request.size));
        if (miss) taken = Create(request, recycle);
        Entry& entry = taken.front();
        if (entry.chunk.allocation.block.mapping != nullptr) {
            entry.chunk.allocation.block.mapping->Map();
        }
        entry.fences.DropReached();
        if (!entry.fences.Reached()) stream->GetQueue().Barrier();
        entry.stream = stream;
        entry.escaped = false;
        entry.state = request.owner;
        entry.counted = request.size;
        const PoolBlock block{entry.chunk.allocation.block, 0, !entry.fences.Reached()};

        BlockCounter::Due due = 0;
        std::unique_lock lock(mutex_);
        const auto name = entry.name ? by_pointer_.insert(std::move(entry.name)).position
                                     : by_pointer_.emplace(block.pointer, taken.begin()).first;
        try {
            const std::lock_guard counter_lock(counter_lock_);
            const bool labelled = counter_.Prepare(request.tag);
            entry.label = counter_.Add(request.size, labelled, stream->GetSerial(), due);
        } catch (...) {
            by_pointer_.erase(name);
            throw;
        }
        live_.splice(live_.end(), taken);
        if (!miss && strain_ != 0) --strain_;
        live_bytes_ += request.size;
        peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
        live_size_ += entry.GetSize();
        if (miss) ++misses_;
        lock.unlock();
        if (due != 0) counter_.Publish(due);
        return block;
    }

    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order) {
        if (misses_ == 0) return FreeResult::Unknown;
        std::unique_lock lock(mutex_);
        const auto known = by_pointer_.find(pointer);
        if (known == by_pointer_.end()) return FreeResult::Unknown;
        const auto entry = known->second;
        const FreeResult result = CheckOwner(entry->state, order.owner);
        if (result != FreeResult::Freed) return result;

        // These add to what the block's last owner left running, which this one cannot know of.
        FenceSet& fences = entry->fences;
        entry->escaped = order.handle_escaped && entry->chunk.allocation.block.handle != nullptr;
        const bool recycle = entry->recycle && (!entry->escaped || CanComeBack(*entry));
        const bool noted = Succeeds([&] {
            fences.Add(order.fences);
            if (recycle) ListBySize(entry);
        });
        if (!noted) {
            entry->recycle = false;
            lock.unlock();
            return Free(pointer, WaitOut(order, context_.device));
        }
        entry->recycle = recycle;
        const TimelinePtr stream = std::move(entry->stream);
        entry->name = by_pointer_.extract(known);
        Entries& target = recycle ? idle_ : doomed_;
        target.splice(target.end(), live_, entry);
        live_bytes_ -= entry->counted;
        live_size_ -= entry->GetSize();
        idle_size_ += entry->GetSize();
        BlockCounter::Due due = 0;
        {
            const std::lock_guard counter_lock(counter_lock_);
            counter_.Subtract(entry->counted, entry->label, order.named_stream, due);
        }
        lock.unlock();
        if (due != 0) counter_.Publish(due);
        // If the poll fails, the block goes at a later one.
        if (!recycle) Succeeds([&] { Release(0); });
        return result;
    }

    void CollectFences(FenceSet& fences, bool live_too = false) {
        const std::lock_guard lock(mutex_);
        for (const Entries* const entries : {&idle_, &doomed_}) {
            for (const Entry& entry : *entries) fences.Add(entry.fences);
        }
        if (!live_too) return;
        for (const Entry& entry : live_) {
            if (!entry.stream->IsTransient()) fences.Add(entry.stream, entry.stream->Now());
        }
    }

    /// Gives back the finished blocks that are not to be recycled, and then idle ones, oldest
    /// first, until `wanted` bytes have gone. Returns how many did.
    std::size_t Release(std::size_t wanted) {
        Entries leaving;
        const std::lock_guard lock(mutex_);
        std::size_t released = 0;
        for (Entries* const entries : {&doomed_, &idle_}) {
            for (auto next = entries->begin();
                 next != entries->end() && (entries == &doomed_ || released < wanted);) {
                const auto entry = next++;
                if (!entry->chunk.allocation.IsOpaque() && !entry->fences.Poll()) continue;
                released += entry->GetSize();
                entry->chunk.charge.MarkLeaving();
                Withdraw(entry, leaving);
            }
        }
        return released;
    }

    void MeasureUnfenced(UnfencedBytes& bytes) {
        const std::lock_guard lock(mutex_);
        for (const Entry& entry : idle_) bytes.Add(entry.fences, entry.GetSize());
        // No stream can reuse these, so none keeps them.
        for (const Entry& entry : doomed_)
            bytes.all += entry.fences.NeedsDeviceFence() ? entry.GetSize() : 0;
    }

    void MeasureIdle(IdleMemory& idle) {
        const std::lock_guard lock(mutex_);
        for (const Entry& entry : doomed_) idle.pending_bytes += entry.GetSize();
        for (const Entry& entry : idle_) {
            if (entry.fences.Reached() ||
                (context_.IsStreamOrdered() && !entry.fences.NeedsDeviceFence())) {
                idle.Add({entry.GetSize(), 0, entry.GetSize()});
            } else {
                idle.pending_bytes += entry.GetSize();
            }
        }
    }

    /// `visit` is called under the cache's locks.
    void ForEachLive(const LiveVisitor& visit) {
        const std::lock_guard lock(mutex_);
        const std::lock_guard counter_lock(counter_lock_);
        for (const Entry& entry : live_) {
            visit({entry.chunk.allocation.block.pointer, entry.counted, context_.type, entry.state,
                   counter_.GetTag(entry.label)});
        }
    }

    [[nodiscard]] bool HasLive() {
        const std::lock_guard lock(mutex_);
        return !live_.empty();
    }

    /// The stream of a live block.
    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer) {
        const std::lock_guard lock(mutex_);
        const auto known = by_pointer_.find(pointer);
        return known == by_pointer_.end() ? std::nullopt : std::optional(known->second->stream);
    }

private:
    struct Entry;
    using Entries = std::list<Entry>;
    /// Driver flags, alignment, size.
    using Key = std::tuple<unsigned, std::size_t, std::size_t>;
    using SizeIndex = std::multimap<Key, Entries::iterator>;
    using PointerIndex = std::unordered_map<const void*, Entries::iterator>;

    struct Entry {
        Chunk chunk;
        unsigned flags = 0;
        std::size_t alignment = 0;
        bool recycle = false;
        // While it is live:
        BlockState state = BlockState::Held;
        std::size_t counted = 0;
        BlockCounter::Label label = 0;
        TimelinePtr stream;
        // While it is idle:
        FenceSet fences;
        bool escaped = false;  ///< See FreeOrder::handle_escaped.
        SizeIndex::iterator slot;
        // Its node of whichever index it is not in, so that a hit needs no malloc.
        SizeIndex::node_type listing;
        PointerIndex::node_type name;

        [[nodiscard]] std::size_t GetSize() const noexcept { return chunk.allocation.size; }
        [[nodiscard]] Key GetKey() const noexcept { return {flags, alignment, GetSize()}; }
    };

    static constexpr std::size_t kMostPolled = 16;
    /// Idle memory that is kept however little is live.
    static constexpr std::size_t kAllowance = 64 * kMiB;
    /// The strain at which a tight cache loosens: some 150 misses more than one in eight.
    static constexpr unsigned kTooStrained = 1024;

    /// Host memory is dear, so there the classes are at most 2 MiB apart.
    [[nodiscard]] std::size_t GetClassSize(std::size_t bytes) const noexcept {
        const std::size_t classes = context_.trades_slabs ? kSlabSizesPerDoubling : 8;
        std::size_t step = std::max(FloorPowerOfTwo(bytes) / classes, kMinAlignment);
        if (!context_.IsStreamOrdered()) step = std::min(step, 2 * kMiB);
        const std::size_t largest =
            OrUnlimited(context_.GetBackend().GetDeviceInfo().max_allocation);
        return std::max(bytes, std::min(AlignUp(bytes, step), largest));
    }

    /// How much must go before `request` may get a new block.
    [[nodiscard]] std::size_t GetExcess(const PoolRequest& request) const noexcept {
        const std::size_t peak = std::max(peak_live_bytes_, live_bytes_ + request.size);
        const bool tight = tight_ && strain_ < kTooStrained;
        const std::size_t spare = context_.trades_slabs ? peak / 3 * 2 : peak / (tight ? 6 : 2);
        const std::size_t bound = peak + std::max(spare, kAllowance);
        const std::size_t total = live_size_ + idle_size_ + GetClassSize(request.size);
        return total > bound ? total - bound : 0;
    }

    void ListBySize(Entries::iterator entry) {
        entry->slot = entry->listing ? by_size_.insert(std::move(entry->listing))
                                     : by_size_.emplace(entry->GetKey(), entry);
    }

    void Withdraw(Entries::iterator entry, Entries& into) noexcept {
        if (entry->recycle) entry->listing = by_size_.extract(entry->slot);
        idle_size_ -= entry->GetSize();
        into.splice(into.end(), entry->recycle ? idle_ : doomed_, entry);
    }

    /// Whether the driver can tell when nobody else is using a handle that has escaped. If not,
    /// only releasing it is safe. A mapping counts as a user.
    [[nodiscard]] bool CanComeBack(const Entry& entry) const noexcept {
        return context_.device.GetTraits().SeesEveryUse() &&
               entry.chunk.allocation.block.mapping == nullptr;
    }

    [[nodiscard]] bool IsHeldByOthers(const Entry& entry) const {
        return entry.escaped && context_.GetBackend().Find<IHandleImport>()->IsReferenced(
                                    entry.chunk.allocation.block.handle);
    }

    [[nodiscard]] bool IsUsableOn(const Entry& entry, const TimelinePtr& stream) const {
        const auto is_over = [&](const Fence& fence) {
            return (context_.IsOrderedOn(*stream) && fence.timeline == stream) || fence.Poll();
        };
        return std::all_of(entry.fences.begin(), entry.fences.end(), is_over) &&
               !IsHeldByOthers(entry);
    }

    /// Makes `stream` wait for a busy block, or else the host. False if neither can.
    [[nodiscard]] bool WaitFor(const Entry& entry, Timeline& stream, bool pressed) const {
        if (context_.IsOrderedOn(stream) && !entry.escaped) return entry.fences.Precede(stream);
        if (pressed || !entry.chunk.allocation.IsOpaque())
            return entry.fences.Wait() && !IsHeldByOthers(entry);
        // Making a cl_mem waits for no queue, so this only gives new events the moment that they
        // need: about as long as making one would take.
        const std::chrono::microseconds patience(100 + (entry.GetSize() / (64 * kKiB)));
        const auto deadline = std::chrono::steady_clock::now() + patience;
        while (!entry.fences.Poll() || IsHeldByOthers(entry)) {
            if (std::chrono::steady_clock::now() > deadline) return false;
            std::this_thread::yield();
        }
        return true;
    }

    /// The best idle block for `request`, or nothing.
    [[nodiscard]] Entries Reuse(const TimelinePtr& stream, const PoolRequest& request) {
        const unsigned flags = request.flags & kDriverFlags;
        // What a block has beyond the request is lost while it lives, which a budget feels.
        const std::size_t size = GetClassSize(request.size);
        Entries taken;
        std::unique_lock lock(mutex_);
        const std::size_t slack =
            std::min(context_.budget.GetLimit() / 256, tight_ ? peak_live_bytes_ / 64 : kUnlimited);
        const std::size_t largest = size + std::clamp(slack, size / 8, size);
        const auto first = by_size_.lower_bound({flags, request.alignment, request.size});
        const auto last = by_size_.upper_bound({flags, request.alignment, largest});
        std::size_t polled = 0;
        for (auto slot = first; slot != last && polled < kMostPolled; ++slot) {
            if (!IsUsableOn(*slot->second, stream)) {
                // No poll was spent on a block that another stream keeps.
                const FenceSet& fences = slot->second->fences;
                const auto keeps = [](const Fence& fence) { return fence.timeline->KeepsFrees(); };
                if (!std::all_of(fences.begin(), fences.end(), keeps)) ++polled;
                continue;
            }
            Withdraw(slot->second, taken);
            return taken;
        }
        // All that fit are busy. Waiting for one is better than piling up more.
        const bool much = idle_size_ > std::max(context_.max_pending, 2 * request.size);
        const bool backlog = context_.IsStreamOrdered()
                                 ? (much || stream->IsWholeDevice()) && GetExcess(request) != 0
                                 : much;
        const bool waits = request.pressed || (backlog && !stream->KeepsFrees());
        if (first == last || !waits) return taken;
        const auto entry = first->second;
        Withdraw(entry, taken);
        lock.unlock();
        const auto put_back = [&] {
            lock.lock();
            ListBySize(entry);
            idle_size_ += entry->GetSize();
            idle_.splice(idle_.begin(), taken);
        };
        bool ordered = false;
        try {
            ordered = WaitFor(*entry, *stream, request.pressed);
        } catch (...) {
            put_back();
            throw;
        }
        if (!ordered) put_back();
        return taken;
    }

    [[nodiscard]] Entries Create(const PoolRequest& request, bool recycle) {
        std::unique_lock lock(mutex_);
        const std::size_t excess = GetExcess(request);
        if (excess != 0 && recycle) strain_ = std::min(strain_ + 7, 2 * kTooStrained);
        lock.unlock();
        if (Release(excess) < excess && !context_.IsStreamOrdered()) BoundBacklog(request, excess);

        const std::size_t size =
            recycle && !request.pressed ? GetClassSize(request.size) : request.size;
        Entries fresh(1);
        Entry& entry = fresh.front();
        entry.flags = request.flags & kDriverFlags;
        entry.alignment = request.alignment;
        entry.recycle = recycle;
        entry.chunk.charge = context_.Claim(size);
        entry.chunk.allocation = context_.AllocateFromDriver(
            size, request.flags & (kDriverFlags | MemoryFlags::Dedicated), request.alignment);
        entry.chunk.charge.Confirm();
        return fresh;
    }

    /// Blocks that the host can touch leave only when they are finished, so wait if many are not.
    void BoundBacklog(const PoolRequest& request, std::size_t excess) {
        IdleMemory idle;
        MeasureIdle(idle);
        if (idle.pending_bytes <= std::max(context_.max_pending, 2 * request.size)) return;
        FenceSet fences;
        CollectFences(fences);
        fences.Wait();
        Release(excess);
    }

    const PoolContext& context_;
    SpinLock counter_lock_;
    BlockCounter counter_;
    const bool tight_;
    std::atomic<std::size_t> misses_{0};

    std::mutex mutex_;
    Entries live_;
    Entries idle_;    // oldest first
    Entries doomed_;  // freed, not to be recycled, and still in use
    PointerIndex by_pointer_;
    SizeIndex by_size_;
    std::size_t live_bytes_ = 0;  // as counted
    std::size_t peak_live_bytes_ = 0;
    std::size_t live_size_ = 0;  // as allocated
    std::size_t idle_size_ = 0;
    unsigned strain_ = 0;  // rises at each miss that evicts, and falls at each hit
};

}  // namespace drv_gpu_lib::detail
