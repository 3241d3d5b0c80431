#include "src/order/bare_streams.hpp"

#include <utility>

namespace drv_gpu_lib::detail {

TimelinePtr& BareStreams::Find(void* native, const StreamIdentity& identity) {
    Entries& entries = identity.reliable ? reliable_ : anonymous_;
    const std::uint64_t key = identity.reliable ? identity.key : GetName(native, identity);
    if (const auto known = entries.find(key); known != entries.end()) return known->second;
    std::list<Place> place{{&entries, key}};
    TimelinePtr& timeline = entries[key];
    to_check_.splice(to_check_.end(), place);
    checks_due_ = kChecksForEach;
    return timeline;
}

TimelinePtr BareStreams::FindAnonymous(void* native, const StreamIdentity& identity) const {
    const auto found = anonymous_.find(GetName(native, identity));
    return found == anonymous_.end() ? nullptr : found->second;
}

BareStreams::Unused BareStreams::TakeUnused() {
    Unused unused;
    for (; checks_due_ != 0 && GetCount() > kAlwaysKept; --checks_due_) {
        const auto [entries, key] = to_check_.front();
        TimelinePtr& timeline = entries->at(key);
        if (timeline && (timeline.use_count() != 1 || !timeline->IsSettled())) {
            to_check_.splice(to_check_.end(), to_check_, to_check_.begin());
            continue;
        }
        unused.at(checks_due_ - 1) = std::move(timeline);
        entries->erase(key);
        to_check_.pop_front();
    }
    return unused;
}

}  // namespace drv_gpu_lib::detail
