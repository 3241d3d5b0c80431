// fake::Gpu: devices, streams, events and the order of work.

#include "tests/support/fake_gpu.hpp"

#include <algorithm>
#include <atomic>
#include <set>
#include <thread>
#include <utility>

namespace drv_gpu_lib::test::fake {

void Gpu::Configure(const Settings& settings) {
    const Lock lock(mutex_);
    settings_ = settings;
    for (Device& device : devices_) device.fault = Success;
}

Settings Gpu::GetSettings() {
    const Lock lock(mutex_);
    return settings_;
}

void Gpu::Violate(const char* rule) {
    const Lock lock(mutex_);
    violations_.emplace_back(rule);
}

std::vector<std::string> Gpu::TakeViolations() {
    const Lock lock(mutex_);
    return std::exchange(violations_, {});
}

std::size_t Gpu::CountHandles() {
    const Lock lock(mutex_);
    std::size_t count = areas_.size() + reservations_.size() + pages_.size() + streams_.size() +
                        events_.size() + opened_.size() + loose_objects_.size();
    for (const Device& device : devices_) count += static_cast<std::size_t>(device.references);
    return count;
}

Status Gpu::Refuse(const char* rule, Status status) {
    violations_.emplace_back(rule);
    return status;
}

Status Gpu::Enter(int current) {
    return current < 0 ? Refuse("call with no context", InvalidContext) : GetDevice(current).fault;
}

/// The result of a release, which takes effect whatever it reports.
Status Gpu::Leave(int current, int owner) {
    return current != owner ? Refuse(kReleaseElsewhere, InvalidContext) : GetDevice(owner).fault;
}

Status Gpu::Retain(int device) {
    const Lock lock(mutex_);
    ++GetDevice(device).references;
    return Success;
}

Status Gpu::Release(int device) {
    const Lock lock(mutex_);
    int& references = GetDevice(device).references;
    if (references == 0) return Refuse("release of a context that is not held", InvalidContext);
    --references;
    return Success;
}

Status Gpu::EnablePeer(int current, int peer) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    if (peer == current || !settings_.peers) return Refuse("impossible peer", InvalidDevice);
    return std::exchange(GetDevice(current).reaches_peer, true) ? PeerAlreadyEnabled : Success;
}

Gpu::Queue* Gpu::FindQueue(int current, void* stream) {
    if (ToNumber(stream) > kPerThread) {
        const auto found = streams_.find(ToNumber(stream));
        if (found != streams_.end()) return &found->second;
        violations_.emplace_back("use of a dead stream");
        return nullptr;
    }
    if (current < 0) {
        violations_.emplace_back("use of a default stream with no context");
        return nullptr;
    }
    static std::atomic<std::uint64_t> threads{0};
    thread_local const std::uint64_t thread = ++threads;
    const std::pair key(current, ToNumber(stream) == kPerThread ? thread : 0);
    return &implicit_streams_.try_emplace(key, Queue{current}).first->second;
}

Gpu::Queue* Gpu::FindCapturable(void* stream) {
    if (ToNumber(stream) == kPerThread) return FindQueue(0, stream);
    const auto found = streams_.find(ToNumber(stream));
    return found == streams_.end() ? nullptr : &found->second;
}

Status Gpu::EnterQueue(int current, void* stream, Queue** queue) {
    if (const Status status = Enter(current)) return status;
    *queue = FindQueue(current, stream);
    if (*queue == nullptr) return InvalidHandle;
    if (const std::uint64_t capture = (*queue)->capture) {
        if (!graphs_.at(capture).takes_work)
            return Refuse("use of a capturing stream", InvalidValue);
        if (graphs_.at(capture).failed) return CaptureInvalidated;
    }
    return (*queue)->device == current ? Success
                                       : Refuse("use of another device's stream", InvalidHandle);
}

Gpu::Marker* Gpu::FindMarker(void* event) {
    const auto found = events_.find(ToNumber(event));
    if (found != events_.end()) {
        const auto original = events_.find(found->second.original);
        return &(original != events_.end() ? original : found)->second;
    }
    violations_.emplace_back("use of a dead event");
    return nullptr;
}

/// What the next work of a stream follows. The legacy stream and the blocking ones take turns.
std::vector<Gpu::Serial> Gpu::ListEarlier(const Queue& queue) const {
    std::vector<Serial> earlier{queue.last};
    const auto legacy = implicit_streams_.find({queue.device, 0});
    if (!queue.blocking || legacy == implicit_streams_.end()) return earlier;
    earlier.push_back(legacy->second.last);
    if (&legacy->second != &queue) return earlier;
    const auto add = [&](const auto& streams) {
        for (const auto& [key, other] : streams) {
            if (other.blocking && other.device == queue.device) earlier.push_back(other.last);
        }
    };
    add(streams_);
    add(implicit_streams_);
    return earlier;
}

Gpu::Serial Gpu::Enqueue(Queue& queue, Work work, Clock::duration duration) {
    if (queue.capture != 0) {
        AddNode(queue, std::move(work), duration);
        return 0;
    }
    const std::vector<Serial> earlier = ListEarlier(queue);
    work.after.insert(work.after.end(), earlier.begin(), earlier.end());
    work.device = queue.device;
    work.due = Clock::now();
    bool held = false;
    for (const Serial serial : work.after) {
        const auto found = pending_.find(serial);
        if (found == pending_.end()) continue;
        held = true;
        work.due = std::max(work.due, found->second.due);
    }
    work.due += duration;
    queue.last = ++next_;
    if (work.run || held) pending_.emplace(queue.last, std::move(work));
    return queue.last;
}

void Gpu::Run(std::vector<Serial> goals) {
    std::set<std::pair<Clock::time_point, Serial>> order;
    while (!goals.empty()) {
        const auto found = pending_.find(goals.back());
        goals.pop_back();
        if (found == pending_.end() || !order.emplace(found->second.due, found->first).second) {
            continue;
        }
        goals.insert(goals.end(), found->second.after.begin(), found->second.after.end());
    }
    for (const auto& [due, serial] : order) {
        const Work& work = pending_.at(serial);
        if (work.run && GetDevice(work.device).fault == Success) work.run();
        pending_.erase(serial);
    }
}

Status Gpu::Finish(Lock& lock, int device, std::vector<Serial> goals, bool wait) {
    Clock::time_point due{};
    bool unlucky = false;
    for (const Serial serial : goals) {
        const auto found = pending_.find(serial);
        if (found == pending_.end()) continue;
        due = std::max(due, found->second.due);
        if (!wait && found->second.polls++ < settings_.unlucky_polls) unlucky = true;
    }
    if (unlucky || due > Clock::now()) {
        if (!wait) return NotReady;
        lock.unlock();
        std::this_thread::sleep_until(due);
        lock.lock();
    }
    Run(std::move(goals));
    return GetDevice(device).fault;
}

Status Gpu::CreateStream(int current, bool blocking, void** stream) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    streams_[++next_] = {current, blocking};
    *stream = ToPointer(next_);
    return Success;
}

Status Gpu::DestroyStream(int current, void* stream) {
    const Lock lock(mutex_);
    const auto dying = streams_.extract(ToNumber(stream));
    if (dying.empty()) return Refuse("release of a dead stream", InvalidHandle);
    return Leave(current, dying.mapped().device);
}

Status Gpu::GetStreamDevice(int current, void* stream, int* device) {
    const Lock lock(mutex_);
    const Queue* const queue = FindQueue(current, stream);
    if (queue == nullptr) return InvalidHandle;
    *device = queue->device;
    return GetDevice(queue->device).fault;
}

Status Gpu::FinishStream(int current, void* stream, bool wait) {
    Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    if (queue->capture != 0) return BreakCapture(queue->capture, "wait for a capturing stream");
    return Finish(lock, current, ListEarlier(*queue), wait);
}

Status Gpu::FinishDevice(int current) {
    Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    for (const auto& [handle, queue] : streams_) {
        if (queue.capture != 0 && queue.device == current)
            return BreakCapture(queue.capture, "wait for a device during a capture");
    }
    return Finish(lock, current, ListWork(current), /*wait=*/true);
}

std::vector<Gpu::Serial> Gpu::ListWork(int device) const {
    std::vector<Serial> all;
    for (const auto& [serial, work] : pending_) {
        if (work.device == device) all.push_back(serial);
    }
    return all;
}

Status Gpu::CreateEvent(int current, bool timed, void** event) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    events_[++next_] = {current, timed};
    *event = ToPointer(next_);
    return Success;
}

Status Gpu::OpenEvent(int current, void* original, void** event) {
    if (const Status status = CreateEvent(current, /*timed=*/false, event)) return status;
    const Lock lock(mutex_);
    events_.at(ToNumber(*event)).original = ToNumber(original);
    return Success;
}

Status Gpu::DestroyEvent(int current, void* event) {
    const Lock lock(mutex_);
    const auto dying = events_.extract(ToNumber(event));
    if (dying.empty()) return Refuse("release of a dead event", InvalidHandle);
    return Leave(current, dying.mapped().device);
}

Status Gpu::Record(int current, void* event, void* stream) {
    const Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    Marker* const marker = FindMarker(event);
    if (marker == nullptr) return InvalidHandle;
    if (marker->device != current) return Refuse("record of another device's event", InvalidHandle);
    if (!rerecords_ && pending_.count(marker->work) != 0) {
        violations_.emplace_back("record of an event that is pending");
    }
    marker->capture = queue->capture;
    marker->nodes = queue->last_nodes;
    marker->work = queue->capture != 0 ? 0 : Enqueue(*queue, {});
    const auto work = pending_.find(marker->work);
    marker->due = work == pending_.end() ? Clock::now() : work->second.due;
    return Success;
}

Status Gpu::Await(int current, void* stream, void* event) {
    const Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    const Marker* const marker = FindMarker(event);
    if (marker == nullptr) return InvalidHandle;
    if (queue->capture != 0 || marker->capture != 0) return AwaitInCapture(*queue, *marker);
    Enqueue(*queue, {nullptr, {}, {marker->work}});
    return Success;
}

Status Gpu::FinishEvent(int current, void* event, bool wait) {
    Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    const Marker* const marker = FindMarker(event);
    if (marker != nullptr && marker->capture != 0)
        return Refuse("wait for a captured event", InvalidValue);
    return marker == nullptr ? InvalidHandle : Finish(lock, marker->device, {marker->work}, wait);
}

Status Gpu::GetMilliseconds(void* start, void* end, float* milliseconds) {
    const Lock lock(mutex_);
    const Marker* const first = FindMarker(start);
    const Marker* const last = FindMarker(end);
    if (first == nullptr || last == nullptr) return InvalidHandle;
    if (!first->timed || !last->timed) return Refuse("time of an untimed event", InvalidHandle);
    if (pending_.count(first->work) + pending_.count(last->work) != 0) return NotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(last->due - first->due).count();
    return Success;
}

}  // namespace drv_gpu_lib::test::fake
