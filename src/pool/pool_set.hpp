#pragma once

#include <array>
#include <memory>

#include "DrvGPU/detail/order/memory_holder.hpp"
#include "src/pool/type_pool.hpp"

namespace drv_gpu_lib::detail {

/// The pools of all memory types of one manager, and their common counters.
class PoolSet {
public:
    using Options = std::array<TypePoolOptions, kMemoryTypes.size()>;

    /// The first three are the manager's. Pools that outlive it, for a graph, are only destroyed.
    /// `trace` may be null.
    PoolSet(DeviceContext& device, const IMemoryHolder& manager, LaneTables& lanes,
            const Options& options, IBlockTrace* trace);

    [[nodiscard]] TypePool& operator[](MemoryType type) noexcept { return *pools_[IndexOf(type)]; }
    [[nodiscard]] const auto& GetAll() noexcept { return pools_; }
    [[nodiscard]] UsageLedger& GetLedger() noexcept { return ledger_; }
    [[nodiscard]] Gauge& GetReserved() noexcept { return reserved_; }

    /// Allocates for the stream of a pinned lane of that type. If the pool is out of room it tries
    /// each remedy in turn, the cheapest first, and throws OutOfMemory when none helps.
    [[nodiscard]] PoolBlock Allocate(MemoryType type, Lane& lane, PoolRequest request);
    /// Gets `bytes` from the driver as one free block, with the same remedies.
    void Reserve(MemoryType type, std::size_t bytes);

    /// `likely` is a lane to try first, or null.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order, Lane* likely);

    /// Gives all idle memory back to the driver.
    void ReleaseIdle(Patience patience);

private:
    struct Attempts;

    bool Relieve(Attempts& attempts);
    /// For when the driver has refused: others may hold the same physical memory.
    template <typename Retry>
    bool RelieveDevice(Retry retry);

    DeviceContext& device_;
    const IMemoryHolder& manager_;
    UsageLedger ledger_;
    Gauge reserved_;
    std::array<std::unique_ptr<TypePool>, kMemoryTypes.size()> pools_;
};

}  // namespace drv_gpu_lib::detail
