#pragma once

#include <cstddef>
#include <thread>

#include "DrvGPU/pool/block_cache.hpp"
#include "DrvGPU/pool/carving_pool.hpp"

namespace drv_gpu_lib::detail {

struct TypePoolOptions {
    std::size_t limit = kUnlimited;
    std::size_t max_pending = 0;
    bool pooling = true;
    bool use_virtual_memory = true;
};

/// All memory of one type: the two kinds of pool, under one budget.
class TypePool {
public:
    TypePool(IBackend& backend, MemoryType type, const TypePoolOptions& options,
             UsageLedger& ledger, Gauge& total_reserved)
        : budget_(options.limit, total_reserved),
          context_{backend, type, budget_, ledger, options.max_pending, options.use_virtual_memory},
          carved_(context_),
          cache_(context_),
          pooling_(options.pooling),
          carves_(options.pooling && (type == MemoryType::Host || backend.IsDivisible(type))) {}

    [[nodiscard]] Budget& GetBudget() noexcept { return budget_; }
    [[nodiscard]] const LaneSet& GetLanes() const noexcept { return carved_.GetLanes(); }
    [[nodiscard]] BlockCache& GetCache() noexcept { return cache_; }
    [[nodiscard]] std::size_t GetMisses() const noexcept {
        return carved_.GetMisses() + cache_.GetMisses();
    }

    /// One attempt. Throws OutOfMemory.
    [[nodiscard]] PoolBlock Allocate(const TimelinePtr& stream, const PoolRequest& request) {
        if (Carves(request.flags) && request.size + request.alignment <= ChunkSource::kLargestRun) {
            Lane* const lane = GetLanes().Guess(*stream);
            void* pointer = lane == nullptr ? nullptr : lane->Allocate(*stream, request);
            if (pointer == nullptr) pointer = carved_.Allocate(stream, request);
            if (pointer != nullptr) return {{pointer}};
        }
        return AllocateWhole(stream, request);
    }

    /// An attempt that does not round up to a page, for the last bytes of a budget.
    [[nodiscard]] PoolBlock AllocateWhole(const TimelinePtr& stream, const PoolRequest& request) {
        return cache_.Allocate(stream, request,
                               pooling_ && (request.flags & MemoryFlags::Dedicated) == 0);
    }

    [[nodiscard]] bool Carves(unsigned flags = MemoryFlags::Default) const noexcept {
        return carves_ && (flags & (kDriverFlags | MemoryFlags::Dedicated)) == 0;
    }

    void Reserve(std::size_t bytes, Zone zone) { carved_.Reserve(bytes, zone); }

    /// Pools together what has been freed and is no longer in use. With `wait`, that is all of it.
    void Reclaim(bool wait) {
        carved_.Gather();
        if (!wait) return;
        FenceSet fences;
        CollectFences(fences, /*live_too=*/false);
        fences.Wait();
        carved_.Gather();
    }

    /// Gives reclaimed memory back to the driver until `wanted` bytes have gone; returns how many.
    std::size_t Release(std::size_t wanted) {
        const std::size_t released = cache_.Release(wanted);
        return released + (released < wanted ? carved_.Release(wanted - released) : 0);
    }

    void CollectFences(FenceSet& fences, bool live_too) {
        carved_.CollectFences(fences, live_too);
        cache_.CollectFences(fences, live_too);
    }

    [[nodiscard]] IdleMemory MeasureIdle() {
        IdleMemory idle;
        carved_.MeasureIdle(idle);
        cache_.MeasureIdle(idle);
        return idle;
    }

    /// Calls `visit(pointer, counted bytes, state)` for each live block, with a lock held.
    template <typename Visit>
    void ForEachLive(Visit visit) {
        carved_.ForEachLive(visit);
        cache_.ForEachLive(visit);
    }

    /// Whether a live block starts at `pointer`.
    [[nodiscard]] bool IsLive(const void* pointer) {
        return cache_.IsLive(pointer) || GetLanes().FindIf([&](Lane& lane) {
            const std::lock_guard lock(lane.account.lock);
            const NodeId id = lane.heap.Lookup(reinterpret_cast<std::uintptr_t>(pointer));
            return id != 0 && lane.heap[id].state != BlockState::Held;
        }) != nullptr;
    }

private:
    Budget budget_;
    PoolContext context_;
    CarvingPool carved_;
    BlockCache cache_;
    bool pooling_;
    bool carves_;
};

}  // namespace drv_gpu_lib::detail
