#pragma once

#include <map>
#include <memory>
#include <vector>

#include "python/torch/private_heap.hpp"

namespace drv_gpu_lib::pytorch {

/// One device's figures and segments, as PyTorch reports them. Not thread-safe.
class Ledger {
public:
    Ledger(int device, MemoryManager& memory, const Listener& listener) noexcept
        : device_(device), memory_(memory), listener_(listener) {}

    [[nodiscard]] Statistics& GetStatistics() noexcept { return statistics_; }
    void Clear(Reset what) noexcept;

    /// `action` is Allocate or Free.
    Change Note(Action action, const BlockInfo& block, PoolId pool);

    /// Whether the manager has grown or shrunk since the last Update, for us or for others.
    [[nodiscard]] bool IsStale() const noexcept {
        return detail::GetState(memory_).GetReservedBytes(MemoryType::Device) != seen_reserved_;
    }
    /// Learns what is reserved now, and tells the listener what has changed.
    void Update(const std::vector<std::shared_ptr<PrivateHeap>>& heaps);
    /// With no blocks.
    [[nodiscard]] std::vector<Segment> ListSegments() const;

private:
    void Announce(Action action, const std::vector<Segment>& in,
                  const std::vector<Segment>& not_in);

    const int device_;
    MemoryManager& memory_;
    const Listener& listener_;
    Statistics statistics_;
    std::size_t seen_reserved_ = 0;
    std::vector<Segment> chunks_;  // by address
};

}  // namespace drv_gpu_lib::pytorch
