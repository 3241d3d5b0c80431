#include "DrvGPU/detail/order/device_context.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/order/all_queues.hpp"
#include "src/order/bare_streams.hpp"
#include "src/order/copy_log.hpp"
#include "src/order/library_streams.hpp"
#include "src/order/open_backends.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib {
namespace detail {
namespace {

BackendTraits FindTraits(IBackend& backend) {
    if (const auto* const stated = dynamic_cast<ITraits*>(&backend)) return stated->GetTraits();
    BackendTraits traits;
    traits.device_memory_is_handle = traits.maps_coarse_memory = traits.releases_lazily =
        backend.Find<IHandleImport>() != nullptr;
    traits.shared_memory_is_handle = !backend.IsDivisible(MemoryType::Shared);
    traits.recognises_pointers = backend.IsDivisible(MemoryType::Device);
    traits.limits_every_allocation = traits.releases_cheaply = !traits.recognises_pointers;
    if (backend.Find<IPeerCopy>() != nullptr) traits.address_space = ToString(backend.GetType());
    return traits;
}

}  // namespace

DeviceContext::DeviceContext(IBackend& backend)
    : backend_(backend),
      traits_(FindTraits(backend)),
      has_context_wait_(backend.HasContextWait()),
      shared_(SharedContext::Of(backend.GetNativeContext())),
      pending_releases_(shared_->GetDeferred().GetCount()),
      capturable_count_(shared_->GetCapturable().GetCount()),
      default_stream_(OpenDefaultStream()),
      whole_device_(OpenWholeDevice()),
      default_handle_(default_stream_->GetQueue().GetNative()),
      default_identity_(backend.IdentifyStream(const_cast<void*>(default_handle_))),
      default_alias_(default_handle_),
      bare_streams_(std::make_unique<BareStreams>()),
      library_streams_(std::make_unique<LibraryStreams>()) {
    shared_->SetCaptureScope(traits_.capture_scope);
    whole_device_->ShareSerial(*default_stream_);
}

DeviceContext& DeviceContext::Open(IBackend& backend) {
    RequireRunningProcess();
    const std::lock_guard lock(backend.opening_);
    if (backend.device_context_ == nullptr) {
        std::unique_ptr<DeviceContext> opened(new DeviceContext(backend));
        ListAsOpen(backend, opened->traits_);
        backend.device_context_ = opened.release();
    }
    return *backend.device_context_;
}

DeviceContext::~DeviceContext() {
    if (IsProcessHalted()) return;
    staging_owner_.reset();
    // If that fails the device runs nothing more, and the memory may go.
    if (!raw_allocations_.empty() && default_stream_->HasSafeHandle())
        Succeeds([&] { default_stream_->Finish(); });
    shared_->GetDeferred().ReleaseAll();
    default_stream_->Close(/*has_tickets=*/default_stream_.use_count() > 1);
}

TimelinePtr DeviceContext::AddStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                     StreamKey name) {
    return shared_->AddStream(std::move(queue), kind, backend_.GetNativeContext(), name,
                              /*lasting=*/has_context_wait_);
}

TimelinePtr DeviceContext::OpenDefaultStream() {
    std::shared_ptr<IQueue> queue = backend_.OpenDefaultQueue();
    // The driver's own default stream cannot capture.
    const bool adopted = has_context_wait_ && !traits_.retains_streams && queue->CanCapture();
    return AddStream(std::move(queue), adopted ? Timeline::Kind::Borrowed : Timeline::Kind::Owned);
}

TimelinePtr DeviceContext::OpenWholeDevice() {
    if (has_context_wait_) return AddStream(nullptr, Timeline::Kind::Device);
    return AddStream(MakeAllQueues(shared_, traits_.timed_events_cover_device
                                                ? backend_.CreateQueue(/*timed=*/true)
                                                : nullptr),
                     Timeline::Kind::AllQueues);
}

TimelinePtr DeviceContext::OpenStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                      const StreamOptions& options) {
    TimelinePtr stream = AddStream(std::move(queue), kind);
    if (options.sleeping_waits) stream->MakeWaitsSleep();
    return stream;
}

TimelinePtr DeviceContext::CreateStream(const StreamOptions& options) {
    RequireRunningProcess();
    std::shared_ptr<IQueue> queue;
    if (options.priority == 0) {
        queue = backend_.CreateQueue(options.timing);
    } else if (const auto [lowest, highest] = GetStreamPriorities(backend_);
               options.priority >= lowest && options.priority <= highest) {
        queue =
            backend_.Find<IStreamPriority>()->CreatePriorityQueue(options.timing, options.priority);
    } else {
        throw Unsupported(backend_.Describe() + " has stream priorities from " +
                          std::to_string(lowest) + " to " + std::to_string(highest) + ", not " +
                          std::to_string(options.priority));
    }
    return OpenStream(std::move(queue), Timeline::Kind::Owned, options);
}

bool DeviceContext::RecogniseAsDefault(void* native, const StreamIdentity& identity) noexcept {
    const bool same =
        identity.reliable && default_identity_.reliable && identity.key == default_identity_.key;
    if (same) default_alias_.store(native, std::memory_order_relaxed);
    return same;
}

TimelinePtr DeviceContext::BorrowStream(void* native, const StreamOptions& options) {
    RequireRunningProcess();
    if (options.priority != 0) {
        throw InvalidArgument("a borrowed stream keeps the priority that it was created with");
    }
    const StreamIdentity identity =
        IsDefault(native) ? default_identity_ : backend_.IdentifyStream(native);
    const bool is_default = IsDefault(native) || RecogniseAsDefault(native, identity);
    if (is_default || identity.per_thread) {
        if (!options.sleeping_waits) return is_default ? default_stream_ : nullptr;
        throw InvalidArgument(
            "the default stream and the per-thread handle are shared, so their waits cannot be "
            "made to sleep: use a stream of your own");
    }
    Timeline::Kind kind = Timeline::Kind::Borrowed;
    if (options.handle_outlives || !has_context_wait_) kind = Timeline::Kind::Lasting;
    if (traits_.retains_streams) kind = Timeline::Kind::Owned;
    return OpenStream(backend_.BorrowQueue(native), kind, options);
}

TimelinePtr DeviceContext::NameStream(void* native) {
    RequireRunningProcess();
    if (IsDefault(native)) return default_stream_;
    const StreamIdentity identity = backend_.IdentifyStream(native);
    if (RecogniseAsDefault(native, identity)) return default_stream_;

    // Frees that no event covers need a wait for the whole context to come back.
    Timeline::Kind kind = Timeline::Kind::Anonymous;
    if (identity.reliable && has_context_wait_) kind = Timeline::Kind::Identified;
    if (identity.reliable && traits_.retains_streams) kind = Timeline::Kind::Retained;

    BareStreams::Unused unused;
    TimelinePtr captured;
    TimelinePtr timeline;
    {
        const std::lock_guard lock(mutex_);
        unused = bare_streams_->TakeUnused();
        TimelinePtr& known = bare_streams_->Find(native, identity);
        if (!known)
            known = AddStream(backend_.BorrowQueue(native), kind, {0, native, identity.key});
        timeline = known;
        if (const std::uint64_t missed = missed_seals; missed != seen_missed_seals_) {
            handle_slots_.Clear();
            seen_missed_seals_ = missed;
        }
        const bool keyed = kind != Timeline::Kind::Anonymous;
        handle_slots_.Set(GetName(native, identity),
                          keyed ? timeline->GetKey().slot : StreamKey::kNoSlot,
                          bare_streams_->GetCount());
        if (identity.reliable) captured = bare_streams_->FindAnonymous(native, identity);
    }
    for (const TimelinePtr& forgotten : unused) {
        if (forgotten && !forgotten->IsTransient()) CloseStream(forgotten);
    }
    if (!identity.reliable) timeline->Rejoin();
    if (captured && captured->OwesSeal()) captured->Seal();
    if (timeline->OwesSeal()) timeline->Seal();
    return timeline;
}

TimelinePtr DeviceContext::NameLibraryStream(Library library, void* native, bool lasting) {
    RequireRunningProcess();
    const StreamIdentity identity =
        IsDefault(native) ? default_identity_ : backend_.IdentifyStream(native);
    const bool is_default = IsDefault(native) || RecogniseAsDefault(native, identity);
    if (is_default) native = const_cast<void*>(default_handle_);
    const auto open = [&] {
        TimelinePtr timeline =
            AddStream(backend_.BorrowQueue(native),
                      lasting || is_default ? Timeline::Kind::Lasting : Timeline::Kind::Borrowed);
        timeline->MakeKeepFrees();
        if (is_default) timeline->ShareSerial(*default_stream_);
        return timeline;
    };
    return library_streams_->Find(library, native, identity, open);
}

void DeviceContext::FenceIfManyStreamsHaveGone() {
    if (library_streams_->HaveTooManyGone()) FenceDevice();
}

void DeviceContext::CloseStream(const TimelinePtr& timeline) noexcept {
    if (timeline == default_stream_ || timeline->KeepsFrees()) return;
    shared_->GetCapturable().Remove(*timeline);
    timeline->Close();
    if (has_context_wait_ || timeline->Reached(timeline->Now())) return;
    // With no host memory to list it in, Synchronize could miss its work: so that is done now.
    if (!Succeeds([&] { shared_->GetStreams().KeepUntilDone(timeline); })) {
        Succeeds([&] { timeline->Finish(); });
    }
}

void DeviceContext::ReleaseFinished() noexcept {
    shared_->ReleaseFinished();
}

void DeviceContext::KeepForGraph(Timeline& stream, std::shared_ptr<void> object) {
    auto* const graphs = backend_.Find<IGraphCapture>();
    shared_->GetDeferred().KeepForGraph(
        graphs != nullptr ? graphs->WatchGraph(stream.GetQueue()) : GetEndlessGraph(),
        std::move(object));
}

CopyLog& DeviceContext::OpenCopyLog() {
    const std::lock_guard lock(mutex_);
    if (!copy_log_owner_) copy_log_owner_ = std::make_unique<CopyLog>(*this);
    copy_log_.store(copy_log_owner_.get(), std::memory_order_release);
    return *copy_log_owner_;
}

IStaging& DeviceContext::GetStaging(std::unique_ptr<IStaging> (*make)(DeviceContext&)) {
    if (IStaging* const staging = staging_.load(std::memory_order_acquire)) return *staging;
    const std::lock_guard lock(mutex_);
    if (!staging_owner_) staging_owner_ = make(*this);
    staging_.store(staging_owner_.get(), std::memory_order_release);
    return *staging_owner_;
}

std::shared_ptr<IBackend> KeepAlive(IBackend* backend) {
    if (backend == nullptr) throw InvalidArgument("the backend is null");
    RequireRunningProcess();
    if (std::shared_ptr<IBackend> shared = backend->weak_from_this().lock()) return shared;
    return {std::shared_ptr<IBackend>(), backend};
}

}  // namespace detail

IBackend::IBackend() = default;

IBackend::~IBackend() {
    if (!detail::IsForkedChild()) delete device_context_.load();
}

StreamIdentity IBackend::IdentifyStream(void* native) const {
    return {reinterpret_cast<std::uintptr_t>(native), /*reliable=*/false, /*per_thread=*/false};
}

void* IBackend::GetNativeQueue() const {
    // Opening the default stream on first use changes nothing that a caller can see.
    auto& context = detail::DeviceContext::Of(const_cast<IBackend&>(*this));
    return context.GetDefaultStream()->GetQueue().GetNative();
}

void IBackend::Synchronize() {
    detail::DeviceContext::Of(*this).Synchronize();
}

}  // namespace drv_gpu_lib
