#include "src/core/stream_list.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {

std::shared_ptr<StreamList> StreamList::Share(const void* context) {
    struct Lists {
        std::mutex mutex;
        std::map<const void*, std::weak_ptr<StreamList>> by_context;
    };
    static auto* const lists = new Lists;  // Static objects may open streams at exit.
    const std::lock_guard lock(lists->mutex);
    for (auto entry = lists->by_context.begin(); entry != lists->by_context.end();) {
        entry = entry->second.expired() ? lists->by_context.erase(entry) : std::next(entry);
    }
    std::weak_ptr<StreamList>& known = lists->by_context[context];
    std::shared_ptr<StreamList> list = known.lock();
    if (!list) known = list = std::make_shared<StreamList>();
    return list;
}

StreamList::TimelinePtr StreamList::Add(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                        const void* context, bool lasting) {
    struct Listed : Timeline {
        using Timeline::Timeline;
        std::shared_ptr<StreamList> list;
    };
    auto timeline = std::make_shared<Listed>(std::move(queue), kind, context);
    if (lasting) timeline->list = shared_from_this();
    const std::lock_guard lock(mutex_);
    if (all_.size() == all_.capacity()) {
        all_.erase(std::remove_if(all_.begin(), all_.end(),
                                  [](const auto& weak) { return weak.expired(); }),
                   all_.end());
    }
    all_.push_back(timeline);
    return timeline;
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
    Succeeds([&] { done.assign(first_done, closed_.end()); });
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
