#include "DrvGPU/memory/sharing.hpp"

#include <chrono>
#include <future>
#include <string>
#include <thread>

#include "src/core/protected_ranges.hpp"
#include "src/core/shared_pages.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/memory/event_recorders.hpp"
#include "src/memory/shared_message.hpp"
#include "src/storage/unpooled_storage.hpp"
#include "src/system/sockets.hpp"

namespace drv_gpu_lib {
namespace {

using detail::SharedMessage;

const char* NameApi(SharedKind kind) noexcept {
    if (kind == SharedKind::Host) return "the host";
    return kind == SharedKind::Cuda ? "CUDA" : "HIP";
}

/// Throws Unsupported unless `backend` can open that kind of object, and is on the sender's device.
void RequireOpenable(const SharedMessage& message, const IBackend& backend, bool opens_kind) {
    const std::string own = detail::NameSharedDevice(backend.GetDeviceInfo());
    std::string reason;
    if (!opens_kind) {
        reason = std::string("it is one of ") + NameApi(message.pages.kind);
    } else if (message.pages.kind != SharedKind::Host && message.device != own) {
        reason = "it is on another device: " + detail::QuoteForMessage(message.device, 80) +
                 ", not '" + own + "'";
    } else {
        return;
    }
    const bool is_buffer = message.subject == SharedMessage::Subject::Buffer;
    throw Unsupported(backend.Describe() + " cannot use the shared " +
                      (is_buffer ? "buffer" : "event") + ", because " + reason +
                      (is_buffer ? "; use Copy instead" : ""));
}

SharedMessage DescribeBuffer(IMemoryBuffer& buffer) {
    detail::RequireRunningProcess();
    detail::Storage* const storage = detail::GetStorage(buffer);
    if (storage == nullptr || (storage->GetFlags() & MemoryFlags::Shareable) == 0) {
        // A device that can share nothing says so, since the flag would not help.
        if (storage != nullptr)
            static_cast<void>(detail::MeasureShareable(storage->GetBackend(), 1));
        throw InvalidArgument(
            "the buffer's pages may hold other data: allocate it with MemoryFlags::Shareable");
    }
    const std::optional<SharedPages> pages =
        storage->GetSize() == 0 ? SharedPages{}
                                : detail::FindSharedPages(storage->GetBlock().pointer);
    if (!pages || storage->FindWhole() != nullptr) {
        throw InvalidArgument("a slice cannot be shared: share a whole buffer");
    }
    storage->Wait();
    return {SharedMessage::Subject::Buffer, *pages, storage->GetSize(),
            detail::NameSharedDevice(storage->GetBackend().GetDeviceInfo())};
}

std::shared_ptr<IMemoryBuffer> OpenBuffer(const SharedMessage& message, MemoryManager& memory) {
    const std::shared_ptr<IBackend> backend = detail::KeepAlive(&memory.GetBackend());
    detail::DeviceContext& device = detail::DeviceContext::Of(*backend);
    Allocation pages;
    if (message.size != 0) {
        auto* const sharing = backend->Find<ISharedMemory>();
        RequireOpenable(message, *backend,
                        sharing != nullptr && sharing->CanOpen(message.pages.kind));
        device.LimitPendingReleases(detail::kMostPendingShares);
        pages = detail::ListSharedPages(sharing->OpenShared(message.pages));
        detail::ProtectFromRawFree(pages, MemoryType::Device);
    }
    return std::make_shared<GPUBuffer>(detail::UnpooledStorage::Make(
        pages.block, message.size, MemoryType::Device, MemoryFlags::Shareable,
        {backend, {}, pages.owner, /*foreign=*/true, /*awaited=*/true}));
}

void Send(int socket, const SharedHandle& handle) {
    detail::SendMessage(socket, handle.bytes.data(), handle.bytes.size(), handle.descriptor);
}

/// The handle names `descriptor`.
SharedHandle Receive(int socket, SharedMessage::Subject subject, detail::Descriptor& descriptor) {
    detail::RequireRunningProcess();
    SharedHandle handle;
    detail::Received received =
        detail::ReceiveMessage(socket, handle.bytes.data(), handle.bytes.size());
    descriptor = std::move(received.descriptor);
    handle.descriptor = descriptor.Get();
    static_cast<void>(detail::DecodeMessage(handle, received.bytes, subject));
    return handle;
}

ISharedEvents& GetSharedEvents(IBackend& backend) {
    auto* const events = backend.Find<ISharedEvents>();
    if (events == nullptr)
        throw Unsupported(backend.Describe() + " has no events for other processes");
    return *events;
}

IQueue& GetQueueOutsideCapture(const detail::TimelinePtr& stream) {
    detail::RefuseInCapture(*stream, detail::Uncapturable::SharedEvent);
    return stream->GetQueue();
}

}  // namespace

SharedHandle ExportBuffer(IMemoryBuffer& buffer) {
    return detail::EncodeMessage(DescribeBuffer(buffer));
}

std::shared_ptr<IMemoryBuffer> ImportBuffer(const SharedHandle& handle, MemoryManager& memory) {
    return OpenBuffer(
        detail::DecodeMessage(handle, handle.bytes.size(), SharedMessage::Subject::Buffer), memory);
}

void SendBuffer(int socket, IMemoryBuffer& buffer) {
    Send(socket, ExportBuffer(buffer));
}

std::shared_ptr<IMemoryBuffer> ReceiveBuffer(int socket, MemoryManager& memory) {
    // A message is lost if its descriptor finds no room.
    detail::DeviceContext::Of(memory.GetBackend()).ReleaseFinished();
    detail::Descriptor descriptor;
    return ImportBuffer(Receive(socket, SharedMessage::Subject::Buffer, descriptor), memory);
}

std::shared_ptr<IMemoryBuffer> ShareBuffer(IMemoryBuffer& buffer, MemoryManager& other) {
    return OpenBuffer(DescribeBuffer(buffer), other);
}

SharedEvent::SharedEvent(IBackend& backend)
    : backend_(detail::KeepAlive(&backend)), event_(GetSharedEvents(backend).CreateSharedEvent()) {
    if (GetSharedEvents(backend).GetSharedKind() != SharedKind::Host)
        recorders_ = std::make_shared<detail::EventRecorders>(backend_, -1);
}

ISharedEvent& SharedEvent::Get() const {
    detail::RequireRunningProcess();
    if (!event_) throw InvalidArgument("the SharedEvent was moved from");
    return *event_;
}

void SharedEvent::Record(StreamRef stream) const {
    ISharedEvent& event = Get();
    const detail::TimelinePtr timeline = stream.Resolve(*backend_);
    IQueue& queue = GetQueueOutsideCapture(timeline);
    if (recorders_) recorders_->BeginRecord();
    event.Record(queue);
    if (recorders_) recorders_->EndRecord(timeline);
}

void SharedEvent::EnqueueWait(StreamRef stream) const {
    ISharedEvent& event = Get();
    IQueue& queue = GetQueueOutsideCapture(stream.Resolve(*backend_));
    if (!IsReady()) event.Precede(queue);
}

void SharedEvent::Wait() const {
    if (!recorders_) return Get().Wait();
    // The driver's wait cannot be given up, so we poll.
    const std::uint64_t records = recorders_->CountRecords();
    for (; recorders_->CountRecords() == records; std::this_thread::yield()) {
        if (IsReady()) return;
    }
    // A query is about the newest record, so a steady recorder might never let one succeed. The
    // driver's wait then runs on a thread that we can leave behind.
    std::packaged_task<void()> wait([event = event_] { event->Wait(); });
    std::future<void> over = wait.get_future();
    std::thread(std::move(wait)).detach();
    while (over.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout) {
        if (IsReady()) return;
    }
    over.get();
}

bool SharedEvent::IsReady() const {
    if (Get().Query()) return true;
    if (!recorders_ || !recorders_->HasRecorderGone()) return false;
    if (Get().Query()) return true;  // It may have ended after its record completed.
    throw DeviceError(
        "the process that recorded the SharedEvent ended before the record completed");
}

SharedHandle SharedEvent::Export() const {
    const IpcHandle handle = Get().GetHandle();
    return detail::EncodeMessage({SharedMessage::Subject::Event,
                                  {GetSharedEvents(*backend_).GetSharedKind(), 0,
                                   recorders_ ? recorders_->GetDescriptor() : -1, handle},
                                  0,
                                  detail::NameSharedDevice(backend_->GetDeviceInfo())});
}

SharedEvent SharedEvent::Import(const SharedHandle& handle, IBackend& backend) {
    std::shared_ptr<IBackend> alive = detail::KeepAlive(&backend);
    const SharedMessage message =
        detail::DecodeMessage(handle, handle.bytes.size(), SharedMessage::Subject::Event);
    ISharedEvents& events = GetSharedEvents(backend);
    RequireOpenable(message, backend, events.GetSharedKind() == message.pages.kind);
    auto recorders = handle.descriptor < 0
                         ? nullptr
                         : std::make_shared<detail::EventRecorders>(alive, handle.descriptor);
    return {std::move(alive), events.OpenSharedEvent(message.pages.handle), std::move(recorders)};
}

void SendEvent(int socket, const SharedEvent& event) {
    Send(socket, event.Export());
}

SharedEvent ReceiveEvent(int socket, IBackend& backend) {
    detail::Descriptor descriptor;
    return SharedEvent::Import(Receive(socket, SharedMessage::Subject::Event, descriptor), backend);
}

}  // namespace drv_gpu_lib
