#include "src/pool/pool_set.hpp"

#include <string>
#include <thread>

#include "src/order/neighbours.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr unsigned kMostRounds = 64;

/// Enough to tell whether other threads have allocated, freed or trimmed.
struct Activity {
    Usage usage;
    std::size_t releases = 0;

    [[nodiscard]] bool IsSameAs(const Activity& other) const noexcept {
        return usage.total_count == other.usage.total_count &&
               usage.live_count == other.usage.live_count && releases == other.releases;
    }
};

}  // namespace

struct PoolSet::Attempts {
    TypePool& pool;
    Lane& lane;
    const PoolRequest& request;
    PoolBlock block{};
    std::string reason{};
    bool driver_refused = false;

    bool Try(bool whole = false) {
        try {
            block = whole ? pool.AllocateWhole(lane, request) : pool.Allocate(lane, request);
            return true;
        } catch (const OutOfMemory& error) {
            driver_refused = dynamic_cast<const OverBudget*>(&error) == nullptr;
            reason = error.what();
            return false;
        }
    }
};

PoolSet::PoolSet(DeviceContext& device, const IMemoryHolder& manager, LaneTables& lanes,
                 const Options& options, IBlockTrace* trace)
    : device_(device), manager_(manager), ledger_(trace) {
    for (std::size_t i = 0; i < pools_.size(); ++i) {
        pools_[i] = std::make_unique<TypePool>(device, kMemoryTypes[i], options[i], lanes[i],
                                               ledger_, reserved_);
    }
}

PoolBlock PoolSet::Allocate(MemoryType type, Lane& lane, PoolRequest request) {
    TypePool& pool = (*this)[type];
    Attempts attempts{pool, lane, request};
    if (attempts.Try()) return attempts.block;
    request.pressed = true;
    const auto get_activity = [&] {
        return Activity{ledger_.GetTotals().by_type[IndexOf(type)],
                        pool.GetBudget().GetReleaseCount()};
    };
    // Other threads may take the room that this one makes, or be making room themselves.
    for (unsigned round = 0; round < kMostRounds; ++round) {
        const Activity before = get_activity();
        if (Relieve(attempts)) return attempts.block;
        const Activity after = get_activity();
        const bool quiet = before.IsSameAs(after) && !pool.GetBudget().IsReleasing();
        const bool full = SaturatingAdd(std::min(before.usage.live_bytes, after.usage.live_bytes),
                                        request.size) > pool.GetBudget().GetLimit();
        if (quiet || full) break;
        std::this_thread::yield();
    }
    throw OutOfMemory(attempts.reason);
}

bool PoolSet::Relieve(Attempts& attempts) {
    TypePool& pool = attempts.pool;
    if (attempts.Try()) return true;  // now willing to wait on the device for a busy block
    // This call names its stream, so its own frees need no wait for the whole device.
    if (attempts.lane.GetStream()->IsTransient()) attempts.lane.GetStream()->Seal();
    for (const Patience patience : {Patience::None, Patience::ForStreams}) {
        pool.Reclaim(patience);
        if (attempts.Try()) return true;
    }
    const std::size_t needed = AlignUp(attempts.request.size, 2 * kMiB);
    const std::size_t room = attempts.driver_refused ? 0 : pool.GetBudget().GetRoom();
    for (const std::size_t wanted : {needed - std::min(needed - 1, room), kUnlimited}) {
        pool.Reclaim(Patience::ForStreams);
        pool.Release(wanted);
        if (attempts.Try()) return true;
    }
    pool.Reclaim(Patience::ForDevice);
    pool.Release(kUnlimited);
    if (attempts.Try()) return true;
    if (attempts.driver_refused && RelieveDevice([&] { return attempts.Try(); })) return true;
    pool.Reclaim(Patience::ForStreams);
    pool.Release(kUnlimited);
    return pool.Carves(attempts.request.flags) && attempts.Try(/*whole=*/true);
}

template <typename Retry>
bool PoolSet::RelieveDevice(Retry retry) {
    ReleaseIdle(Patience::ForDevice);
    device_.AwaitUnpooledFrees();
    if (retry()) return true;
    const Neighbours neighbours(device_.GetBackend(), &manager_);
    for (const bool wait : {false, true}) {
        neighbours.ReleaseIdle(wait);
        if (retry()) return true;
    }
    return false;
}

void PoolSet::Reserve(MemoryType type, std::size_t bytes) {
    std::string reason;
    const auto reserve = [&] {
        try {
            (*this)[type].Reserve(bytes, GetZone(bytes));
            return true;
        } catch (const OverBudget&) {
            throw;
        } catch (const OutOfMemory& error) {
            reason = error.what();
            return false;
        }
    };
    if (!reserve() && !RelieveDevice(reserve)) throw OutOfMemory(reason);
}

FreeResult PoolSet::Free(const void* pointer, const FreeOrder& order, Lane* likely) {
    FreeResult result = likely != nullptr ? likely->Free(pointer, order) : FreeResult::Unknown;
    for (const std::unique_ptr<TypePool>& pool : pools_) {
        if (result != FreeResult::Unknown) break;
        Lane* const lane =
            pool->Carves() ? pool->GetLanes().FindOwner(reinterpret_cast<std::uintptr_t>(pointer))
                           : nullptr;
        if (lane != nullptr && lane != likely) result = lane->Free(pointer, order);
        if (result == FreeResult::Unknown) result = pool->GetCache().Free(pointer, order);
    }
    return result;
}

void PoolSet::ReleaseIdle(Patience patience) {
    for (const std::unique_ptr<TypePool>& pool : pools_) {
        pool->Reclaim(patience);
        pool->Release(kUnlimited);
    }
}

}  // namespace drv_gpu_lib::detail
