#include "src/order/bare_streams.hpp"

#include <algorithm>
#include <utility>

namespace drv_gpu_lib::detail {

TimelinePtr& BareStreams::Find(void* native, const StreamIdentity& identity) {
    return identity.reliable ? reliable_[identity.key] : anonymous_[GetName(native, identity)];
}

TimelinePtr BareStreams::FindAnonymous(void* native, const StreamIdentity& identity) const {
    const auto found = anonymous_.find(GetName(native, identity));
    return found == anonymous_.end() ? nullptr : found->second;
}

std::vector<TimelinePtr> BareStreams::TakeUnused() {
    std::vector<TimelinePtr> unused;
    if (GetCount() < next_sweep_) return unused;
    unused.reserve(GetCount());
    for (Entries* const entries : {&reliable_, &anonymous_}) {
        for (auto next = entries->begin(); next != entries->end();) {
            const auto entry = next++;
            TimelinePtr& timeline = entry->second;
            if (timeline && (timeline.use_count() != 1 || !timeline->IsSettled())) continue;
            if (timeline) unused.push_back(std::move(timeline));
            entries->erase(entry);
        }
    }
    next_sweep_ = std::max(kAlwaysKept, 2 * GetCount());
    return unused;
}

}  // namespace drv_gpu_lib::detail
