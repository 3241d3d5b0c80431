#include "DrvGPU/core/stream.hpp"

#include "DrvGPU/detail/order/device_context.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib {
namespace {

void ListIfCapturable(IBackend& backend, const detail::TimelinePtr& stream) {
    if (!stream || !stream->CanCapture() || !stream->HasSafeHandle()) return;
    stream->NoteThread();
    detail::DeviceContext::Of(backend).GetShared()->GetCapturable().Add(stream);
}

}  // namespace

PriorityRange GetStreamPriorities(IBackend& backend) {
    detail::RequireRunningProcess();
    auto* const ability = backend.Find<IStreamPriority>();
    return ability == nullptr ? PriorityRange() : ability->GetPriorities();
}

Stream::Stream(IBackend& backend, StreamOptions options)
    : backend_(detail::KeepAlive(&backend)),
      timeline_(detail::DeviceContext::Of(backend).CreateStream(options)),
      native_(timeline_->GetQueue().GetNative()),
      timing_(options.timing) {
    ListIfCapturable(backend, timeline_);
}

Stream::Stream(IBackend& backend, void* native, StreamOptions options)
    : backend_(detail::KeepAlive(&backend)),
      timeline_(detail::DeviceContext::Of(backend).BorrowStream(native, options)),
      native_(native),
      timing_(options.timing) {
    ListIfCapturable(backend, timeline_);
}

Stream::Stream(IBackend& backend, void* native, detail::TimelinePtr timeline)
    : backend_(detail::KeepAlive(&backend)), timeline_(std::move(timeline)), native_(native) {}

Stream detail::BorrowLibraryStream(IBackend& backend, Library library, void* native, bool lasting) {
    return {backend, native,
            DeviceContext::Of(backend).NameLibraryStream(library, native, lasting)};
}

void Stream::Synchronize() const {
    const detail::TimelinePtr timeline = GetTimeline();
    detail::RefuseInCapture(*timeline, detail::Uncapturable::Wait);
    timeline->FinishHeld();
    detail::DeviceContext& device = detail::DeviceContext::Of(*backend_);
    detail::Loans& loans = device.GetShared()->GetLoans();
    if (!loans.TakeBack(timeline->GetQueue().GetNative())) return;
    device.FenceDevice();
    loans.TakeBackUnnamed();
}

void Stream::NoteThread() const noexcept {
    if (timeline_) timeline_->NoteThread();
}

bool Stream::IsIdle() const {
    return GetTimeline()->IsIdle();
}

Event Stream::Record() const {
    return GetTimeline()->Record(timing_);
}

void Stream::WaitFor(const Event& event) const {
    const detail::TimelinePtr timeline = GetTimeline();
    if (event.Get() != nullptr && !timeline->GetQueue().Await(*event.Get())) event.Wait();
}

detail::TimelinePtr Stream::GetTimeline() const {
    detail::RequireRunningProcess();
    return timeline_ ? timeline_ : detail::DeviceContext::Of(GetBackend()).NameStream(native_);
}

void Stream::Close() noexcept {
    if (!timeline_ || detail::IsProcessHalted()) return;
    detail::DeviceContext::Of(*backend_).CloseStream(timeline_);
}

detail::TimelinePtr StreamRef::Resolve(IBackend& backend) const {
    if (IsDefault()) return detail::DeviceContext::Of(backend).GetDefaultStream();
    if (IsBare()) return detail::DeviceContext::Of(backend).NameStream(GetHandle());
    detail::TimelinePtr timeline = AsStream().GetTimeline();
    if (timeline->GetDomain() != backend.GetNativeContext()) {
        throw InvalidArgument("the stream belongs to " + AsStream().GetBackend().Describe() +
                              ", in another context than the memory on " + backend.Describe());
    }
    return timeline;
}

}  // namespace drv_gpu_lib
