#include "src/pool/lane_set.hpp"

#include <chrono>

namespace drv_gpu_lib::detail {
namespace {

/// Each new stream looks at a few lanes, which keeps the unused ones a small share of all.
constexpr std::size_t kLanesTried = 4;
/// A stream that comes back more rarely than this does not notice the cost of finding a new lane.
constexpr std::chrono::milliseconds kBarePatience(100);
constexpr std::size_t kMostPatientLanes = 4096;

}  // namespace

LanePin LaneSet::Pin(const TimelinePtr& stream, std::size_t bytes) {
    const std::uint32_t choice = LaneTable::ChooseFor(bytes);
    const std::uint32_t slot = stream->GetKey().slot;
    const auto pin_own = [&] {
        Lane* const lane = by_slot_.Get(slot, choice);
        return LanePin(lane != nullptr && lane->TryPin(*stream) ? lane : nullptr);
    };
    if (LanePin pin = pin_own()) return pin;

    Lane* unbound = nullptr;
    const auto patience = GetCount() < kMostPatientLanes ? kBarePatience : kBarePatience.zero();
    for (std::size_t i = 0; i < std::min(kLanesTried, GetCount()) && unbound == nullptr; ++i) {
        Lane& lane = (*this)[next_to_unbind_++];
        if (lane.TryUnbind(patience)) unbound = &lane;
    }

    const std::lock_guard lock(mutex_);
    if (LanePin pin = pin_own()) return pin;
    by_slot_.Set(slot, choice, unbound);
    if (unbound != nullptr && unbound->TryBind(stream)) return LanePin(unbound);

    auto fresh = std::make_unique<Lane>(context_, granule_);
    Lane& lane = *fresh;
    by_age_.Set(lanes_.size(), &lane);
    lanes_.push_back(std::move(fresh));
    [[maybe_unused]] const bool bound = lane.TryBind(stream);
    assert(bound);
    count_ = lanes_.size();
    by_slot_.Set(slot, choice, &lane);
    return LanePin(&lane);
}

Lane* LaneSet::FindOwner(std::uintptr_t address) const {
    if (const std::size_t count = GetCount(); count <= 1)
        return count == 0 ? nullptr : by_age_.Get(0);
    const std::lock_guard lock(owners_lock_);
    const auto after = owners_.upper_bound(address);
    return after == owners_.begin() ? nullptr : std::prev(after)->second;
}

void LaneSet::SetOwner(const Range& range, Lane* lane) {
    const std::lock_guard lock(owners_lock_);
    const auto split = [&](std::uintptr_t address) {
        const auto after = owners_.upper_bound(address);
        Lane* const owner = after == owners_.begin() ? nullptr : std::prev(after)->second;
        return owners_.try_emplace(after, address, owner);
    };
    const auto last = split(range.End());
    const auto first = split(range.begin);
    owners_.erase(std::next(first), last);
    first->second = lane;
    if (last->second == lane) owners_.erase(last);
    if (lane == (first == owners_.begin() ? nullptr : std::prev(first)->second))
        owners_.erase(first);
}

}  // namespace drv_gpu_lib::detail
