#include "src/pool/pool_set.hpp"

#include <utility>

#include "src/system/keep_together.hpp"
#include "src/system/profiler.hpp"

namespace drv_gpu_lib::detail {

PoolSet::PoolSet(DeviceContext& device, const IMemoryHolder& manager, const PoolOptions& options,
                 ITrace* trace, bool checking)
    : manager_(manager), options_(options), home_(device, trace, checking) {
    for (std::size_t i = 0; i < budgets_.size(); ++i) {
        budgets_[i] = std::make_unique<Budget>(options[i].limit, reserved_);
    }
    home_.keep_for_graph = [this](Timeline& stream, std::shared_ptr<void> object) {
        ++graph_holds_;
        std::shared_ptr<void> hold(
            nullptr, [self = shared_from_this()](void* /*nothing*/) { --self->graph_holds_; });
        home_.device.KeepForGraph(stream, KeepTogether(std::move(hold), std::move(object)));
    };
    AddGroup(/*is_private=*/false);
}

PoolGroup& PoolSet::AddGroup(bool is_private) {
    auto fresh = std::make_unique<PoolGroup>(home_, options_, budgets_, is_private);
    if (vacant_.capacity() <= owned_.size()) vacant_.reserve((2 * owned_.size()) + 1);
    groups_.Set(owned_.size(), fresh.get());
    owned_.push_back(std::move(fresh));
    count_ = owned_.size();
    return *owned_.back();
}

PoolGroup& PoolSet::OpenGroup(std::string name, bool graphs_share_memory) {
    TidyClosed(kFewGroups);
    const std::lock_guard lock(mutex_);
    if (name.empty()) name = "pool " + std::to_string(opened_ + 1);
    if (vacant_.empty()) vacant_.push_back(&AddGroup(/*is_private=*/true));
    PoolGroup& group = *vacant_.back();
    vacant_.pop_back();
    ++opened_;
    home_.ledger.OpenPool(group.GetTally(), std::move(name));
    for (const std::unique_ptr<TypePool>& pool : group.GetAll()) {
        pool->GetReserved().ResetPeak();
        pool->ForgetPromise();
    }
    group.graphs_share_memory = graphs_share_memory;
    group.UpdateFront();
    group.GetState() = PoolGroup::State::Open;
    return group;
}

void PoolSet::CloseGroup(PoolGroup& group) noexcept {
    ++closed_count_;
    group.GetState() = PoolGroup::State::Closed;
    // What cannot go now goes at a later TidyClosed.
    Succeeds([&] {
        // Blocks that are freed after their pool's end have no allocation left to call the fence.
        if (closed_count_ > kFewGroups && closed_count_ % kFewGroups == 0)
            home_.device.FenceDevice();
        group.FenceIfAnyWaits();
        Drain(group);
    });
}

void PoolSet::Drain(PoolGroup& group) {
    group.GetResidence().Dissolve();
    for (const MemoryType type : kMemoryTypes) {
        group[type].Reclaim(Patience::None);
        group.Release(type, kUnlimited);
    }
    const std::lock_guard lock(mutex_);
    if (group.GetState() != PoolGroup::State::Closed || !group.IsEmpty()) return;
    group.GetState() = PoolGroup::State::Vacant;
    --closed_count_;
    vacant_.push_back(&group);
}

void PoolSet::TidyClosed(std::size_t most) noexcept {
    if (closed_count_ == 0) return;
    Succeeds([&] {  // If the driver fails, the memory goes at a later call.
        const std::size_t count = count_;
        const std::size_t turns = std::min(most, count);
        const std::size_t first = next_to_tidy_.fetch_add(turns);
        for (std::size_t turn = 0; turn < turns; ++turn) {
            PoolGroup& group = *groups_.Get((first + turn) % count);
            if (group.GetState() == PoolGroup::State::Closed) Drain(group);
        }
    });
}

void PoolSet::Tidy() noexcept {
    if (!home_.untidy.load(std::memory_order_relaxed)) return;
    const bool tried = Succeeds([&] {
        if (!home_.untidy.exchange(false)) return;
        for (const MemoryType type : kMemoryTypes) Release(type, 0);
    });
    if (!tried) home_.untidy = true;
}

FreeResult PoolSet::Free(const void* pointer, const FreeOrder& order, PoolGroup& first,
                         Lane* likely) {
    FreeResult result = likely != nullptr ? likely->Free(pointer, order) : FreeResult::Unknown;
    if (result != FreeResult::Unknown) return result;
    result = first.Free(pointer, order, likely);
    if (result == FreeResult::Unknown) {
        ForEachGroup([&](PoolGroup& group) {
            if (result == FreeResult::Unknown && &group != &first)
                result = group.Free(pointer, order, likely);
        });
    }
    Tidy();
    return result;
}

PoolGroup* PoolSet::FindOwnBlock(const void* pointer) const {
    PoolGroup* found = nullptr;
    ForEachPool([&](TypePool& pool) {
        if (pool.GetOwnBlocks().FindStream(pointer)) found = &pool.GetContext().group;
    });
    return found;
}

void PoolSet::Reclaim(MemoryType type, Patience patience) const {
    ForEachGroup([&](PoolGroup& group) { group[type].Reclaim(patience); });
}

std::size_t PoolSet::Release(MemoryType type, std::size_t wanted) const {
    std::size_t released = 0;
    ForEachGroup([&](PoolGroup& group) {
        released += group.Release(type, wanted - std::min(wanted, released));
    });
    return released;
}

IdleMemory PoolSet::MeasureIdle(MemoryType type, bool largest_too) const {
    IdleMemory all;
    ForEachGroup([&](PoolGroup& group) {
        const IdleMemory idle = group.MeasureIdle(type, largest_too);
        all.Add({idle.free_bytes, idle.pending_bytes, idle.largest_block});
        all.graph_bytes += idle.graph_bytes;
    });
    return all;
}

std::size_t PoolSet::CountMisses(MemoryType type) const noexcept {
    std::size_t misses = 0;
    for (std::size_t i = 0; i < count_; ++i) misses += (*groups_.Get(i))[type].GetMisses();
    return misses;
}

void PoolSet::ReleaseIdle(Patience patience) {
    for (const MemoryType type : kMemoryTypes) {
        Reclaim(type, patience);
        Release(type, kUnlimited);
    }
    TidyClosed();
}

void PoolSet::ReleaseExcess() {
    constexpr MemoryType kType = MemoryType::Device;
    const std::size_t keep =
        OrUnlimited(home_.device.GetBackend().GetDeviceInfo().total_memory) / 16;
    const Gauge& reserved = GetBudget(kType).GetReserved();
    if (reserved.Get() <= keep) return;
    const auto measure_spare = [](PoolGroup& group) {
        return group.MeasureIdle(kType, /*largest_too=*/false)
            .GetExcess(group[kType].GetPromised());
    };
    std::size_t spare = 0;
    ForEachGroup([&](PoolGroup& group) { spare += measure_spare(group); });
    const std::size_t excess = spare - std::min(spare, keep);
    if (excess == 0 ||
        retention_.Keeps(reserved.Get(), spare,
                         home_.ledger.GetTotals().by_type[IndexOf(kType)].total_bytes)) {
        return;
    }
    const ProfilerRange trimming("trim");
    const Retention::Clock::time_point start = Retention::Clock::now();
    std::size_t released = 0;
    ForEachGroup([&](PoolGroup& group) {
        if (released >= excess) return;
        group[kType].Reclaim(Patience::None);
        released += group.Release(kType, std::min(excess - released, measure_spare(group)));
    });
    retention_.NoteRelease(start, released, reserved.Get());
}

}  // namespace drv_gpu_lib::detail
