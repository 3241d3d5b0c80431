#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "python/torch/interface.hpp"

namespace drv_gpu_lib::pytorch {

/// One stream's part of a private pool. Thread-safe.
///
/// Note [PyTorch's private pools]
/// Our own graph memory serves only captures. PyTorch also runs eager code in a graph's pool, and
/// later puts blocks back at the addresses that they had. So this heap carves growable buffers by
/// itself, never gives a block to another stream, and keeps every page until the pool is over.
class PrivateHeap {
public:
    using Range = detail::Range;

    PrivateHeap(PoolId pool, void* stream, std::shared_ptr<MemoryManager> memory,
                PoolSettings settings);

    [[nodiscard]] PoolId GetPool() const noexcept { return pool_; }

    [[nodiscard]] Range Allocate(std::size_t bytes);
    /// What a custom allocator would be asked for, if it has one.
    [[nodiscard]] std::size_t GetForeignGrowth(std::size_t bytes) const noexcept;
    /// Without growing.
    [[nodiscard]] std::optional<Range> TryAllocate(std::size_t bytes);
    /// The heap's stream may use the block again once the other streams have reached `fences`.
    void Free(std::uintptr_t address, detail::FenceSet fences);

    /// Waits for the fences of all freed blocks.
    void AwaitFrees();
    /// False if the block lies elsewhere. All from it to the end of its run is free.
    [[nodiscard]] bool TakeAt(const BlockInfo& block);

    /// For a pool that is over, list the holes, wait for the device, and release them. True if
    /// memory has gone, or goes when the caller lets go of `slabs`.
    [[nodiscard]] std::vector<Range> ListHoles();
    bool Release(const std::vector<Range>& holes, std::vector<std::shared_ptr<void>>& slabs);
    [[nodiscard]] bool IsEmpty();

    /// Whether a foreign allocator has given it a run since the last call.
    [[nodiscard]] bool HasNewForeignRun() noexcept { return new_foreign_run_.exchange(false); }
    /// Adds each run as if all of it had pages. Those that are slabs go to `slabs` too.
    void ListRuns(std::map<std::uintptr_t, Segment>& runs, std::vector<Range>& slabs);

private:
    /// Addresses whose first `size` bytes are in the heap.
    struct Run {
        /// Null for a slab, which cannot grow.
        std::shared_ptr<GrowableBuffer> pages;
        std::shared_ptr<void> slab;
        detail::Zone zone = detail::Zone::Small;
        std::size_t size = 0;
        int serial = 0;
        std::size_t hollowed = 0;
        bool growing = false;
    };
    using Runs = std::map<std::uintptr_t, Run>;
    struct Pending {
        std::uintptr_t address;
        detail::FenceSet fences;
    };

    [[nodiscard]] Run MakeRun(std::size_t bytes, std::size_t held) const;
    // These need the mutex. Grow lets go of it, since a shortage runs callbacks.
    [[nodiscard]] std::optional<Range> Take(std::size_t bytes);
    void Grow(std::size_t bytes, std::unique_lock<std::mutex>& lock);
    void Return(std::uintptr_t address) noexcept;
    void ReturnFinished();
    [[nodiscard]] Runs::iterator FindRun(std::uintptr_t address);

    const PoolId pool_;
    void* const stream_;
    const std::shared_ptr<MemoryManager> memory_;
    const PoolSettings settings_;
    /// 0 if the runs are slabs.
    const std::size_t page_;
    std::atomic<bool> new_foreign_run_{false};

    std::mutex mutex_;
    detail::Heap heap_{detail::Fit::Best};
    Runs runs_;
    std::vector<Pending> pending_;
};

}  // namespace drv_gpu_lib::pytorch
