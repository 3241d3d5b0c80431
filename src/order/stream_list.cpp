#include "src/order/stream_list.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {

void StreamList::Add(const TimelinePtr& timeline) {
    const std::lock_guard lock(mutex_);
    if (all_.size() == all_.capacity()) {
        all_.erase(std::remove_if(all_.begin(), all_.end(),
                                  [](const auto& weak) { return weak.expired(); }),
                   all_.end());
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
