#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/core/traits.hpp"
#include "DrvGPU/detail/order/capture.hpp"
#include "DrvGPU/detail/order/fence.hpp"
#include "DrvGPU/detail/order/handle_slots.hpp"

namespace drv_gpu_lib::detail {

class BareStreams;
class CopyLog;
class SharedContext;

/// All that the library keeps for one backend: its streams, the releases that wait for them or for
/// graphs, and its staging. It lives as long as the backend. Thread-safe.
class DeviceContext {
public:
    /// Opens the default stream on first use.
    [[nodiscard]] static DeviceContext& Of(IBackend& backend) {
        DeviceContext* const context = backend.device_context_.load(std::memory_order_acquire);
        return context != nullptr ? *context : Open(backend);
    }

    DeviceContext(const DeviceContext&) = delete;
    DeviceContext& operator=(const DeviceContext&) = delete;
    /// It runs after the backend's derived class has gone.
    ~DeviceContext();

    [[nodiscard]] IBackend& GetBackend() const noexcept { return backend_; }
    [[nodiscard]] const BackendTraits& GetTraits() const noexcept { return traits_; }

    [[nodiscard]] const TimelinePtr& GetDefaultStream() const noexcept { return default_stream_; }
    [[nodiscard]] TimelinePtr CreateStream(const StreamOptions& options);
    /// Null for a per-thread handle.
    [[nodiscard]] TimelinePtr BorrowStream(void* native, const StreamOptions& options);
    /// The same timeline for each call that names the same stream.
    [[nodiscard]] TimelinePtr NameStream(void* native);
    /// For the end of a stream from CreateStream or BorrowStream.
    void CloseStream(const TimelinePtr& timeline) noexcept;

    /// The key of a stream that may be allocated on now, with no lock. It has no slot if the stream
    /// is capturing, or is a bare handle that NameStream has to look at.
    [[nodiscard, gnu::always_inline]] StreamKey FindForAllocation(StreamRef stream) const {
        if (stream.IsBare() && !IsDefault(stream.GetHandle())) return Identify(stream.GetHandle());
        const Timeline* const timeline = Peek(stream);
        return timeline != nullptr && AdmitsAllocation(*timeline) ? timeline->GetKey()
                                                                  : StreamKey();
    }

    /// The same for a free, with no driver call. If a handle names a new stream by now, the earlier
    /// one has been destroyed and is never sealed again, so a block that is taken for that one's
    /// waits for the whole device, which is safe.
    [[nodiscard, gnu::always_inline]] StreamKey FindForFree(StreamRef stream) const noexcept {
        if (stream.IsBare() && !IsDefault(stream.GetHandle())) {
            const auto name = reinterpret_cast<std::uintptr_t>(stream.GetHandle());
            return {handle_slots_.Find(name), stream.GetHandle(), StreamKey::kAnyId};
        }
        const Timeline* const timeline = Peek(stream);
        return timeline != nullptr ? timeline->GetKey() : StreamKey();
    }

    /// As IBackend::Synchronize.
    void Synchronize();
    /// Waits for `fences`, and says whether all are reached. For the frees of a transient handle
    /// that no event covers it waits for the whole device, unless that may break a capture.
    DRVGPU_API bool Await(const FenceSet& fences);
    /// For when Synchronize is refused: waits for each Stream that is not capturing a graph.
    DRVGPU_API void FinishWhatCanBe();

    /// These run destructors, so the caller holds no lock. See DeferredReleases.
    void ReleaseAfter(FenceSet fences, std::shared_ptr<void> object) noexcept;
    DRVGPU_API void ReleaseFinished() noexcept;
    /// For fast paths. It does not ask after live graphs, or after the releases of other contexts.
    void ReleaseFinishedIfAny() noexcept {
        if (pending_releases_.load(std::memory_order_relaxed) != 0 ||
            graph_has_ended.load(std::memory_order_relaxed)) {
            ReleaseFinished();
        }
    }
    /// Keeps `object` until the graph that `stream` is capturing, and its instances, are gone.
    void KeepForGraph(Timeline& stream, std::shared_ptr<void> object);
    /// For a release that may come after the backend's end.
    [[nodiscard]] const std::shared_ptr<SharedContext>& GetShared() const noexcept {
        return shared_;
    }

    /// One call of the driver. It waits for no other memory, so the caller may hold a lock.
    [[nodiscard]] Allocation AllocateOnce(const AllocationRequest& request);
    /// For memory outside the pools. It keeps the frees that are pending from piling up.
    [[nodiscard]] Allocation AllocateUnpooled(const AllocationRequest& request);
    /// Runs the releases that are due, and waits for the others if there are more than `most`.
    void LimitPendingReleases(std::size_t most) noexcept;
    /// Waits until what was freed outside the pools is back with the driver.
    void AwaitUnpooledFrees() noexcept;

    /// The copy engine's staging, made by `make` on first use.
    [[nodiscard]] void* GetStaging(std::shared_ptr<void> (*make)(DeviceContext&));

    /// There is none until a manager that traces has opened it.
    [[nodiscard]] CopyLog& OpenCopyLog();
    [[nodiscard]] CopyLog* FindCopyLog() const noexcept {
        return copy_log_.load(std::memory_order_acquire);
    }

private:
    friend class drv_gpu_lib::IBackend;

    explicit DeviceContext(IBackend& backend);
    [[nodiscard]] DRVGPU_API static DeviceContext& Open(IBackend& backend);

    [[nodiscard]] bool IsDefault(const void* native) const noexcept {
        return native == default_handle_ ||
               native == default_alias_.load(std::memory_order_relaxed);
    }
    /// Whether it is the default stream under another handle. If so, IsDefault learns of that.
    [[nodiscard]] bool RecogniseAsDefault(void* native, const StreamIdentity& identity) noexcept;

    /// For the default stream in any spelling, or a Stream.
    [[nodiscard]] const Timeline* Peek(StreamRef stream) const noexcept {
        if (stream.IsDefault() || stream.IsBare()) return default_stream_.get();
        const TimelinePtr* const timeline = stream.Peek();
        return timeline != nullptr ? timeline->get() : nullptr;
    }

    [[nodiscard]] StreamKey Identify(void* native) const {
        if (!traits_.identifies_outside_captures || missed_seals != seen_missed_seals_) return {};
        const StreamIdentity identity = backend_.IdentifyStream(native);
        if (!identity.reliable) return {};
        return {handle_slots_.Find(GetName(native, identity)), native, identity.key};
    }

    [[nodiscard]] TimelinePtr AddStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                        StreamKey name = {});

    IBackend& backend_;
    const BackendTraits traits_;
    const bool has_context_wait_;
    const std::shared_ptr<SharedContext> shared_;
    const std::atomic<std::size_t>& pending_releases_;
    const TimelinePtr default_stream_;
    const void* const default_handle_;
    const StreamIdentity default_identity_;
    std::atomic<const void*> default_alias_;
    HandleSlots handle_slots_;
    /// After a missed seal every handle goes through NameStream once, which repeats it.
    std::atomic<std::uint64_t> seen_missed_seals_{0};
    std::atomic<void*> staging_{nullptr};
    std::atomic<CopyLog*> copy_log_{nullptr};

    alignas(64) std::mutex mutex_;
    const std::unique_ptr<BareStreams> bare_streams_;
    std::unordered_map<void*, Allocation> raw_allocations_;
    std::shared_ptr<void> staging_owner_;
    std::unique_ptr<CopyLog> copy_log_owner_;
};

}  // namespace drv_gpu_lib::detail
