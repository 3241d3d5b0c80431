#include <algorithm>
#include <utility>

#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"
#include "src/core/backend_state.hpp"

namespace drv_gpu_lib {
namespace {

using detail::BackendStreams;
using detail::Timeline;
using TimelinePtr = BackendStreams::TimelinePtr;

// Bare handles never say when they die. Beyond this many, those that are done with are forgotten.
constexpr std::size_t kBareTimelinesKept = 64;

TimelinePtr Track(std::vector<std::weak_ptr<Timeline>>& known, TimelinePtr timeline) {
    if (known.size() == known.capacity()) {
        known.erase(std::remove_if(known.begin(), known.end(),
                                   [](const auto& weak) { return weak.expired(); }),
                    known.end());
    }
    known.push_back(timeline);
    return timeline;
}

void ForgetSettled(std::unordered_map<std::uint64_t, TimelinePtr>& timelines) {
    for (auto entry = timelines.begin(); entry != timelines.end();) {
        const bool unused = entry->second.use_count() == 1 && entry->second->IsSettled();
        entry = unused ? timelines.erase(entry) : std::next(entry);
    }
}

}  // namespace

const TimelinePtr& detail::BackendStreams::Default(IBackend& backend) {
    IBackend::State& state = *backend.state_;
    if (state.has_default_timeline.load(std::memory_order_acquire)) return state.default_timeline;
    detail::RequireRunningProcess();
    const std::lock_guard lock(state.mutex);
    if (!state.default_timeline) {
        state.default_timeline =
            Track(state.timelines,
                  std::make_shared<Timeline>(backend.OpenDefaultQueue(), Timeline::Kind::Known,
                                             backend.GetNativeContext()));
        state.has_default_timeline.store(true, std::memory_order_release);
    }
    return state.default_timeline;
}

TimelinePtr detail::BackendStreams::Create(IBackend& backend, bool timed) {
    detail::RequireRunningProcess();
    static_cast<void>(Default(backend));  // so that a Stream's destructor finds it without failing
    auto timeline = std::make_shared<Timeline>(backend.CreateQueue(timed), Timeline::Kind::Known,
                                               backend.GetNativeContext());
    const std::lock_guard lock(backend.state_->mutex);
    return Track(backend.state_->timelines, std::move(timeline));
}

TimelinePtr detail::BackendStreams::Borrow(IBackend& backend, void* native) {
    detail::RequireRunningProcess();
    if (native == backend.GetNativeQueue()) return Default(backend);
    auto timeline = std::make_shared<Timeline>(backend.BorrowQueue(native), Timeline::Kind::Known,
                                               backend.GetNativeContext());
    const std::lock_guard lock(backend.state_->mutex);
    return Track(backend.state_->timelines, std::move(timeline));
}

TimelinePtr detail::BackendStreams::Bare(IBackend& backend, void* native) {
    detail::RequireRunningProcess();
    if (native == backend.GetNativeQueue()) return Default(backend);
    const StreamIdentity identity = backend.IdentifyStream(native);
    IBackend::State& state = *backend.state_;
    std::unique_lock lock(state.mutex);
    auto known = state.bare_timelines.find(identity.key);
    if (known == state.bare_timelines.end()) {
        if (state.bare_timelines.size() >= kBareTimelinesKept) ForgetSettled(state.bare_timelines);
        auto fresh = std::make_shared<Timeline>(backend.BorrowQueue(native), Timeline::Kind::Bare,
                                                backend.GetNativeContext());
        known = state.bare_timelines.emplace(identity.key, Track(state.timelines, fresh)).first;
    }
    TimelinePtr timeline = known->second;
    lock.unlock();
    if (!identity.reliable) timeline->Rejoin();
    return timeline;
}

void* detail::BackendStreams::TransferState(IBackend& backend, std::shared_ptr<void> (*make)()) {
    IBackend::State& state = *backend.state_;
    if (!state.has_transfer_state.load(std::memory_order_acquire)) {
        const std::lock_guard lock(state.mutex);
        if (!state.transfer_state) state.transfer_state = make();
        state.has_transfer_state.store(true, std::memory_order_release);
    }
    return state.transfer_state.get();
}

StreamIdentity IBackend::IdentifyStream(void* native) const {
    return {reinterpret_cast<std::uintptr_t>(native), /*reliable=*/false, /*per_thread=*/false};
}

void* IBackend::GetNativeQueue() const {
    // Opening the default stream on first use changes nothing that a caller can see.
    return BackendStreams::Default(const_cast<IBackend&>(*this))->GetQueue().GetNative();
}

void IBackend::Synchronize() {
    detail::RequireRunningProcess();
    static_cast<void>(BackendStreams::Default(*this));
    std::vector<detail::Fence> fences;
    try {
        const std::lock_guard lock(state_->mutex);
        for (const auto& weak : state_->timelines) {
            if (TimelinePtr timeline = weak.lock()) fences.push_back({std::move(timeline), 0});
        }
    } catch (const std::bad_alloc&) {
        // Destructors depend on this wait. With no list of streams, their tickets stay open.
        if (SynchronizeContext()) return;
        throw;
    }
    for (detail::Fence& fence : fences) {
        if (fence.timeline->IsKnownToCapture()) {
            throw InvalidArgument("Synchronize would break a graph capture on " + Describe());
        }
        fence.ticket = fence.timeline->Advance();
    }
    const bool covered = SynchronizeContext();
    for (const detail::Fence& fence : fences) {
        // A driver with no wait for the whole context counts references, so its queues are alive.
        if (!covered) fence.timeline->GetQueue().Finish();
        fence.timeline->MarkReached(fence.ticket);
    }
    detail::ReleaseFinished();
}

}  // namespace drv_gpu_lib
