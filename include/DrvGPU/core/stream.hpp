#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/event.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/native_handles.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

namespace detail {
class DeviceContext;
class Timeline;
}  // namespace detail

struct StreamOptions {
    /// Events of the stream can measure time. They cost more to record.
    bool timing = false;
    /// The device starts the waiting kernels of a higher one first. It interrupts none that runs.
    /// A value outside GetStreamPriorities throws Unsupported.
    int priority = 0;
    /// The library's waits for the stream and its events sleep, where the driver's may spin. They
    /// end later: by some tens of microseconds and an eighth of the wait, and 1 ms at most.
    bool sleeping_waits = false;
};

/// The priorities that a new Stream may have: only 0 where the driver has none.
[[nodiscard]] DRVGPU_API PriorityRange GetStreamPriorities(IBackend& backend);

/// An in-order queue of work on one device, made by the library or borrowed from the application.
/// Memory that was allocated on it, or taken for it, may outlive it.
class DRVGPU_API Stream {
public:
    /// A new stream, which does not order itself against the default one.
    explicit Stream(IBackend& backend, StreamOptions options = {});

    /// Wraps a cudaStream_t, hipStream_t or cl_command_queue, which must outlive the result. Throws
    /// InvalidArgument for a priority, which is the handle's own, and for sleeping waits on the
    /// default stream or the per-thread handle, which others share.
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
    /// Does not wait for the stream's work, unless another thread is in a blocking copy on it. On
    /// AMD, the end of its backend does.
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
    void Synchronize() const;
    /// Whether the work enqueued so far is done. OpenCL has no such query, so on a loaded machine
    /// it may say no for a stream that is idle; a yes is always true.
    [[nodiscard]] bool IsIdle() const;
    /// An event after the work enqueued so far.
    [[nodiscard]] Event Record() const;

    /// Holds later work back until `event`. The host blocks only for an event of another driver
    /// or OpenCL context, and on AMD for one whose stream has since begun a graph capture.
    void WaitFor(const Event& event) const;

private:
    friend class StreamRef;

    Stream(IBackend& backend, void* native, StreamOptions options);

    [[nodiscard]] std::shared_ptr<detail::Timeline> GetTimeline() const;
    void Close() noexcept;

    std::shared_ptr<IBackend> backend_;
    /// Null for a per-thread handle: that is a different stream on each thread.
    std::shared_ptr<detail::Timeline> timeline_;
    void* native_ = nullptr;
    bool timing_ = false;
};

/// Names a stream in a call: a Stream, a bare native handle, or, when left empty, the default.
/// A bare handle must outlive the memory tied to it.
/// It refers to a Stream as a string_view does to a string: moving or destroying that voids it.
class DRVGPU_API StreamRef {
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
    [[nodiscard]] std::shared_ptr<detail::Timeline> Resolve(IBackend& backend) const;

private:
    friend class detail::DeviceContext;

    enum class Form : std::uint8_t { Default, Object, Bare };

    [[nodiscard]] bool IsBare() const noexcept { return form_ == Form::Bare; }
    [[nodiscard]] void* GetHandle() const noexcept { return const_cast<void*>(target_); }
    [[nodiscard]] const Stream& AsStream() const noexcept {
        return *static_cast<const Stream*>(target_);
    }

    const void* target_ = nullptr;
    Form form_ = Form::Default;
};

}  // namespace drv_gpu_lib
