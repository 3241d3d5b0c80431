// PoolSet: what it tries when memory runs out.

#include <string>
#include <thread>

#include "src/order/neighbours.hpp"
#include "src/pool/pool_set.hpp"
#include "src/system/profiler.hpp"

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

template <typename Attempt>
bool TryForRoom(const Attempt& attempt, std::string& reason, bool& driver_refused) {
    try {
        attempt();
        return true;
    } catch (const OutOfMemory& error) {
        driver_refused = dynamic_cast<const OverBudget*>(&error) == nullptr;
        reason = error.what();
        return false;
    }
}

}  // namespace

struct PoolSet::Attempts {
    TypePool& pool;
    Lane& lane;
    const PoolRequest& request;
    PoolBlock block{};
    std::string reason{};
    bool driver_refused = false;

    bool Try(bool whole = false) {
        return TryForRoom(
            [&] {
                block = whole ? pool.AllocateWhole(lane, request) : pool.Allocate(lane, request);
            },
            reason, driver_refused);
    }
};

PoolBlock PoolSet::Allocate(TypePool& pool, Lane& lane, PoolRequest request) {
    const MemoryType type = pool.GetContext().type;
    Attempts attempts{pool, lane, request};
    if (attempts.Try()) return attempts.block;
    request.pressed = true;
    const auto get_activity = [&] {
        return Activity{home_.ledger.GetTotals().by_type[IndexOf(type)],
                        pool.GetBudget().GetReleaseCount()};
    };
    // Other threads may take the room that this one makes, or be making room themselves.
    for (unsigned round = 0; round < kMostRounds; ++round) {
        const Activity before = get_activity();
        if (Relieve(attempts)) return attempts.block;
        const Activity after = get_activity();
        const bool quiet = before.IsSameAs(after) && !pool.GetBudget().IsReleasing();
        // The blocks of a suspended pool are live, and take none of the budget.
        std::size_t live = std::min(before.usage.live_bytes, after.usage.live_bytes);
        ForEachGroup([&](PoolGroup& group) {
            if (type == MemoryType::Device)
                live -= std::min(live, group.GetResidence().GetSuspendedBytes());
        });
        const bool full = SaturatingAdd(live, request.size) > pool.GetBudget().GetLimit();
        if (quiet || full) break;
        std::this_thread::yield();
    }
    throw OutOfMemory(attempts.reason);
}

bool PoolSet::Relieve(Attempts& attempts) {
    TypePool& pool = attempts.pool;
    const MemoryType type = pool.GetContext().type;
    if (attempts.Try()) return true;  // now willing to wait on the device for a busy block
    const ProfilerRange relieving("make room");
    // This call names its stream, so its own frees need no wait for the whole device.
    if (attempts.lane.GetStream()->IsTransient()) attempts.lane.GetStream()->Seal();
    for (const Patience patience : {Patience::None, Patience::ForStreams}) {
        pool.Reclaim(patience);
        if (attempts.Try()) return true;
    }
    const std::size_t needed = AlignUp(attempts.request.size, 2 * kMiB);
    const std::size_t room = attempts.driver_refused ? 0 : pool.GetBudget().GetRoom();
    for (const std::size_t wanted : {needed - std::min(needed - 1, room), kUnlimited}) {
        Reclaim(type, Patience::ForStreams);
        Release(type, wanted);
        if (attempts.Try()) return true;
    }
    Reclaim(type, Patience::ForDevice);
    Release(type, kUnlimited);
    if (attempts.Try()) return true;
    if (attempts.driver_refused && RelieveDevice([&] { return attempts.Try(); })) return true;
    Reclaim(type, Patience::ForStreams);
    Release(type, kUnlimited);
    // A block outside the pages would keep a MemoryPool from being suspended.
    const bool pages_only = pool.GetContext().IsPrivate() && pool.HasPages();
    return !pages_only && pool.Carves(attempts.request.flags) && attempts.Try(/*whole=*/true);
}

template <typename Retry>
bool PoolSet::RelieveDevice(Retry retry) {
    ReleaseIdle(Patience::ForDevice);
    home_.device.ReleaseStaging();
    home_.device.AwaitUnpooledFrees();
    if (retry()) return true;
    const Neighbours neighbours(home_.device.GetBackend(), &manager_);
    for (const bool wait : {false, true}) {
        neighbours.ReleaseIdle(wait);
        if (retry()) return true;
    }
    return false;
}

void PoolSet::WithRoom(MemoryType type, const std::function<void()>& attempt) {
    std::string reason;
    bool driver_refused = false;
    const auto retry = [&] { return TryForRoom(attempt, reason, driver_refused); };
    if (retry()) return;
    for (const Patience patience : {Patience::None, Patience::ForStreams, Patience::ForDevice}) {
        Reclaim(type, patience);
        if (Release(type, kUnlimited) != 0 && retry()) return;
    }
    if (!(driver_refused ? RelieveDevice(retry) : retry())) throw OutOfMemory(reason);
}

void PoolSet::Reserve(TypePool& pool, std::size_t bytes) {
    std::string reason;
    const auto reserve = [&] {
        try {
            pool.Reserve(bytes, GetZone(bytes));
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

}  // namespace drv_gpu_lib::detail
