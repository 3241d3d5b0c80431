#pragma once

#include <map>
#include <memory>
#include <vector>

#include "python/torch/private_heap.hpp"

namespace drv_gpu_lib::pytorch {

/// What the listener is told once the allocator's lock has been let go.
struct Notices {
    struct Notice {
        Action action;
        int device;
        BlockInfo block;
        PoolId pool;
    };

    std::shared_ptr<const Listener> listener;
    std::vector<Notice> due;

    void Add(Action action, int device, const BlockInfo& block, const PoolId& pool) {
        if (listener) due.push_back({action, device, block, pool});
    }
};

/// One device's figures and segments, as PyTorch reports them. Not thread-safe.
class Ledger {
public:
    /// What PyTorch holds for itself: its blocks, and all that its private pools have reserved.
    struct Held {
        std::size_t bytes = 0;
        /// The part that custom allocators gave, which the manager does not count.
        std::size_t foreign = 0;
    };

    Ledger(int device, MemoryManager& memory, Notices& notices) noexcept
        : device_(device), memory_(memory), notices_(notices) {}

    [[nodiscard]] Statistics& GetStatistics() noexcept { return statistics_; }
    [[nodiscard]] const std::map<PoolId, Counts>& GetPrivateReserved() const noexcept {
        return private_reserved_;
    }
    [[nodiscard]] Held GetHeld() const noexcept;
    void Clear(Reset what) noexcept;

    /// A block comes to the device, or with a `sign` of -1 leaves it.
    void Count(const BlockInfo& block, const PoolId& pool, std::int64_t sign) noexcept;
    /// `action` is Allocate or Free.
    Change Note(Action action, const BlockInfo& block, const PoolId& pool);

    /// Whether the manager has grown or shrunk since the last Update, for us or for others.
    [[nodiscard]] bool IsStale() const noexcept {
        return detail::GetState(memory_).GetReservedBytes(MemoryType::Device) != seen_reserved_;
    }
    /// Learns what is reserved now, and notes what has changed.
    void Update(const std::vector<std::shared_ptr<PrivateHeap>>& heaps);
    /// With no blocks.
    [[nodiscard]] std::vector<Segment> ListSegments() const;

private:
    void Announce(Action action, const std::vector<Segment>& in,
                  const std::vector<Segment>& not_in);
    void CountSegments();

    const int device_;
    MemoryManager& memory_;
    Notices& notices_;
    Statistics statistics_;
    std::map<PoolId, Counts> private_reserved_;
    std::int64_t pooled_bytes_ = 0;  // of the blocks outside private pools
    std::size_t foreign_bytes_ = 0;
    std::size_t seen_reserved_ = 0;
    std::vector<Segment> chunks_;  // by address
};

}  // namespace drv_gpu_lib::pytorch
