#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "DrvGPU/detail/order/timeline.hpp"
#include "DrvGPU/detail/pool/heap.hpp"

namespace drv_gpu_lib::detail {

/// The blocks of a heap that wait for the device fence, oldest first, linked through their records.
class UnfencedFrees {
public:
    [[nodiscard]] bool IsEmpty() const noexcept { return first_ == 0; }
    [[nodiscard]] std::size_t GetBytes() const noexcept { return bytes_; }
    [[nodiscard]] Ticket GetNewestTicket() const noexcept { return newest_; }

    /// Whether an allocation of `request` bytes should not leave them waiting. Large blocks that
    /// were placed around waiting ones would leave holes, and those add up to a sixth of the pool.
    [[nodiscard]] bool IsFull(std::size_t most_bytes, std::size_t request) const noexcept {
        return count_ >= kMostBlocks || bytes_ > most_bytes || (request > kMiB && large_ != 0);
    }

    void Push(Heap& heap, NodeId id, Ticket ticket) noexcept {
        newest_ = std::max(newest_, ticket);
        heap[id].waiting = {0, static_cast<std::uint32_t>(newest_)};
        (first_ == 0 ? first_ : heap[last_].waiting.next) = id;
        last_ = id;
        ++count_;
        large_ += GetZone(heap[id].Size()) == Zone::Large ? 1U : 0U;
        bytes_ += heap[id].Size();
    }

    /// Takes out the oldest block if `device` has reached its ticket, and else gives 0.
    [[nodiscard]] NodeId PopReached(const Heap& heap, const Timeline& device) noexcept {
        const Node& oldest = heap[first_];
        const std::uint32_t age = static_cast<std::uint32_t>(newest_) - oldest.waiting.ticket;
        if (first_ == 0 || !device.Reached(newest_ - age)) return 0;
        --count_;
        large_ -= GetZone(oldest.Size()) == Zone::Large ? 1U : 0U;
        bytes_ -= oldest.Size();
        return std::exchange(first_, oldest.waiting.next);
    }

private:
    /// A fence for this many frees adds a few nanoseconds to each.
    static constexpr std::uint32_t kMostBlocks = 1024;

    NodeId first_ = 0;
    NodeId last_ = 0;
    std::uint32_t count_ = 0;
    std::uint32_t large_ = 0;
    std::size_t bytes_ = 0;
    Ticket newest_ = 0;
};

}  // namespace drv_gpu_lib::detail
