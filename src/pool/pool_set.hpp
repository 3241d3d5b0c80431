#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "DrvGPU/detail/order/memory_holder.hpp"
#include "src/pool/pool_group.hpp"
#include "src/pool/retention.hpp"

namespace drv_gpu_lib::detail {

/// All pools of one manager, those of its MemoryPools included, and their budgets and counters.
class PoolSet : public std::enable_shared_from_this<PoolSet> {
public:
    /// The first two are the manager's. Pools that outlive it, for a graph, are only destroyed.
    /// `trace` may be null.
    PoolSet(DeviceContext& device, const IMemoryHolder& manager, const PoolOptions& options,
            ITrace* trace, bool checking);

    [[nodiscard]] PoolGroup& GetMain() const noexcept { return *groups_.Get(0); }
    [[nodiscard]] Budget& GetBudget(MemoryType type) noexcept { return *budgets_[IndexOf(type)]; }
    [[nodiscard]] UsageLedger& GetLedger() noexcept { return home_.ledger; }
    [[nodiscard]] Gauge& GetReserved() noexcept { return reserved_; }
    [[nodiscard]] Retention& GetRetention() noexcept { return retention_; }
    /// How many of the references to this are held by graphs that were allocated in.
    [[nodiscard]] std::size_t CountGraphHolds() const noexcept { return graph_holds_; }

    /// Every group that is not vacant, the manager's own first.
    template <typename Visit>
    void ForEachGroup(Visit visit) const {
        for (std::size_t i = 0; i < count_; ++i) {
            PoolGroup& group = *groups_.Get(i);
            if (group.GetState() != PoolGroup::State::Vacant) visit(group);
        }
    }
    template <typename Visit>
    void ForEachPool(Visit visit) const {
        ForEachGroup([&](PoolGroup& group) {
            for (const std::unique_ptr<TypePool>& pool : group.GetAll()) visit(*pool);
        });
    }

    /// Those of vacant groups too, which an empty buffer may have pinned.
    template <typename Visit>
    void ForEachLane(Visit visit) const {
        for (std::size_t i = 0; i < count_; ++i) {
            for (const std::unique_ptr<TypePool>& pool : groups_.Get(i)->GetAll())
                pool->GetLanes().ForEach(visit);
        }
    }

    /// For a new MemoryPool. An empty name gets a number.
    [[nodiscard]] PoolGroup& OpenGroup(std::string name, bool graphs_share_memory);
    void CloseGroup(PoolGroup& group) noexcept;

    /// Allocates for the stream of a pinned lane of that pool. If it is out of room it tries each
    /// remedy in turn, the cheapest first, and throws OutOfMemory when none helps.
    [[nodiscard]] PoolBlock Allocate(TypePool& pool, Lane& lane, PoolRequest request);
    /// Runs `attempt`, which takes memory of `type` from the driver, all or nothing, with those
    /// remedies that give memory back.
    void WithRoom(MemoryType type, const std::function<void()>& attempt);
    /// Gets `bytes` from the driver as one free block.
    void Reserve(TypePool& pool, std::size_t bytes);

    /// `first` and `likely`, which may be null, are where to look first.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order, PoolGroup& first,
                                  Lane* likely);

    /// The group that has a live block of OwnBlocks at `pointer`, or null.
    [[nodiscard]] PoolGroup* FindOwnBlock(const void* pointer) const;

    // These three cover every group.
    void Reclaim(MemoryType type, Patience patience) const;
    // NOLINTNEXTLINE(modernize-use-nodiscard): most callers have no use for the count.
    std::size_t Release(MemoryType type, std::size_t wanted) const;
    [[nodiscard]] IdleMemory MeasureIdle(MemoryType type, bool largest_too) const;
    /// How many requests needed memory from the driver.
    [[nodiscard]] std::size_t CountMisses(MemoryType type) const noexcept;
    /// Gives all idle memory back to the driver.
    void ReleaseIdle(Patience patience);
    /// For an idle device: gives back the idle Device memory above a 16th of the device, unless it
    /// was reserved or a loop is reusing it.
    void ReleaseExcess();

    /// Gives back what no later request can use, without waiting: freed blocks that are not to be
    /// recycled, and the memory of graphs that have gone.
    void Tidy() noexcept;
    /// The same for what has been freed in closed groups. It looks at `most` groups, in turn.
    void TidyClosed(std::size_t most = kUnlimited) noexcept;
    /// What a frequent call looks at, since any number of groups may be closed.
    static constexpr std::size_t kFewGroups = 8;

private:
    struct Attempts;
    bool Relieve(Attempts& attempts);
    /// For when the driver has refused: others may hold the same physical memory.
    template <typename Retry>
    bool RelieveDevice(Retry retry);
    PoolGroup& AddGroup(bool is_private);
    void Drain(PoolGroup& group);

    const IMemoryHolder& manager_;
    const PoolOptions options_;
    PoolHome home_;
    Gauge reserved_;
    Budgets budgets_;
    Retention retention_;
    std::atomic<std::size_t> graph_holds_{0};

    AtomicArray<PoolGroup*> groups_;
    std::atomic<std::size_t> count_{0};
    std::atomic<std::size_t> closed_count_{0};
    std::atomic<std::size_t> next_to_tidy_{0};
    std::mutex mutex_;  // for opening a group, and for vacating one
    std::vector<std::unique_ptr<PoolGroup>> owned_;
    std::vector<PoolGroup*> vacant_;  // with room for all
    std::size_t opened_ = 0;
};

}  // namespace drv_gpu_lib::detail
