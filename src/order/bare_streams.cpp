#include "src/order/bare_streams.hpp"

#include <algorithm>
#include <utility>

namespace drv_gpu_lib::detail {

TimelinePtr& BareStreams::Find(void* native, const StreamIdentity& identity) {
    Entry& entry = (identity.reliable ? reliable_ : anonymous_)[identity.key];
    entry.native = native;
    return entry.timeline;
}

TimelinePtr BareStreams::TakeAnonymous(void* native, const StreamIdentity& identity) {
    const auto found = std::find_if(anonymous_.begin(), anonymous_.end(), [&](const auto& entry) {
        return identity.per_thread ? entry.first == identity.key : entry.second.native == native;
    });
    if (found == anonymous_.end()) return nullptr;
    return std::move(anonymous_.extract(found).mapped().timeline);
}

std::vector<TimelinePtr> BareStreams::TakeUnused() {
    std::vector<TimelinePtr> unused;
    if (GetCount() < next_sweep_) return unused;
    unused.reserve(GetCount());
    for (Entries* const entries : {&reliable_, &anonymous_}) {
        for (auto next = entries->begin(); next != entries->end();) {
            const auto entry = next++;
            TimelinePtr& timeline = entry->second.timeline;
            if (timeline && (timeline.use_count() != 1 || !timeline->IsSettled())) continue;
            if (timeline) unused.push_back(std::move(timeline));
            entries->erase(entry);
        }
    }
    next_sweep_ = std::max(kAlwaysKept, 2 * GetCount());
    return unused;
}

}  // namespace drv_gpu_lib::detail
