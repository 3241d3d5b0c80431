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
#include "src/core/pool_gate.hpp"
#include "src/core/protected_ranges.hpp"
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
    /// The tally of its type in its MemoryPool; null for the manager's own pools.
    Tally* tally;
    /// No chunk may be added while this is set. It is read under the lock that guards the chunks.
    const std::atomic<bool>& suspended;
    /// Null for the manager's own pools, which are never suspended.
    PoolGate* gate;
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
    [[nodiscard]] Allocation ReserveAddresses(IVirtualMemory& memory, std::size_t bytes) const {
        Allocation addresses = memory.ReserveAddresses(bytes);
        ProtectFromRawFree(addresses, type);
        if (gate != nullptr) gate->Guard(addresses);
        return addresses;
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
    [[nodiscard]] bool IsOrderedOn(const Timeline& stream) const noexcept {
        return IsStreamOrdered() && !stream.IsWholeDevice();
    }
    /// How much freed memory may wait for the device fence. Device memory is quick to get, and a
    /// fence among fewer than some 200 blocks would cost more than their allocations.
    [[nodiscard]] std::size_t GetMaxUnfenced() const noexcept {
        return std::min(SaturatingMultiply(max_pending, IsStreamOrdered() ? 4 : 1),
                        budget.GetLimit() / 64);
    }
    [[nodiscard]] IBackend& GetBackend() const noexcept { return device.GetBackend(); }
    [[nodiscard]] Fit GetFit() const noexcept { return trades_slabs ? Fit::Best : Fit::Lowest; }
    /// Whether a block of `bytes` stays out of a free `hole` until memory is short. If it lived
    /// long, it would keep a huge slab. What the program has reserved is for blocks of any size.
    [[nodiscard]] bool SavesHole(std::size_t hole, std::size_t bytes) const noexcept {
        return trades_slabs && hole >= kHugeHole && bytes < hole / 16 && !ceiling.IsLifted();
    }
};

/// What a pool calls, with no lock held, before it takes memory from the driver.
struct BeforeGrowth {
    /// Waits for the device fence if that is better than growing by that much, and says whether it
    /// did.
    std::function<bool(std::size_t)> fence;
    /// The pool is about to take that many bytes to keep.
    std::function<void(std::size_t)> trade;
};

/// A pool that trades slabs rounds their sizes up to this many steps in each doubling, so that a
/// buffer which grows slowly does not need a new one each time.
inline constexpr std::size_t kSlabSizesPerDoubling = 32;

struct UnpinLane {
    void operator()(Lane* lane) const noexcept { lane->Unpin(); }
};
using LanePin = std::unique_ptr<Lane, UnpinLane>;

/// Whether a free names the streams of its fences, and so may use their handles.
enum class Naming : std::uint8_t {
    Named,
    Unnamed,
    Late,  ///< The fences are from an earlier call.
};

/// What a free is ordered after.
struct FreeOrder {
    BlockState owner;
    const FenceSet& fences;
    Naming naming = Naming::Unnamed;
    /// Others may hold the block's cl_mem, or have work on it in a queue that we do not know.
    bool handle_escaped = false;
    /// For the trace: the serial of the stream that the caller named.
    std::uint64_t named_stream = BlockCounter::kOwnStream;
};

/// For a free that finds no host memory to note its fences in: waits for them, and gives an order
/// that needs none, and lasts to the end of the expression. The caller holds no lock.
[[nodiscard]] inline FreeOrder WaitOut(const FreeOrder& order, DeviceContext& device,
                                       const FenceSet& none = {}) {
    if (!order.fences.Wait()) device.FenceDevice();
    const auto is_graph = [](const Fence& fence) {
        return !fence.Reached() && fence.timeline->GetKind() == Timeline::Kind::Graph;
    };
    if (std::any_of(order.fences.begin(), order.fences.end(), is_graph)) throw std::bad_alloc();
    return {order.owner, none, order.naming, /*handle_escaped=*/true, order.named_stream};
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
