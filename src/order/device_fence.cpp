// DeviceContext: what frees wait for, and the waits for the whole device.

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "src/order/copy_log.hpp"
#include "src/order/open_backends.hpp"
#include "src/order/shared_context.hpp"
#include "src/system/profiler.hpp"

namespace drv_gpu_lib::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// A fence that is reached when the graph that `stream` is capturing has gone.
Fence FenceOfGraph(DeviceContext& device, Timeline& stream) {
    const auto life = std::make_shared<Timeline>(nullptr, Timeline::Kind::Graph, nullptr);
    const auto on_end = [weak = std::weak_ptr(life)](const char* token) {
        delete token;
        if (const TimelinePtr ended = weak.lock()) ended->MarkReached(ended->Now());
    };
    // A graph keeps one object for each address, so this needs an address of its own.
    device.KeepForGraph(stream, std::shared_ptr<char>(new char, on_end));
    return {life, life->Now()};
}

}  // namespace

bool DeviceContext::MayThisThreadBeCapturing() const noexcept {
    return shared_->GetCapturable().MayAnyBeCapturingOnThisThread();
}

void DeviceContext::OrderFree(const TimelinePtr& stream, bool named, FenceSet& fences) {
    const auto follow_graph = [&](Timeline& capturing) {
        const Timeline::Hold hold = capturing.TryHold();
        if (hold && IsCapturing(capturing)) fences.Add(FenceOfGraph(*this, capturing));
    };
    if (stream->IsWholeDevice()) {
        if (MayBeFreedInCapture(*stream)) {
            for (const TimelinePtr& own : shared_->GetCapturable().ListOnThisThread())
                follow_graph(*own);
        }
    } else if (stream->CanCapture() && (named || stream->HasSafeHandle())) {
        follow_graph(*stream);
    }
    fences.Add(named ? Fence::After(stream) : Fence::Unnamed(stream));
    // The next event on such a handle may be another stream's.
    if (!named && stream->GetKind() == Timeline::Kind::Anonymous)
        fences.Add(Fence::After(whole_device_));
}

void DeviceContext::Synchronize(bool by_fence) {
    RequireRunningProcess();
    // With no host memory to list the streams in, the fence is the wait that is safe in any case.
    std::vector<Fence> exposed;
    const bool listed = Succeeds([&] { exposed = shared_->ListExposedStreams(); });
    if (IsAnyCapturing(exposed)) ThrowInCapture(Uncapturable::DeviceWait);
    // The driver's own wait is cheaper than the fence, and lets other threads go on launching.
    AwaitAll(by_fence || !listed || MayAnyCaptureUnseen(exposed));
    shared_->GetLoans().TakeBackAll();
    ReleaseFinished();
    if (CopyLog* const log = FindCopyLog()) log->Collect();
}

void DeviceContext::FenceDevice() {
    RequireRunningProcess();
    AwaitAll(/*by_fence=*/true);
    last_fence_ = Clock::now();
}

void DeviceContext::AwaitAll(bool by_fence) {
    const ProfilerRange waiting("wait for the device");
    std::vector<Fence> fences;
    try {
        fences = shared_->GetStreams().GetAll();
    } catch (const std::bad_alloc&) {
        // Destructors depend on this wait. With no list of streams, their tickets stay open.
        if (!has_context_wait_) throw;
    }
    const Ticket whole = whole_device_->Advance();
    for (Fence& fence : fences) fence.ticket = fence.timeline->Advance();
    by_fence ? backend_.FenceContext() : backend_.SynchronizeContext();
    if (!has_context_wait_) whole_device_->GetQueue().Finish();
    whole_device_->MarkReached(whole);
    for (const Fence& fence : fences) fence.timeline->MarkReached(fence.ticket);
    shared_->GetStreams().DropDone();
}

void DeviceContext::FenceDeviceOrGiveUp() noexcept {
    const auto fence = [this] { FenceDevice(); };
    if (IsProcessHalted() || Succeeds(fence) || Succeeds(fence)) return;
    Succeeds([&] {  // With no host memory either, what the tickets hold back stays.
        for (const Fence& each : shared_->GetStreams().GetAll())
            each.timeline->MarkReached(each.timeline->Advance());
    });
}

bool DeviceContext::HasJustFenced() const noexcept {
    // A fence, and the gap that it leaves on the device, take some 10 microseconds.
    constexpr std::chrono::microseconds kRecently(500);
    return Clock::now() - last_fence_.load() < kRecently;
}

bool DeviceContext::IsIdle(const std::function<bool()>& may_be_idle) {
    if (has_context_wait_) return backend_.PollContext(may_be_idle);
    return may_be_idle() && whole_device_->IsIdle();
}

void DeviceContext::FinishUnnamed(Timeline& stream) {
    if (stream.IsClosed() && stream.Wait(stream.Now())) return;
    if (CanUse(stream) && !stream.IsClosed()) {
        stream.Finish();
    } else if (stream.GetDomain() == backend_.GetNativeContext()) {
        FenceDevice();
    } else if (const std::shared_ptr<IBackend> other = FindByContext(stream.GetDomain())) {
        Of(*other).FenceDevice();
    }
}

bool DeviceContext::Await(const FenceSet& fences) {
    if (fences.Wait()) return true;
    // What is left was freed in a capture, or has no event.
    const bool reachable = std::any_of(fences.begin(), fences.end(), [](const Fence& fence) {
        return !fence.Reached() && fence.timeline->GetKind() != Timeline::Kind::Graph;
    });
    if (reachable) FenceDevice();
    return fences.Reached();
}

void DeviceContext::ReleaseAfter(FenceSet fences, std::shared_ptr<void> object) noexcept {
    if (object && fences.NeedsDeviceFence()) FenceDeviceOrGiveUp();
    shared_->GetDeferred().ReleaseAfter(std::move(fences), std::move(object));
}

}  // namespace drv_gpu_lib::detail
