#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <string_view>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "DrvGPU/detail/pool/lane.hpp"
#include "src/order/graphs.hpp"
#include "src/order/shared_context.hpp"
#include "src/pool/budget.hpp"
#include "src/pool/ceiling.hpp"
#include "src/pool/usage_ledger.hpp"
#include "src/system/profiler.hpp"

// What the parts of a TypePool have in common.

namespace drv_gpu_lib::detail {

class PoolGroup;

/// What the pools of one manager share.
struct PoolHome {
    /// With `checking`, the lanes and caches hold padded blocks, which users are not shown.
    PoolHome(DeviceContext& context, ITrace* trace, bool checking) noexcept
        : device(context), ledger(trace), padded_ledger(nullptr), is_checking(checking) {}

    DeviceContext& device;
    /// It counts what users asked for.
    UsageLedger ledger;
    UsageLedger padded_ledger;
    const bool is_checking;
    /// Some memory that is not to be recycled may be ready to go back to the driver.
    std::atomic<bool> untidy{false};
    /// As DeviceContext::KeepForGraph, and it keeps the pools too.
    std::function<void(Timeline&, std::shared_ptr<void>)> keep_for_graph;
};

struct PoolContext {
    PoolHome& home;
    PoolGroup& group;
    DeviceContext& device;
    MemoryType type;
    Budget& budget;
    /// This pool's part of the budget's reserved bytes.
    Gauge& reserved;
    const Ceiling& ceiling;
    /// The tally of its MemoryPool; null for the manager's own pools.
    Tally* tally;
    /// No chunk may be added while this is set. It is read under the lock that guards the chunks.
    const std::atomic<bool>& suspended;
    /// The sum of what the lanes keep from each other.
    std::atomic<std::size_t>& kept_bytes;
    /// The sum of the lanes' uncovered frees. A busy lane counts with the most that it has had.
    std::atomic<std::size_t>& uncovered_bytes;
    /// How much freed memory may wait for its streams before an allocation waits for it.
    std::size_t max_pending;
    /// Null unless the pool grows in place.
    IVirtualMemory* virtual_memory;
    /// Whether it is Device memory in slabs, which gives idle ones back before it grows.
    bool trades_slabs;
    bool pinned_in_children;

    [[nodiscard]] Allocation AllocateFromDriver(std::size_t bytes, unsigned flags,
                                                std::size_t alignment) const {
        const ProfilerRange growing("grow");
        return device.AllocateOnce({bytes, type, flags, alignment, pinned_in_children});
    }
    [[nodiscard]] bool IsPrivate() const noexcept { return tally != nullptr; }
    [[nodiscard]] Budget::Charge Claim(std::size_t bytes) const {
        return budget.Claim(bytes, reserved);
    }
    /// For the blocks of a lane or a cache.
    [[nodiscard]] BlockCounter MakeCounter(SpinLock& lock) const noexcept {
        return {home.is_checking ? home.padded_ledger : home.ledger, type,
                home.is_checking ? nullptr : tally, lock};
    }

    /// Memory that only streams touch can be reused in a stream's order. The host does not wait in
    /// any stream, so every other type is reused only when its last use is complete.
    [[nodiscard]] bool IsStreamOrdered() const noexcept { return type == MemoryType::Device; }
    [[nodiscard]] IBackend& GetBackend() const noexcept { return device.GetBackend(); }
    [[nodiscard]] Fit GetFit() const noexcept { return trades_slabs ? Fit::Best : Fit::Lowest; }
    /// Whether a block of `bytes` stays out of a free `hole` until memory is short. If it lived
    /// long, it would keep a huge slab. What the program has reserved is for blocks of any size.
    [[nodiscard]] bool SavesHole(std::size_t hole, std::size_t bytes) const noexcept {
        return trades_slabs && hole >= kHugeHole && bytes < hole / 16 && !ceiling.IsLifted();
    }
    /// Freeing a slab may wait for the whole device, which breaks a capture on any stream.
    [[nodiscard]] bool MayBeCapturing() const {
        return MayAnyBeCapturing(device.GetShared()->ListExposedStreams());
    }
    /// Leaves out bare handles, whose last known capture may have ended long ago.
    [[nodiscard]] bool IsSeenCapturing() const {
        return IsAnyCapturing(device.GetShared()->ListExposedStreams());
    }
};

/// Called, with no lock held, before a pool takes that many bytes from the driver to keep.
using BeforeGrowth = std::function<void(std::size_t)>;

/// A pool that trades slabs rounds their sizes up to this many steps in each doubling, so that a
/// buffer which grows slowly does not need a new one each time.
inline constexpr std::size_t kSlabSizesPerDoubling = 32;

struct UnpinLane {
    void operator()(Lane* lane) const noexcept { lane->Unpin(); }
};
using LanePin = std::unique_ptr<Lane, UnpinLane>;

/// What a free is ordered after.
struct FreeOrder {
    BlockState owner = BlockState::Raw;
    /// The stream of the allocation; if not, the fences, of which there may be none.
    bool own_stream = true;
    const Fence* fences = nullptr;
    std::size_t count = 0;
    /// False for a cl_mem that others may still hold.
    bool recycle = true;
    /// The fences are from an earlier call, so their handles may be gone.
    bool late = false;

    [[nodiscard]] static FreeOrder After(BlockState owner, const FenceSet& fences,
                                         bool recycle) noexcept {
        return {owner, false, fences.begin(),
                static_cast<std::size_t>(fences.end() - fences.begin()), recycle};
    }

    /// For the trace: the serial of the stream that the caller named.
    [[nodiscard]] std::uint64_t GetNamedStream() const noexcept {
        const bool named = owner == BlockState::Raw && !own_stream && count != 0;
        return named ? fences->timeline->GetSerial() : BlockCounter::kOwnStream;
    }
};

/// For a free that finds no host memory to note its fences in: waits for them, and gives an order
/// that needs none. `own` is the block's stream. The caller holds no lock.
[[nodiscard]] inline FreeOrder WaitOut(const FreeOrder& order, const TimelinePtr& own) {
    bool over = !order.own_stream || !own || Fence::After(own).Wait();
    for (std::size_t i = 0; i < order.count; ++i) over = over && order.fences[i].Wait();
    if (!over) throw std::bad_alloc();
    return {order.owner, false, nullptr, 0, /*recycle=*/false};
}

enum class FreeResult : std::uint8_t { Freed, Unknown, AlreadyFree, OwnedByBuffer };

[[nodiscard]] inline FreeResult CheckOwner(BlockState state, BlockState owner) noexcept {
    if (state == owner) return FreeResult::Freed;
    return state == BlockState::Buffer ? FreeResult::OwnedByBuffer : FreeResult::AlreadyFree;
}

/// Memory that is held from the driver and not in use.
struct IdleMemory {
    std::size_t free_bytes = 0;
    std::size_t pending_bytes = 0;  ///< Freed, and waiting for a stream.
    std::size_t largest_block = 0;
    std::size_t graph_bytes = 0;  ///< Freed, and kept for the replays of a graph.

    void Add(const Lane::IdleBytes& bytes) noexcept {
        free_bytes += bytes.free;
        pending_bytes += bytes.pending;
        largest_block = std::max(largest_block, bytes.largest);
    }
    /// How much of what can be given back lies above `keep` bytes.
    [[nodiscard]] std::size_t GetExcess(std::size_t keep) const noexcept {
        return free_bytes + pending_bytes - std::min(free_bytes + pending_bytes, keep);
    }
};

/// A live block. Its tag is valid only during the visit.
struct LiveBlock {
    const void* pointer = nullptr;
    std::size_t size = 0;
    MemoryType type = MemoryType::Device;
    BlockState owner = BlockState::Raw;
    std::string_view tag;
};
using LiveVisitor = std::function<void(const LiveBlock&)>;

/// Driver memory and its share of the budget. The memory goes first.
struct Chunk {
    Budget::Charge charge;
    Allocation allocation;
    /// Which growth of its ChunkSource added it, counted from 1.
    std::size_t growth = 0;
    Zone zone = Zone::Large;
};
/// It is called with a lock held.
using ChunkVisitor = std::function<void(Chunk&)>;

/// A counter for blocks that no lane or cache counts as users asked for them.
struct LockedCounter {
    explicit LockedCounter(const PoolContext& context) noexcept
        : blocks(context.home.ledger, context.type, context.tally, lock) {}
    SpinLock lock;
    BlockCounter blocks;
};

}  // namespace drv_gpu_lib::detail
