#include "src/order/stream_list.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {

void StreamList::Add(const TimelinePtr& timeline) {
    const std::lock_guard lock(mutex_);
    // Each new stream looks at a few others, so that none pays for all that have gone.
    for (int checks = 0; checks < 3 && !all_.empty(); ++checks) {
        next_to_check_ = (next_to_check_ + 1) % all_.size();
        if (!all_[next_to_check_].expired()) continue;
        all_[next_to_check_].swap(all_.back());
        all_.pop_back();
    }
    all_.push_back(timeline);
}

void StreamList::KeepUntilDone(TimelinePtr timeline) {
    DropDone();
    const std::lock_guard lock(mutex_);
    closed_.push_back(std::move(timeline));
}

void StreamList::DropDone() noexcept {
    std::vector<TimelinePtr> done;  // Releasing a queue may block, so they go after the lock.
    const std::lock_guard lock(mutex_);
    const auto first_done = std::partition(closed_.begin(), closed_.end(), [](const auto& closed) {
        bool busy = false;  // A stream that cannot be polled has failed, and runs nothing more.
        Succeeds([&] { busy = !closed->Poll(closed->Now()); });
        return busy;
    });
    Succeeds([&] { done.assign(first_done, closed_.end()); });  // or else under it
    closed_.erase(first_done, closed_.end());
}

std::vector<Fence> StreamList::GetAll() {
    std::vector<Fence> fences;
    const std::lock_guard lock(mutex_);
    for (const auto& weak : all_) {
        if (TimelinePtr timeline = weak.lock()) fences.push_back({std::move(timeline), 0});
    }
    return fences;
}

}  // namespace drv_gpu_lib::detail
