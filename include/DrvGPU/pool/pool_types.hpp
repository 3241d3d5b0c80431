#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/timeline.hpp"
#include "DrvGPU/pool/budget.hpp"
#include "DrvGPU/pool/heap_nodes.hpp"
#include "DrvGPU/pool/usage_ledger.hpp"

// What the two kinds of pool, CarvingPool and BlockCache, have in common.

namespace drv_gpu_lib::detail {

using TimelinePtr = std::shared_ptr<Timeline>;

struct PoolContext {
    IBackend& backend;
    MemoryType type;
    Budget& budget;
    UsageLedger& ledger;
    /// How much freed memory may wait for its streams before an allocation waits for it.
    std::size_t max_pending;
    bool use_virtual_memory;

    /// Memory that only streams touch can be reused in a stream's order. The host does not wait in
    /// any stream, so every other type is reused only when its last use is complete.
    [[nodiscard]] bool IsStreamOrdered() const noexcept { return type == MemoryType::Device; }
};

struct PoolRequest {
    std::size_t size = 0;
    std::size_t alignment = kMinAlignment;
    unsigned flags = MemoryFlags::Default;
    BlockState owner = BlockState::Raw;
    /// The first attempt failed: take anything that fits, and grow by no more than is needed.
    bool pressed = false;
};

struct PoolBlock : Block {
    /// Work on the allocation's stream may still be using it. Only the cache tells.
    bool busy = false;
};

/// What a free is ordered after.
struct FreeOrder {
    BlockState owner = BlockState::Raw;
    /// The stream of the allocation; if not, the fences, of which there may be none.
    bool own_stream = true;
    const Fence* fences = nullptr;
    std::size_t count = 0;
    /// False for a cl_mem that others may still hold.
    bool recycle = true;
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

    void AddFree(std::size_t bytes) noexcept {
        free_bytes += bytes;
        if (bytes > largest_block) largest_block = bytes;
    }
};

/// Driver memory and its share of the budget. The memory goes first.
struct Chunk {
    Budget::Charge charge;
    Allocation allocation;
};

}  // namespace drv_gpu_lib::detail
