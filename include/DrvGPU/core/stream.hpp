#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "DrvGPU/core/event.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/native_handles.hpp"
#include "DrvGPU/core/timeline.hpp"

namespace drv_gpu_lib {

struct StreamOptions {
    /// Events of the stream can measure time. They cost more to record.
    bool timing = false;
};

/// An in-order queue of work on one device, made by the library or borrowed from the application.
/// Memory that was allocated on it, or taken for it, may outlive it.
class Stream {
public:
    /// A new stream, which does not order itself against the default one.
    explicit Stream(IBackend& backend, StreamOptions options = {})
        : backend_(detail::KeepAlive(&backend)),
          timeline_(detail::BackendStreams::Create(backend, options.timing)),
          native_(timeline_->GetQueue().GetNative()),
          timing_(options.timing) {}

    /// Wraps a cudaStream_t, hipStream_t or cl_command_queue, which must outlive the result.
    [[nodiscard]] static Stream Borrow(IBackend& backend, void* native,
                                       StreamOptions options = {}) {
        return {backend, native, options};
    }

    Stream(Stream&& other) noexcept = default;
    Stream& operator=(Stream&& other) noexcept {
        if (this != &other) {
            Close();
            backend_ = std::move(other.backend_);
            timeline_ = std::move(other.timeline_);
            native_ = other.native_;
            timing_ = other.timing_;
        }
        return *this;
    }
    /// Does not wait for the stream's work.
    ~Stream() { Close(); }

    /// The cudaStream_t, hipStream_t or cl_command_queue: `stream.GetNative<cudaStream_t>()`.
    template <typename Handle = void*>
    [[nodiscard]] Handle GetNative() const noexcept {
        return static_cast<Handle>(native_);
    }

    [[nodiscard]] IBackend& GetBackend() const {
        if (!backend_) throw InvalidArgument("the Stream was moved from");
        return *backend_;
    }

    /// Blocks until the work enqueued so far is done. Throws DeviceError if it failed.
    void Synchronize() const { GetTimeline()->Finish(); }
    /// Whether the work enqueued so far is done.
    [[nodiscard]] bool IsIdle() const { return GetTimeline()->IsIdle(); }
    /// An event after the work enqueued so far.
    [[nodiscard]] Event Record() const { return Event(GetTimeline()->GetQueue().Record(timing_)); }

    /// Holds later work back until `event`. The host blocks only for an event of another driver
    /// or OpenCL context.
    void WaitFor(const Event& event) const {
        const auto timeline = GetTimeline();
        if (event.Get() != nullptr && !timeline->GetQueue().Await(*event.Get())) event.Wait();
    }

private:
    friend class StreamRef;

    Stream(IBackend& backend, void* native, StreamOptions options)
        : backend_(detail::KeepAlive(&backend)), native_(native), timing_(options.timing) {
        // A per-thread handle is a different stream on each thread, so it is looked up at each use.
        if (!backend.IdentifyStream(native).per_thread) {
            timeline_ = detail::BackendStreams::Borrow(backend, native);
        }
    }

    [[nodiscard]] std::shared_ptr<detail::Timeline> GetTimeline() const {
        detail::RequireRunningProcess();
        return timeline_ ? timeline_ : detail::BackendStreams::Bare(GetBackend(), native_);
    }

    void Close() noexcept {
        if (!timeline_ || detail::IsProcessHalted()) return;
        detail::BackendStreams::Close(*backend_, timeline_);
    }

    std::shared_ptr<IBackend> backend_;
    std::shared_ptr<detail::Timeline> timeline_;
    void* native_ = nullptr;
    bool timing_ = false;
};

/// Names a stream in a call: a Stream, a bare native handle, or, when left empty, the default.
/// A bare handle costs an event at each free, and must outlive the memory tied to it.
/// It refers to a Stream as a string_view does to a string: moving or destroying that voids it.
class StreamRef {
public:
    StreamRef() = default;
    // NOLINTBEGIN(google-explicit-constructor): each of these is a way to write a stream argument.
    StreamRef(const Stream& stream) noexcept : target_(&stream), form_(Form::Object) {}
    StreamRef(const Stream&& temporary) = delete;
    /// A cudaStream_t, hipStream_t or cl_command_queue.
    template <typename Native,
              typename = std::enable_if_t<std::is_same_v<Native*, CUstream_st*> ||
                                          std::is_same_v<Native*, ihipStream_t*> ||
                                          std::is_same_v<Native*, cl_command_queue>>>
    StreamRef(Native* stream) noexcept : target_(stream), form_(Form::Bare) {}
    /// Stream 0 of CUDA and HIP.
    StreamRef(std::nullptr_t /*zero*/) noexcept : form_(Form::Bare) {}
    // NOLINTEND(google-explicit-constructor)

    /// A bare handle held as `void*`.
    [[nodiscard]] static StreamRef FromNative(void* native) noexcept {
        return {static_cast<CUstream_st*>(native)};
    }

    [[nodiscard]] bool IsDefault() const noexcept { return form_ == Form::Default; }
    /// The backend of a Stream; null for the other forms.
    [[nodiscard]] IBackend* GetBackend() const {
        return form_ == Form::Object ? &AsStream().GetBackend() : nullptr;
    }
    [[nodiscard]] bool IsTimed() const noexcept {
        return form_ == Form::Object && AsStream().timing_;
    }

    /// The timeline of a Stream, where that takes no look-up; else null.
    [[nodiscard]] const std::shared_ptr<detail::Timeline>* Peek() const noexcept {
        return form_ == Form::Object && AsStream().timeline_ ? &AsStream().timeline_ : nullptr;
    }

    /// The timeline, as a stream of `backend`. Refuses a Stream of another context.
    [[nodiscard]] std::shared_ptr<detail::Timeline> Resolve(IBackend& backend) const {
        if (form_ == Form::Default) return detail::BackendStreams::Default(backend);
        if (form_ == Form::Bare)
            return detail::BackendStreams::Bare(backend, const_cast<void*>(target_));
        auto timeline = AsStream().GetTimeline();
        if (timeline->GetDomain() != backend.GetNativeContext()) {
            throw InvalidArgument("the stream belongs to " + AsStream().GetBackend().Describe() +
                                  ", in another context than the memory on " + backend.Describe());
        }
        return timeline;
    }

private:
    enum class Form : std::uint8_t { Default, Object, Bare };

    [[nodiscard]] const Stream& AsStream() const noexcept {
        return *static_cast<const Stream*>(target_);
    }

    const void* target_ = nullptr;
    Form form_ = Form::Default;
};

}  // namespace drv_gpu_lib
