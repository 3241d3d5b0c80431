#pragma once

#include <atomic>
#include <cstddef>

#include "src/pool/block_cache.hpp"
#include "src/pool/carving_pool.hpp"
#include "src/pool/ceiling.hpp"

namespace drv_gpu_lib::detail {

struct TypePoolOptions {
    std::size_t limit = kUnlimited;
    std::size_t max_pending = 0;
    bool pooling = true;
    bool use_virtual_memory = true;
};

/// How long Reclaim waits for what has been freed.
enum class Patience : std::uint8_t {
    None,
    ForStreams,  ///< For all that an event can cover.
    ForDevice,   ///< Also for the whole device, if a bare handle has frees that none covers.
};

/// All memory of one type: the two kinds of pool, under one budget.
class TypePool {
public:
    TypePool(DeviceContext& device, MemoryType type, const TypePoolOptions& options,
             LaneTable& lanes, UsageLedger& ledger, Gauge& total_reserved);

    [[nodiscard]] Budget& GetBudget() noexcept { return budget_; }
    [[nodiscard]] LaneSet& GetLanes() noexcept { return carved_.GetLanes(); }
    [[nodiscard]] BlockCache& GetCache() noexcept { return cache_; }
    [[nodiscard]] std::size_t GetMisses() const noexcept {
        return carved_.GetMisses() + cache_.GetMisses();
    }

    /// One attempt, for the stream of a pinned lane. Throws OutOfMemory.
    [[nodiscard]] PoolBlock Allocate(Lane& lane, const PoolRequest& request) {
        if (Carves(request.flags) && request.size + request.alignment <= ChunkSource::kLargestRun) {
            const CarvedBlock block = carved_.Allocate(lane, request, MakeTrader(lane, request));
            if (block.pointer != nullptr) return {{block.pointer}, block.node};
        }
        return AllocateWhole(lane, request);
    }

    /// An attempt that does not round up to a page, for the last bytes of a budget.
    [[nodiscard]] PoolBlock AllocateWhole(Lane& lane, const PoolRequest& request) {
        return cache_.Allocate(lane.GetStream(), request,
                               pooling_ && (request.flags & MemoryFlags::Dedicated) == 0,
                               MakeTrader(lane, request));
    }

    [[nodiscard]] bool Carves(unsigned flags = MemoryFlags::Default) const noexcept {
        return carves_ && (flags & (kDriverFlags | MemoryFlags::Dedicated)) == 0;
    }

    void Reserve(std::size_t bytes, Zone zone) { carved_.Reserve(bytes, zone); }
    /// Until the next Release, no trade gives away what the program has asked to keep.
    void KeepIdle() noexcept { ceiling_.Lift(); }

    /// Pools together what has been freed and is no longer in use.
    void Reclaim(Patience patience) {
        carved_.Gather();
        if (patience == Patience::None) return;
        FenceSet fences;
        CollectFences(fences, /*live_too=*/false);
        patience == Patience::ForDevice ? context_.device.Await(fences) : fences.Wait();
        carved_.Gather();
    }

    /// Gives reclaimed memory back to the driver until `wanted` bytes have gone; returns how many.
    std::size_t Release(std::size_t wanted) {
        if (wanted != 0) ceiling_.Reset();
        const std::size_t released = cache_.Release(wanted);
        return released + (released < wanted ? carved_.Release(wanted - released) : 0);
    }

    void CollectFences(FenceSet& fences, bool live_too) {
        carved_.CollectFences(fences, live_too);
        cache_.CollectFences(fences, live_too);
    }

    [[nodiscard]] IdleMemory MeasureIdle(bool largest_too) {
        IdleMemory idle;
        carved_.MeasureIdle(idle, largest_too);
        cache_.MeasureIdle(idle);
        return idle;
    }

    /// `visit` is called with a lock held.
    void ForEachLive(const LiveVisitor& visit) {
        carved_.ForEachLive(visit);
        cache_.ForEachLive(visit);
    }

    /// Whether a live block starts at `pointer`.
    [[nodiscard]] bool IsLive(const void* pointer) {
        Lane* const lane = GetLanes().FindOwner(reinterpret_cast<std::uintptr_t>(pointer));
        return (lane != nullptr && lane->IsLive(pointer)) || cache_.IsLive(pointer);
    }

private:
    /// A pressed request has remedies of its own.
    [[nodiscard]] BeforeGrowth MakeTrader(Lane& lane, const PoolRequest& request) {
        if (!context_.trades_slabs || request.pressed) return [](std::size_t /*bytes*/) {};
        return [this, &lane](std::size_t bytes) { TradeFor(lane, bytes); };
    }
    void TradeFor(Lane& lane, std::size_t bytes);

    Budget budget_;
    Ceiling ceiling_;
    std::atomic<std::size_t> kept_bytes_{0};
    std::atomic<std::size_t> uncovered_bytes_{0};
    PoolContext context_;
    CarvingPool carved_;
    BlockCache cache_;
    bool pooling_;
    bool carves_;
};

}  // namespace drv_gpu_lib::detail
