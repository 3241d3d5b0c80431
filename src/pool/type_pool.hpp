#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "src/pool/block_cache.hpp"
#include "src/pool/carving_pool.hpp"
#include "src/pool/ceiling.hpp"
#include "src/pool/graph_pool.hpp"
#include "src/pool/growable_pages.hpp"
#include "src/pool/own_blocks.hpp"

namespace drv_gpu_lib::detail {

struct TypePoolOptions {
    std::size_t limit = kUnlimited;
    std::size_t max_pending = 0;
    bool pooling = true;
    std::optional<bool> use_virtual_memory{};
    bool pinned_in_children = true;
};

/// How long Reclaim waits for what has been freed.
enum class Patience : std::uint8_t {
    None,
    ForStreams,  ///< For all that an event can cover.
    ForDevice,   ///< Also for the device fence, if there are frees that none covers.
};

/// All memory of one type that a manager, or one of its MemoryPools, has.
class TypePool {
public:
    struct Owner {
        PoolHome& home;
        PoolGroup& group;
        /// These two are null for the manager's own.
        PoolTally* tally;
        PoolGate* gate;
    };

    TypePool(const Owner& owner, MemoryType type, const TypePoolOptions& options, LaneTable& lanes,
             Budget& budget);

    [[nodiscard]] const PoolContext& GetContext() const noexcept { return context_; }
    [[nodiscard]] Budget& GetBudget() const noexcept { return context_.budget; }
    [[nodiscard]] Gauge& GetReserved() noexcept { return reserved_; }
    [[nodiscard]] LaneSet& GetLanes() noexcept { return carved_.GetLanes(); }
    [[nodiscard]] OwnBlocks& GetOwnBlocks() noexcept { return own_; }
    void NoteOwnMiss() noexcept { ++own_misses_; }
    [[nodiscard]] std::size_t GetMisses() const noexcept {
        return carved_.GetMisses() + cache_.GetMisses() + own_misses_;
    }

    /// One attempt, for the stream of a pinned lane. Throws OutOfMemory.
    [[nodiscard]] PoolBlock Allocate(Lane& lane, const PoolRequest& request) {
        if (Carves(request.flags) && request.size + request.alignment <= ChunkSource::kLargestRun) {
            const CarvedBlock block = carved_.Allocate(lane, request, Prepare(lane, request));
            if (block.pointer != nullptr) return {{block.pointer}, block.node};
        }
        return AllocateWhole(lane, request);
    }

    /// An attempt that does not round up to a page, for the last bytes of a budget.
    [[nodiscard]] PoolBlock AllocateWhole(Lane& lane, const PoolRequest& request) {
        return cache_.Allocate(lane.GetStream(), request,
                               pooling_ && (request.flags & MemoryFlags::Dedicated) == 0,
                               Prepare(lane, request));
    }

    /// One attempt at a block of OwnBlocks: a shareable one, or any in a capture.
    [[nodiscard]] Block AllocateOwn(const TimelinePtr& stream, const PoolRequest& request,
                                    const std::optional<CapturePoint>& capture);
    /// An empty block that can grow to `max_bytes`. Throws Unsupported.
    [[nodiscard]] GrowablePages& AllocateGrowable(const TimelinePtr& stream,
                                                  const PoolRequest& request,
                                                  std::size_t max_bytes);

    /// `tried` is a lane that does not have it, or null.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order, const Lane* tried);

    [[nodiscard]] bool Carves(unsigned flags = MemoryFlags::Default) const noexcept {
        return carves_ && (flags & (kDriverFlags | MemoryFlags::Dedicated)) == 0;
    }
    /// Whether pages can leave its addresses, and come back.
    [[nodiscard]] bool HasPages() const noexcept {
        return carves_ && context_.virtual_memory != nullptr;
    }
    /// Whether every live block lies in such pages.
    [[nodiscard]] bool IsAllInPages() { return !cache_.HasLive() && own_.HavePages(); }

    void Reserve(std::size_t bytes, Zone zone) { carved_.Reserve(bytes, zone); }
    /// Until the next Release, no trade gives away what the program has asked to keep.
    void KeepIdle(std::size_t bytes) noexcept {
        ceiling_.Lift();
        promised_ = std::max(promised_.load(), bytes);
    }
    /// The idle bytes that Reserve has asked for since the last Trim.
    [[nodiscard]] std::size_t GetPromised() const noexcept { return promised_; }
    void ForgetPromise() noexcept { promised_ = 0; }

    [[nodiscard]] UnfencedBytes MeasureUnfenced();
    /// Waits for the device fence if that is better than taking `bytes` more for `stream`.
    bool FenceBeforeGrowth(const Timeline& stream, std::size_t bytes);

    /// Pools together what has been freed and is no longer in use.
    void Reclaim(Patience patience);
    /// Gives back what is finished and not to be recycled, and then reclaimed memory until `wanted`
    /// bytes have gone; returns how many. Call it through PoolGroup, which knows when chunks may
    /// go.
    std::size_t Release(std::size_t wanted);

    [[nodiscard]] bool IsSuspended() const noexcept { return suspended_; }
    /// While this is set no chunk is added. See Residence.
    void SetSuspended(bool suspended) noexcept { suspended_ = suspended; }
    /// Those that lie behind reserved addresses.
    [[nodiscard]] std::vector<Chunk*> ListChunks();
    void ForEachChunk(const ChunkVisitor& visit) {
        carved_.ForEachChunk(visit);
        graphs_.ForEachChunk(visit);
        own_.ForEachChunk(visit);
    }

    void CollectFences(FenceSet& fences, bool live_too) {
        carved_.CollectFences(fences, live_too);
        cache_.CollectFences(fences, live_too);
        own_.CollectFences(fences, live_too);
    }

    [[nodiscard]] IdleMemory MeasureIdle(bool largest_too);

    /// `visit` is called with a lock held.
    void ForEachLive(const LiveVisitor& visit) {
        carved_.ForEachLive(visit);
        cache_.ForEachLive(visit);
        own_.ForEachLive(visit);
    }

    /// The stream of the live block that starts at `pointer`, as Lane::FindStream gives it.
    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer) {
        Lane* const lane =
            carves_ ? GetLanes().FindOwner(reinterpret_cast<std::uintptr_t>(pointer)) : nullptr;
        std::optional<TimelinePtr> found =
            lane != nullptr ? lane->FindStream(pointer) : std::nullopt;
        if (!found && cache_.GetMisses() != 0) found = cache_.FindStream(pointer);
        return found || own_.IsEmpty() ? found : own_.FindStream(pointer);
    }
    [[nodiscard]] bool IsEmpty() const noexcept {
        return reserved_.Get() == 0 && own_.IsEmpty() && graphs_.IsEmpty();
    }

private:
    [[nodiscard]] BeforeGrowth Prepare(Lane& lane, const PoolRequest& request) {
        const auto fence = [this, &lane](std::size_t bytes) {
            return FenceBeforeGrowth(*lane.GetStream(), bytes);
        };
        // A pressed request has remedies of its own.
        if (!context_.trades_slabs || request.pressed) return {fence, [](std::size_t /*bytes*/) {}};
        return {fence, [this, &lane](std::size_t bytes) { TradeFor(lane, bytes); }};
    }
    void TradeFor(Lane& lane, std::size_t bytes);

    Gauge reserved_;
    Ceiling ceiling_;
    std::atomic<bool> suspended_{false};
    std::atomic<std::size_t> kept_bytes_{0};
    std::atomic<std::size_t> uncovered_bytes_{0};
    std::atomic<std::size_t> own_misses_{0};
    std::atomic<std::size_t> promised_{0};
    PoolContext context_;
    CarvingPool carved_;
    BlockCache cache_;
    GraphPool graphs_;
    OwnBlocks own_;
    bool pooling_;
    bool carves_;
};

}  // namespace drv_gpu_lib::detail
