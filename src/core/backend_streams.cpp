#include <utility>

#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"
#include "src/core/backend_state.hpp"

namespace drv_gpu_lib {
namespace {

using detail::BackendStreams;
using detail::BareStreams;
using detail::Timeline;
using TimelinePtr = BackendStreams::TimelinePtr;

// Bare handles never say when they die. Beyond this many, those that are done with are forgotten.
constexpr std::size_t kBareTimelinesKept = 64;

void ForgetSettled(BareStreams& streams) {
    for (auto entry = streams.begin(); entry != streams.end();) {
        const TimelinePtr& timeline = entry->second.timeline;
        const bool unused = timeline.use_count() == 1 && timeline->IsSettled();
        entry = unused ? streams.erase(entry) : std::next(entry);
    }
}

/// A driver may not say which stream a handle is while that captures a graph. So a key that is new
/// may stand for the latest stream with that handle, unless both keys are reliable.
BareStreams::iterator FindUnderOtherKey(BareStreams& streams, void* native,
                                        const StreamIdentity& identity) {
    auto latest = streams.end();
    if (identity.per_thread) return latest;
    for (auto entry = streams.begin(); entry != streams.end(); ++entry) {
        const auto& [timeline, handle, reliable] = entry->second;
        if (handle != native || (reliable && identity.reliable)) continue;
        if (latest == streams.end() || timeline->GetSerial() > latest->second.timeline->GetSerial())
            latest = entry;
    }
    return latest;
}

}  // namespace

TimelinePtr detail::BackendStreams::Track(IBackend& backend, std::shared_ptr<IQueue> queue,
                                          Timeline::Kind kind) {
    return backend.state_->streams->Add(std::move(queue), kind, backend.GetNativeContext(),
                                        /*lasting=*/backend.HasContextWait());
}

const TimelinePtr& detail::BackendStreams::Default(IBackend& backend) {
    IBackend::State& state = *backend.state_;
    if (state.has_default_timeline.load(std::memory_order_acquire)) return state.default_timeline;
    detail::RequireRunningProcess();
    const std::lock_guard lock(state.mutex);
    if (!state.default_timeline) {
        state.streams = StreamList::Share(backend.GetNativeContext());
        state.default_timeline = Track(backend, backend.OpenDefaultQueue(), Timeline::Kind::Known);
        state.has_default_timeline.store(true, std::memory_order_release);
    }
    return state.default_timeline;
}

TimelinePtr detail::BackendStreams::Create(IBackend& backend, bool timed) {
    detail::RequireRunningProcess();
    static_cast<void>(Default(backend));  // so that Close finds it without failing
    return Track(backend, backend.CreateQueue(timed), Timeline::Kind::Known);
}

TimelinePtr detail::BackendStreams::Borrow(IBackend& backend, void* native) {
    detail::RequireRunningProcess();
    if (native == backend.GetNativeQueue()) return Default(backend);
    return Track(backend, backend.BorrowQueue(native), Timeline::Kind::Known);
}

TimelinePtr detail::BackendStreams::Bare(IBackend& backend, void* native) {
    detail::RequireRunningProcess();
    if (native == backend.GetNativeQueue()) return Default(backend);
    const StreamIdentity identity = backend.IdentifyStream(native);
    IBackend::State& state = *backend.state_;
    std::unique_lock lock(state.mutex);
    BareStreams& streams = state.bare_streams;
    auto known = streams.find(identity.key);
    const bool certain = identity.reliable && known != streams.end();
    if (known == streams.end()) {
        known = FindUnderOtherKey(streams, native, identity);
        if (known != streams.end() && identity.reliable) {
            auto entry = streams.extract(known);
            entry.key() = identity.key;
            entry.mapped().reliable = true;
            known = streams.insert(std::move(entry)).position;
        }
    }
    if (known == streams.end()) {
        if (streams.size() >= kBareTimelinesKept) ForgetSettled(streams);
        const TimelinePtr fresh = Track(backend, backend.BorrowQueue(native), Timeline::Kind::Bare);
        known = streams.emplace(identity.key, BareStream{fresh, native, identity.reliable}).first;
    }
    TimelinePtr timeline = known->second.timeline;
    lock.unlock();
    if (!certain) timeline->Rejoin();
    if (timeline->OwesSeal()) timeline->Seal();
    return timeline;
}

void detail::BackendStreams::Close(IBackend& backend, const TimelinePtr& timeline) noexcept {
    if (timeline == backend.state_->default_timeline) return;
    timeline->Close();
    if (backend.HasContextWait() || timeline->Reached(timeline->Now())) return;
    if (!Succeeds([&] { backend.state_->streams->KeepUntilDone(timeline); })) {
        Succeeds([&] { timeline->Finish(); });
    }
}

void detail::BackendStreams::FinishWhatCanBe(IBackend& backend) {
    static_cast<void>(Default(backend));
    for (const Fence& fence : backend.state_->streams->GetAll())
        fence.timeline->Wait(fence.timeline->Now());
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
        fences = state_->streams->GetAll();
    } catch (const std::bad_alloc&) {
        // Destructors depend on this wait. With no list of streams, their tickets stay open.
        if (!HasContextWait()) throw;
        SynchronizeContext();
        return;
    }
    for (detail::Fence& fence : fences) {
        if (fence.timeline->IsKnownToCapture()) {
            throw InvalidArgument("Synchronize would break a graph capture on " + Describe());
        }
        fence.ticket = fence.timeline->Advance();
    }
    SynchronizeContext();
    for (const detail::Fence& fence : fences) {
        if (!HasContextWait()) fence.timeline->GetQueue().Finish();
        fence.timeline->MarkReached(fence.ticket);
    }
    state_->streams->DropDone();
    detail::ReleaseFinished();
}

}  // namespace drv_gpu_lib
