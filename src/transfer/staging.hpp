#pragma once

#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/transfer/engine.hpp"

namespace drv_gpu_lib::detail {

/// What the engine keeps for one backend: its slots and its counters.
class Staging final : public IStaging {
public:
    struct Slot {
        Allocation memory;
        Fence fence;           ///< After this the slot is free.
        std::size_t used = 0;  ///< Until then, its first bytes that are not.
    };

    /// The slots of one type of memory.
    struct Stock {
        std::list<Slot> idle;  // the most recently used first
        std::atomic<std::size_t> bytes{0};
    };

    /// Slots for one copy. They return to the pool, to be free when the stream gets there.
    class Lease {
    public:
        /// As many slots as hold `bytes` and can be had without waiting; perhaps none. They are
        /// Shared memory, or Device memory for a kernel that cannot reach that.
        Lease(const Channel& channel, std::size_t bytes, MemoryType type = MemoryType::Shared);
        Lease(const Lease&) = delete;
        Lease& operator=(const Lease&) = delete;
        ~Lease();

        [[nodiscard]] std::size_t GetSlotBytes() const noexcept { return slot_bytes_; }
        /// The start of the room in each slot.
        [[nodiscard]] const std::vector<Region>& GetRegions() const noexcept { return regions_; }
        /// The stream is done with the slots already.
        void MarkFinished() noexcept { finished_ = true; }

    private:
        void Gather(std::size_t bytes);

        const Channel& channel_;
        Staging& staging_;
        MemoryType type_;
        Stock& stock_;
        std::size_t slot_bytes_ = Staging::GetSlotBytes();
        bool finished_ = false;
        std::list<Slot> slots_;
        std::vector<Region> regions_;
    };

    explicit Staging(DeviceContext& device) noexcept : device_(device) {}
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;
    ~Staging() override;

    [[nodiscard]] static Staging& Of(IBackend& backend);
    /// As the options have it now.
    [[nodiscard]] static std::size_t GetSlotBytes();

    void Count(Route route, std::size_t bytes) noexcept {
        copied_[static_cast<std::size_t>(route)].fetch_add(bytes, std::memory_order_relaxed);
    }
    void CountForKernel(std::size_t bytes) noexcept {
        kernel_bytes_.fetch_add(bytes, std::memory_order_relaxed);
    }
    [[nodiscard]] TransferStatistics GetStatistics();
    void Release() noexcept override;

private:
    void Release(Stock& stock) noexcept;

    DeviceContext& device_;
    std::mutex mutex_;
    Stock pinned_;
    Stock on_device_;
    std::atomic<std::size_t> kernel_bytes_{0};
    std::array<std::atomic<std::size_t>, kRoutes.size()> copied_{};
};

}  // namespace drv_gpu_lib::detail
