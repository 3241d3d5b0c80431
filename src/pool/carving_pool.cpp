#include "src/pool/carving_pool.hpp"

#include <algorithm>
#include <optional>
#include <thread>

namespace drv_gpu_lib::detail {
namespace {

/// Advice and migration work on whole pages, so managed blocks never share one.
constexpr std::size_t GetGranule(MemoryType type) noexcept {
    return type == MemoryType::SVM || type == MemoryType::Unified ? 4 * kKiB : kMinAlignment;
}

/// How many holes are moved before the locks are let go, so that others wait only briefly.
constexpr std::size_t kHolesAtOnce = 64;
/// How many streams a miss may find busy before it stops asking them.
constexpr unsigned kMostBusyDonors = 8;
/// How many lanes and runs Regroup may look at for each range that a lane has received.
constexpr std::size_t kStepsPerRange = 8;
/// Fewer bytes of empty slabs than this are not worth a wait for the device.
constexpr std::size_t kLeastTrade = 16 * kMiB;

std::size_t SumSizes(const std::vector<Range>& ranges) noexcept {
    std::size_t bytes = 0;
    for (const Range& range : ranges) bytes += range.size;
    return bytes;
}

}  // namespace

struct CarvingPool::Miss {
    Lane& lane;
    const PoolRequest& request;
    std::size_t bytes;  ///< With the room to align it.
    std::size_t share;  ///< What the lane would like to get.
    Zone zone;

    [[nodiscard]] CarvedBlock Retry() const {
        return lane.Allocate(lane.GetStream()->GetKey(), request, /*pin=*/false,
                             /*caught_up=*/true);
    }
};

CarvingPool::CarvingPool(const PoolContext& context, LaneTable& lanes)
    : lanes_(context, lanes, GetGranule(context.type)),
      context_(context),
      source_(context, GetGranule(context.type)),
      commons_(context.GetFit()) {}

CarvedBlock CarvingPool::Allocate(Lane& lane, const PoolRequest& request,
                                  const BeforeGrowth& before_growth) {
    const std::size_t granule = GetGranule(context_.type);
    const std::size_t bytes =
        AlignUp(request.size, granule) + (std::max(request.alignment, granule) - granule);
    Miss miss{lane, request, bytes, bytes, GetZone(bytes)};
    lane.CatchUp(request.size);
    CarvedBlock block = miss.Retry();
    if (block.pointer == nullptr && lane.ReleaseFinished()) block = miss.Retry();
    if (block.pointer != nullptr) return block;

    miss.share = lane.NoteMiss(bytes);
    block = Reuse(miss);
    if (block.pointer == nullptr && (before_growth.fence(request.size) || WaitForBacklog(miss))) {
        block = miss.Retry();
        if (block.pointer == nullptr && lane.ReleaseFinished()) block = miss.Retry();
        if (block.pointer == nullptr) block = Reuse(miss);
    }
    if (block.pointer != nullptr || source_.IsTooLargeToCarve(bytes)) return block;
    if (context_.trades_slabs && miss.zone == Zone::Large) {
        before_growth.trade(source_.GetSlabSize(miss.zone, bytes));
        TakeFromCommons(miss);  // what the trade has gathered and not given back
    }
    if (NeedsScarceAddresses(miss)) {
        if (lane.GetStream()->KeepsFrees()) context_.device.FenceDevice();
        Gather();
        Release(bytes, miss.zone);
        TakeFromCommons(miss);
    }
    return GrowFor(miss);
}

/// Under a limit on addresses, reservations are too small for the pool to grow in place. So idle
/// memory goes back before another one is made, or a block that keeps growing would leave all of
/// its earlier sizes behind.
bool CarvingPool::NeedsScarceAddresses(const Miss& miss) {
    // The chunks of a MemoryPool may go only through its Residence.
    if (source_.HasSlabs() || context_.IsPrivate() || context_.ceiling.IsLifted() ||
        !AreAddressesLimited())
        return false;
    const std::lock_guard lock(mutex_);
    return !MakePlan(&miss.lane, miss.zone, miss.bytes, /*exact=*/true);
}

/// Finds room without the driver, from the cheapest place to the one that makes a stream wait.
CarvedBlock CarvingPool::Reuse(const Miss& miss) {
    const bool pressed = miss.request.pressed;
    CarvedBlock block;
    const auto fits = [&] { return (block = miss.Retry()).pointer != nullptr; };
    const auto from_lanes = [&](bool busy_too) {
        const Zone other = miss.zone == Zone::Small ? Zone::Large : Zone::Small;
        return TakeFromLanes(miss, miss.zone, busy_too) ||
               (pressed && TakeFromLanes(miss, other, busy_too));
    };
    if ((TakeFromCommons(miss) && fits()) || (from_lanes(/*busy_too=*/false) && fits()))
        return block;
    if (IsScattered(miss)) {
        Regroup();
        if (TakeFromCommons(miss) && fits()) return block;
    }

    // Under PyTorch, a wait that the program did not ask for could hold up a send that another rank
    // needs in order to finish the work that is waited for.
    const Timeline& stream = *miss.lane.GetStream();
    const bool may_wait =
        context_.IsOrderedOn(stream) &&
        (pressed ||
         (!stream.KeepsFrees() && IsBacklog(miss.lane.MeasureIdle(false).pending, miss.bytes))) &&
        !IsCapturing(stream);
    if (may_wait && miss.lane.FollowPending() && fits()) return block;
    if (may_wait && pressed && from_lanes(/*busy_too=*/true)) fits();
    return block;
}

/// Whether much of the pool is spare, though no lane has a piece that is enough. Ranges are cut as
/// they pass from lane to lane, and free neighbours in different lanes do not coalesce.
bool CarvingPool::IsScattered(const Miss& miss) {
    if (regroup_debt_.load(std::memory_order_relaxed) > 0) return false;
    const std::size_t others = MeasureSpareOfOthers(miss.lane);
    const std::size_t much = std::max(2 * miss.bytes, context_.reserved.Get() / 4);
    return others != 0 && others + miss.lane.MeasureSpare() >= much;
}

std::size_t CarvingPool::MeasureSpareOfOthers(const Lane& lane) {
    std::size_t bytes = 0;
    lanes_.ForEach([&](Lane& other) { bytes += &other == &lane ? 0 : other.MeasureSpare(); });
    return bytes;
}

/// Moves the spare blocks that may have such a neighbour to the commons. Those that are still in
/// use stay, since their own stream can reuse them at once.
void CarvingPool::Regroup() {
    std::size_t steps = 0;
    lanes_.ForEach([&](Lane& lane) {
        ++steps;
        lane.ReleaseFinished();
        if (lane.MeasureSpare() == 0) return;
        FenceSet fences;
        lane.CollectFences(fences, /*live_too=*/false);
        fences.Poll();
        std::uintptr_t cursor = 0;
        for (std::size_t seen = kHolesAtOnce; seen == kHolesAtOnce; steps += seen) {
            const std::lock_guard lock(mutex_);
            MakeRoomInTransit(2 * kHolesAtOnce);
            seen = lane.TakeSpareEnds(kHolesAtOnce, cursor, transit_);
        }
    });
    regroup_debt_ = static_cast<std::ptrdiff_t>(steps / kStepsPerRange);
}

/// Whether the host has run so far ahead of the device that waiting beats growing.
bool CarvingPool::IsBacklog(std::size_t pending_bytes, std::size_t request) const noexcept {
    return pending_bytes > std::max(context_.max_pending, 2 * request);
}

/// Keeps the backlog of memory that the host can touch bounded. Another live Stream bounds its own.
/// Those that have gone, or may have, can be any number, so theirs counts for everyone.
bool CarvingPool::WaitForBacklog(const Miss& miss) {
    const Timeline& stream = *miss.lane.GetStream();
    if (context_.IsOrderedOn(stream)) return false;
    std::size_t pending = 0;
    lanes_.ForEach([&](Lane& lane) { pending += lane.CollectBacklog(stream, nullptr); });
    if (!IsBacklog(pending, miss.bytes)) return false;
    FenceSet fences;
    lanes_.ForEach([&](Lane& lane) { lane.CollectBacklog(stream, &fences); });
    fences.Wait();
    return true;
}

CarvedBlock CarvingPool::GrowFor(const Miss& miss) {
    const StreamKey& stream = miss.lane.GetStream()->GetKey();
    PoolRequest thorough = miss.request;
    thorough.pressed = true;
    BlockCounter::Due due = 0;
    std::unique_lock lock(mutex_);

    // What is left of the last growth joins the next, whichever lane that was for.
    const std::uintptr_t end = grown_to_[static_cast<std::size_t>(miss.zone)];
    Lane* const last = end == 0 || source_.HasSlabs() ? nullptr : lanes_.FindOwner(end - 1);
    if (last != nullptr && last != &miss.lane) {
        MakeRoomInTransit();
        if (const std::optional<Range> rest = last->TakeSpareBefore(end))
            Deliver(*rest, &miss.lane);
    }
    // Other threads on the same stream may have made room meanwhile, or take the new room first.
    CarvedBlock block = miss.lane.AllocateQuietly(stream, miss.request, /*pin=*/false, due);
    if (block.pointer == nullptr) {
        do {
            Grow(&miss.lane, miss.zone, miss.bytes, miss.request.pressed);
            block = miss.lane.AllocateQuietly(stream, miss.request, /*pin=*/false, due);
            if (block.pointer == nullptr)
                block = miss.lane.AllocateQuietly(stream, thorough, /*pin=*/false, due);
        } while (block.pointer == nullptr);
        ++misses_;
    }
    lock.unlock();
    if (due != 0) miss.lane.Publish(due);
    return block;
}

bool CarvingPool::TakeFromCommons(const Miss& miss) {
    SettleTransit();
    const std::lock_guard lock(mutex_);
    if (commons_.GetFreeBytes() == 0) return false;
    const auto take = [&](NodeId id, std::size_t most) {
        Range range = commons_[id].GetRange();
        range.size = std::min(range.size, most);
        MakeRoomInTransit();
        commons_.Remove(id, range.begin, range.size);
        Deliver(range, &miss.lane);
    };
    if (const NodeId id = FindInCommons(miss.zone, miss.bytes, miss.request.pressed)) {
        take(id, miss.share);
        return true;
    }
    // No piece is enough by itself, but each may join the lane's own, or what it grows by.
    for (const NodeId id : commons_.ListFree()) {
        if (commons_[id].zone == miss.zone || miss.request.pressed) take(id, kUnlimited);
    }
    return true;
}

bool CarvingPool::TakeFromLanes(const Miss& miss, Zone zone, bool busy_too) {
    // A slab that is cut up among lanes is seldom found empty, so its holes move whole.
    const bool whole = context_.trades_slabs && zone == Zone::Large && miss.zone == zone;
    Lane::Demand demand{zone, miss.bytes, whole ? ChunkSource::kLargestRun : miss.share,
                        miss.request.pressed};
    unsigned busy = 0;
    const std::size_t first = next_donor_.load(std::memory_order_relaxed);
    for (std::size_t index = first; index != first + lanes_.GetCount(); ++index) {
        Lane& other = lanes_[index];
        if (&other == &miss.lane) continue;
        const bool may_ask = demand.pressed || busy < kMostBusyDonors;
        const bool had_pending = may_ask && other.ReleaseFinished();
        const std::optional<Lane::Offer> offer = other.FindSpare(demand, /*take=*/false);
        // Following the lane's own stream costs nothing.
        const bool own = offer && offer->fence.timeline == miss.lane.GetStream();
        const bool finished =
            offer && (offer->fence.Reached() || (!own && may_ask && offer->fence.Poll()));
        if (!finished) {
            if (!own && (offer || had_pending)) ++busy;
            if (!offer || (!own && !busy_too) || !miss.lane.Follow(offer->fence)) continue;
        }
        demand.followed = offer->fence;
        const std::lock_guard lock(mutex_);
        if (!Move(other, miss.lane, demand)) continue;
        next_donor_.store(index % lanes_.GetCount(), std::memory_order_relaxed);
        return true;
    }
    // The next miss asks others first.
    if (busy >= kMostBusyDonors) next_donor_.store(first + busy, std::memory_order_relaxed);
    return false;
}

NodeId CarvingPool::FindInCommons(Zone zone, std::size_t bytes, bool pressed) const noexcept {
    const NodeId id = commons_.Find(zone, bytes, /*thorough=*/true);
    return !pressed && context_.SavesHole(commons_[id].Size(), bytes) ? 0 : id;
}

bool CarvingPool::Move(Lane& from, Lane& to, const Lane::Demand& demand) {
    MakeRoomInTransit();
    const std::optional<Lane::Offer> offer = from.FindSpare(demand, /*take=*/true);
    if (!offer) return false;
    transit_.push_back(*offer);
    Place(offer->range, &to);
    transit_.pop_back();
    return true;
}

void CarvingPool::MakeRoomInTransit(std::size_t count) {
    if (transit_.capacity() < transit_.size() + count)
        transit_.reserve((2 * transit_.size()) + count);
}

/// Place, for a range that anyone may use. Transit has room for it, in case that fails.
void CarvingPool::Deliver(const Range& range, Lane* lane) {
    assert(transit_.size() < transit_.capacity());
    transit_.push_back({range, {}});
    Place(range, lane);
    transit_.pop_back();
}

/// Adds a range to a lane that may use it, or with null to the commons.
void CarvingPool::Place(const Range& range, Lane* lane) {
    const bool join_left = !source_.IsBoundary(range.begin);
    const bool join_right = !source_.IsBoundary(range.End());
    lanes_.SetOwner(range, lane);
    if (lane == nullptr) {
        commons_.Add(range, join_left, join_right, 0);
    } else {
        lane->Receive(range, join_left, join_right);
        regroup_debt_.fetch_sub(1, std::memory_order_relaxed);
    }
}

void CarvingPool::SettleTransit() {
    FenceSet fences;
    std::vector<Transit> arrived;  // so that their timelines go after the lock
    std::unique_lock lock(mutex_);
    if (transit_.empty()) return;
    for (const Transit& entry : transit_) fences.Add(entry.fence);
    lock.unlock();
    fences.Poll();
    lock.lock();
    const auto reached = std::partition(transit_.begin(), transit_.end(), [](const Transit& entry) {
        return !entry.fence.Reached();
    });
    arrived.reserve(static_cast<std::size_t>(transit_.end() - reached));
    for (auto count = transit_.end() - reached; count > 0; --count) {
        Place(transit_.back().range, nullptr);
        arrived.push_back(std::move(transit_.back()));
        transit_.pop_back();
    }
}

std::optional<ChunkSource::Plan> CarvingPool::MakePlan(Lane* lane, Zone zone, std::size_t bytes,
                                                       bool exact) {
    if (lane == nullptr) return source_.MakePlan(commons_, zone, bytes, exact);
    const auto make = [&](const ChunkSource::Vacancies& allowed) {
        return lane->Inspect([&](const Heap& heap, const BlockCounter& /*counter*/) {
            return source_.MakePlan(heap, zone, bytes, exact, allowed);
        });
    };
    if (zone == Zone::Small || !lane->GetStream()->KeepsFrees()) return make({});
    // Such a lane can seldom use its neighbour's holes, so each grows in addresses of its own.
    const auto is_ours = [&](std::uintptr_t begin) {
        const Lane* const before = lanes_.FindOwner(begin - 1);
        return before == nullptr || before == lane;
    };
    if (const std::optional<ChunkSource::Plan> plan = make(is_ours)) return plan;
    const std::optional<std::uintptr_t> half = source_.SplitLargestVacancy(zone, bytes);
    return half ? make([&](std::uintptr_t begin) { return begin == half; }) : make({});
}

/// Gives a lane, or with null the commons, a free block of `bytes` from the driver.
void CarvingPool::Grow(Lane* lane, Zone zone, std::size_t bytes, bool exact) {
    std::optional<ChunkSource::Plan> plan = MakePlan(lane, zone, bytes, exact);
    while (!plan) {
        source_.Extend(
            zone, bytes,
            context_.IsPrivate() ? std::optional(context_.reserved.Get()) : std::nullopt);
        plan = MakePlan(lane, zone, bytes, exact);
    }
    MakeRoomInTransit();
    const Range range = source_.Grow(*plan);
    grown_to_[static_cast<std::size_t>(zone)] = range.End();
    Deliver(range, lane);
}

void CarvingPool::Reserve(std::size_t bytes, Zone zone) {
    if (bytes > ChunkSource::kLargestRun) throw OverBudget();
    const std::lock_guard lock(mutex_);
    Grow(nullptr, zone, AlignUp(bytes, GetGranule(context_.type)), /*exact=*/true);
}

void CarvingPool::Gather() {
    lanes_.ForEach([&](Lane& lane) {
        lane.ReleaseFinished();
        lane.TryUnbind(std::chrono::steady_clock::duration::max());
        std::uintptr_t cursor = 0;
        for (bool more = true; more;) {
            std::unique_lock lock(mutex_);
            MakeRoomInTransit(kHolesAtOnce);
            more = lane.TakeHoles(source_.GetLeastChunk(), kHolesAtOnce, cursor, transit_);
            lock.unlock();
            if (more) std::this_thread::yield();
        }
    });
    SettleTransit();
}

void CarvingPool::CollectFences(FenceSet& fences, bool live_too) {
    const std::lock_guard lock(mutex_);
    for (const Transit& entry : transit_) fences.Add(entry.fence);
    lanes_.ForEach([&](Lane& lane) { lane.CollectFences(fences, live_too); });
}

std::size_t CarvingPool::Release(std::size_t wanted, std::optional<Zone> only) {
    std::unique_lock lock(mutex_);
    return source_.Release(commons_, lock, wanted, only);
}

std::size_t CarvingPool::ReleaseEmptySlabs(Lane& lane, const Trade& trade) {
    // The parts of a slab may be in several lanes, and only come together in the commons.
    if (MeasureSpareOfOthers(lane) >= kLeastTrade) Regroup();
    SettleTransit();
    std::unique_lock lock(mutex_);
    if (FindInCommons(Zone::Large, trade.request, /*pressed=*/false) != 0) return 0;
    const std::vector<Range> own =
        lane.Inspect([&](const Heap& heap, const BlockCounter& /*counter*/) {
            return source_.ListEmptySlabs(heap, trade.request);
        });
    std::size_t gathered = SumSizes(source_.ListEmptySlabs(commons_, trade.request));
    lock.unlock();
    if (gathered + SumSizes(own) < kLeastTrade) return 0;
    // If there is no wait, or it is refused, only the slabs whose work is done go.
    if (gathered < trade.wanted && IsBacklog(SumSizes(own), trade.request) &&
        !lane.GetStream()->IsWholeDevice())
        static_cast<void>(Fence::After(lane.GetStream()).Wait());
    lock.lock();
    for (auto slab = own.begin(); slab != own.end() && gathered < trade.wanted; ++slab) {
        MakeRoomInTransit();
        if (!lane.TakeIfFinished(*slab)) continue;
        Deliver(*slab, nullptr);
        gathered += slab->size;
    }
    lock.unlock();
    return Release(trade.wanted, Zone::Large);
}

void CarvingPool::MeasureIdle(IdleMemory& idle, bool largest_too) {
    const std::lock_guard lock(mutex_);
    idle.Add({commons_.GetFreeBytes(), 0, largest_too ? commons_.GetLargestFree() : 0});
    for (const Transit& entry : transit_) idle.pending_bytes += entry.range.size;
    lanes_.ForEach([&](Lane& lane) { idle.Add(lane.MeasureIdle(largest_too)); });
}

void CarvingPool::ForEachChunk(const ChunkVisitor& visit) {
    const std::lock_guard lock(mutex_);
    source_.ForEachChunk(visit);
}

void CarvingPool::ForEachLive(const LiveVisitor& visit) {
    lanes_.ForEach([&](Lane& lane) {
        lane.Inspect([&](const Heap& heap, const BlockCounter& counter) {
            if (counter.GetAccount().live_count == 0) return;
            heap.ForEachBlock([&](const Node& node) {
                if (!node.IsLive()) return;
                visit({reinterpret_cast<void*>(node.Address()), node.Size() - node.live.padding,
                       context_.type, node.state, counter.GetTag(node.live.label)});
            });
        });
    });
}

}  // namespace drv_gpu_lib::detail
