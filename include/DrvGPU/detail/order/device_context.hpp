#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/core/traits.hpp"
#include "DrvGPU/detail/order/capture.hpp"
#include "DrvGPU/detail/order/fence.hpp"
#include "DrvGPU/detail/order/handle_slots.hpp"

namespace drv_gpu_lib::detail {

class BareStreams;
class CopyLog;
class LibraryStreams;
class SharedContext;

/// Memory that the copy engine keeps for a backend.
class IStaging {
public:
    virtual ~IStaging() = default;
    virtual void Release() noexcept = 0;
};

/// All that the library keeps for one backend: its streams, the releases that wait for them or for
/// graphs, and its staging. It lives as long as the backend. Thread-safe.
///
/// Note [The device fence]
/// Freed memory is reused after the work that may still use it, and a ticket stands for that work.
/// Memory for which no stream was named may be in use on any stream, so it takes a ticket of the
/// *whole device*. No event covers such a ticket, nor one that a transient handle got in a call
/// that did not name it. FenceDevice reaches them all at once: it waits for all work on the device,
/// and leaves every capture valid. Frees collect until one fence is worth its cost. OpenCL has no
/// such wait, and there events on all known queues cover a ticket of the whole device.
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
    [[nodiscard]] const TimelinePtr& GetWholeDevice() const noexcept { return whole_device_; }

    /// Stream 0 names none either, since it may mean the per-thread stream. Where another stream
    /// was adopted as the default, it names the legacy one.
    [[nodiscard]] bool NamesNoStream(StreamRef stream) const noexcept {
        return stream.IsDefault() ||
               (stream.IsBare() && stream.GetHandle() == nullptr && default_handle_ == nullptr);
    }
    /// Whether a call that enqueues or waits may use the stream without naming it.
    [[nodiscard]] bool CanUse(const Timeline& stream) const noexcept {
        return stream.HasSafeHandle() || &stream == default_stream_.get();
    }
    [[nodiscard]] TimelinePtr CreateStream(const StreamOptions& options);
    /// Null for a per-thread handle.
    [[nodiscard]] TimelinePtr BorrowStream(void* native, const StreamOptions& options);
    /// The same timeline for each call that names the same stream.
    [[nodiscard]] TimelinePtr NameStream(void* native);
    /// As NameStream, for a timeline that keeps its frees. A `lasting` handle is never destroyed.
    [[nodiscard]] TimelinePtr NameLibraryStream(Library library, void* native, bool lasting);
    /// For a slow allocation on such a timeline.
    void FenceIfManyStreamsHaveGone();
    /// For the end of a stream from CreateStream or BorrowStream.
    void CloseStream(const TimelinePtr& timeline) noexcept;

    /// The key of a stream that may be allocated on now, with no lock; of the whole device, if none
    /// is named. It has no slot if the stream is capturing, or is a bare handle that NameStream has
    /// to look at. Kernels cannot reach Host memory, so that stays with the default stream.
    [[nodiscard, gnu::always_inline]] StreamKey FindForAllocation(StreamRef stream,
                                                                  MemoryType type) const {
        if (stream.IsBare() && !IsDefault(stream.GetHandle())) return Identify(stream.GetHandle());
        const Timeline* const timeline = Peek(stream);
        if (timeline == nullptr || !AdmitsAllocation(*timeline)) return {};
        const bool unnamed = NamesNoStream(stream) && type != MemoryType::Host;
        return unnamed ? whole_device_->GetKey() : timeline->GetKey();
    }

    /// The key of a stream for a free, or no slot if it is capturing. If a handle names a new
    /// stream by now, the earlier one has been destroyed and is never sealed again, so a block that
    /// is taken for that one's waits for the device fence, which is safe.
    [[nodiscard, gnu::always_inline]] StreamKey FindForFree(StreamRef stream) const noexcept {
        try {
            if (NamesNoStream(stream)) return whole_device_->GetKey();
            if (stream.IsBare() && !IsDefault(stream.GetHandle())) {
                const std::uint32_t slot =
                    handle_slots_.Find(reinterpret_cast<std::uintptr_t>(stream.GetHandle()));
                if (slot == StreamKey::kNoSlot || backend_.IsHandleCapturing(stream.GetHandle()))
                    return {};
                return {slot, stream.GetHandle(), StreamKey::kAnyId};
            }
            const Timeline* const timeline = Peek(stream);
            return timeline != nullptr && AdmitsAllocation(*timeline) ? timeline->GetKey()
                                                                      : StreamKey();
        } catch (...) {
            return {};  // The slow path meets the driver's failure again, and reports it.
        }
    }

    /// Whether a free that does not name `stream` may be inside a capture that used the memory. For
    /// the whole device, that is a capture on one of this thread's Streams.
    [[nodiscard]] bool MayBeFreedInCapture(Timeline& stream) const noexcept {
        if (!stream.IsWholeDevice()) return stream.CanCapture() && stream.MayBeCapturing();
        return capturable_count_.load(std::memory_order_relaxed) != 0 && MayThisThreadBeCapturing();
    }

    /// Adds what a free must wait for if the memory may be in use on `stream`: the work so far, and
    /// the life of any graph that is being captured there. `named` says that the call names it.
    void OrderFree(const TimelinePtr& stream, bool named, FenceSet& fences);

    /// As IBackend::Synchronize. `by_fence` keeps the captures of unknown streams valid too.
    DRVGPU_API void Synchronize(bool by_fence = false);
    /// See Note [The device fence].
    DRVGPU_API void FenceDevice();
    /// FenceDevice for a release, which has to go on. A device that fails twice runs nothing more.
    DRVGPU_API void FenceDeviceOrGiveUp() noexcept;
    /// Whether the last fence ended so recently that another would take a real share of the time.
    [[nodiscard]] bool HasJustFenced() const noexcept;
    /// Whether FenceDevice would return at once. `may_be_idle` is a cheaper test, to try first.
    [[nodiscard]] bool IsIdle(const std::function<bool()>& may_be_idle);
    /// Waits for a stream in a call that does not name it: by the device fence, if its handle may
    /// have gone. Throws InvalidArgument for a stream that is seen to be capturing.
    DRVGPU_API void FinishUnnamed(Timeline& stream);
    /// Waits for `fences`, by the device fence if no event covers them. False if a graph is left.
    DRVGPU_API bool Await(const FenceSet& fences);

    /// These run destructors, so the caller holds no lock. See DeferredReleases. Memory outside the
    /// pools has no list to wait in, so for fences that no event covers the first one waits.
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
    /// How many MemoryManagers are open on the backend.
    [[nodiscard]] std::atomic<unsigned>& GetManagerCount() noexcept { return managers_; }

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
    [[nodiscard]] IStaging& GetStaging(std::unique_ptr<IStaging> (*make)(DeviceContext&));
    void ReleaseStaging() noexcept {
        if (IStaging* const staging = staging_.load(std::memory_order_acquire)) staging->Release();
    }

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

    [[nodiscard]] DRVGPU_API bool MayThisThreadBeCapturing() const noexcept;
    /// Waits for all work by the device fence, or else by the driver's own wait, and marks every
    /// ticket as reached.
    void AwaitAll(bool by_fence);
    [[nodiscard]] TimelinePtr OpenDefaultStream();
    [[nodiscard]] TimelinePtr OpenWholeDevice();
    [[nodiscard]] TimelinePtr OpenStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                         const StreamOptions& options);
    [[nodiscard]] TimelinePtr AddStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                        StreamKey name = {});

    IBackend& backend_;
    const BackendTraits traits_;
    const bool has_context_wait_;
    const std::shared_ptr<SharedContext> shared_;
    const std::atomic<std::size_t>& pending_releases_;
    const std::atomic<std::size_t>& capturable_count_;
    const TimelinePtr default_stream_;
    const TimelinePtr whole_device_;
    const void* const default_handle_;
    const StreamIdentity default_identity_;
    std::atomic<const void*> default_alias_;
    HandleSlots handle_slots_;
    /// After a missed seal every handle goes through NameStream once, which repeats it.
    std::atomic<std::uint64_t> seen_missed_seals_{0};
    std::atomic<IStaging*> staging_{nullptr};
    std::atomic<CopyLog*> copy_log_{nullptr};

    std::atomic<unsigned> managers_{0};
    std::atomic<std::chrono::steady_clock::time_point> last_fence_{};
    alignas(64) std::mutex mutex_;
    const std::unique_ptr<BareStreams> bare_streams_;
    const std::unique_ptr<LibraryStreams> library_streams_;
    std::unordered_map<void*, Allocation> raw_allocations_;
    std::unique_ptr<IStaging> staging_owner_;
    std::unique_ptr<CopyLog> copy_log_owner_;
};

}  // namespace drv_gpu_lib::detail
