#include "src/storage/stream_uses.hpp"

#include <algorithm>
#include <iterator>

namespace drv_gpu_lib::detail {
namespace {

/// Beyond this many copies of one stream, the two oldest count as one that spans both.
constexpr std::ptrdiff_t kCopiesPerStream = 8;

bool Conflict(const CopiedRange& a, const CopiedRange& b) noexcept {
    return (a.written || b.written) && a.begin < b.end && b.begin < a.end;
}

}  // namespace

void StreamUses::Add(const TimelinePtr& stream) {
    std::vector<TimelinePtr> finished;  // They go after the lock: releasing a stream may block.
    const std::lock_guard lock(mutex_);
    if (std::find(streams_.begin(), streams_.end(), stream) != streams_.end()) return;
    if (streams_.size() == streams_.capacity()) {
        for (auto other = streams_.begin(); other != streams_.end();) {
            if ((*other)->IsClosed() && (*other)->Poll((*other)->Now())) {
                finished.push_back(*other);
                other = streams_.erase(other);
            } else {
                ++other;
            }
        }
    }
    streams_.push_back(stream);
}

std::vector<TimelinePtr> StreamUses::GetStreams() {
    const std::lock_guard lock(mutex_);
    return streams_;
}

TimelinePtr StreamUses::GetOwn() {
    const std::lock_guard lock(mutex_);
    return own_;
}

void StreamUses::SetOwn(const TimelinePtr& stream, const std::vector<TimelinePtr>& covered) {
    TimelinePtr earlier = stream;  // It goes after the lock: releasing a stream may block.
    const std::lock_guard lock(mutex_);
    own_.swap(earlier);
    const auto is_covered = [&](const TimelinePtr& other) {
        return std::find(covered.begin(), covered.end(), other) != covered.end();
    };
    streams_.erase(std::remove_if(streams_.begin(), streams_.end(), is_covered), streams_.end());
}

template <typename Picks>
std::vector<StreamUses::Copy> StreamUses::PollCopies(Picks picks) {
    std::vector<Copy> picked;
    std::unique_lock lock(mutex_);
    std::copy_if(copies_.begin(), copies_.end(), std::back_inserter(picked), picks);
    lock.unlock();
    const auto complete = std::partition(picked.begin(), picked.end(),
                                         [](const Copy& copy) { return !copy.done.IsReady(); });
    if (complete == picked.end()) return picked;
    const auto by_event = [](const Copy& a, const Copy& b) {
        return std::less<>()(a.done.Get(), b.done.Get());
    };
    std::sort(complete, picked.end(), by_event);
    lock.lock();
    copies_.erase(std::remove_if(copies_.begin(), copies_.end(),
                                 [&](const Copy& copy) {
                                     return std::binary_search(complete, picked.end(), copy,
                                                               by_event);
                                 }),
                  copies_.end());
    lock.unlock();
    picked.erase(complete, picked.end());
    return picked;
}

void StreamUses::FollowCopies(Timeline& stream, const CopiedRange& range) {
    const auto races = [&](const Copy& copy) {
        return copy.stream != stream.GetSerial() && Conflict(copy.range, range);
    };
    for (const Copy& copy : PollCopies(races)) stream.Follow(*copy.done.Get());
}

std::vector<Event> StreamUses::ListCopies(const CopiedRange& range) {
    std::vector<Event> events;
    const auto races = [&](const Copy& copy) { return Conflict(copy.range, range); };
    for (const Copy& copy : PollCopies(races)) events.push_back(copy.done);
    return events;
}

void StreamUses::NoteCopy(const Timeline& stream, const CopiedRange& range, const Event& done) {
    const auto is_own = [&](const Copy& copy) { return copy.stream == stream.GetSerial(); };
    const auto is_covered = [&](const Copy& copy) {
        return is_own(copy) && range.begin <= copy.range.begin && copy.range.end <= range.end &&
               (range.written || !copy.range.written);
    };
    std::unique_lock lock(mutex_);
    copies_.push_back({stream.GetSerial(), range, done});
    copies_.erase(std::remove_if(copies_.begin(), copies_.end() - 1, is_covered),
                  copies_.end() - 1);
    if (std::count_if(copies_.begin(), copies_.end(), is_own) > kCopiesPerStream) {
        const auto oldest = std::find_if(copies_.begin(), copies_.end(), is_own);
        CopiedRange& next = std::find_if(oldest + 1, copies_.end(), is_own)->range;
        next = {std::min(next.begin, oldest->range.begin), std::max(next.end, oldest->range.end),
                next.written || oldest->range.written};
        copies_.erase(oldest);
    }
    if (copies_.size() < next_poll_) return;
    lock.unlock();
    const std::size_t running = PollCopies([](const Copy& /*copy*/) { return true; }).size();
    lock.lock();
    next_poll_ = (2 * running) + 32;
}

bool StreamUses::IsHeldByGraph() {
    const std::lock_guard lock(mutex_);
    return graph_hold_.use_count() > 1;
}

std::shared_ptr<StreamUses::GraphHold> StreamUses::GetGraphHold(
    const std::function<Storage::LateRelease()>& make_release) {
    const std::lock_guard lock(mutex_);
    if (!graph_hold_) graph_hold_ = std::make_shared<GraphHold>(make_release());
    return graph_hold_;
}

}  // namespace drv_gpu_lib::detail
