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

class Stream;

namespace detail {
class DeviceContext;
class Timeline;

/// Each has a pool of its own, so a program may free for one while the other allocates.
enum class Library : std::uint8_t { PyTorch, CuPy };

/// A stream of such a library, only for raw blocks: see Note [Streams that keep their frees].
/// Stream 0 is the legacy one. A `lasting` handle is never destroyed.
[[nodiscard]] DRVGPU_API Stream BorrowLibraryStream(IBackend& backend, Library library,
                                                    void* native, bool lasting);

/// Whether stream 0 means the per-thread stream in this source file. It differs from file to file,
/// so it is only ever a template's default argument.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(HIP_API_PER_THREAD_DEFAULT_STREAM)
constexpr bool kZeroIsPerThread = true;
#else
constexpr bool kZeroIsPerThread = false;
#endif

/// The handles that CUDA and HIP give a fixed meaning.
inline constexpr std::uintptr_t kLegacyStream = 1;
inline constexpr std::uintptr_t kPerThreadStream = 2;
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
    /// For Stream::Borrow: a promise that the handle outlives the Stream. The library may then use
    /// it in any call, as it does a stream of its own, and never waits for the whole device in its
    /// place.
    bool handle_outlives = false;
};

/// The priorities that a new Stream may have: only 0 where the driver has none.
[[nodiscard]] DRVGPU_API PriorityRange GetStreamPriorities(IBackend& backend);

/// An in-order queue of work on one device, made by the library or borrowed from the application.
/// Memory that was allocated on it, or taken for it, may outlive it.
class DRVGPU_API Stream {
public:
    /// A new stream, which does not order itself against the default one.
    explicit Stream(IBackend& backend, StreamOptions options = {});

    /// Wraps a cudaStream_t, hipStream_t or cl_command_queue, which may be destroyed after the last
    /// call that names the result. Throws InvalidArgument for a priority, which is the handle's
    /// own, and for sleeping waits on the default stream or the per-thread handle, which others
    /// share.
    template <bool ZeroIsPerThread = detail::kZeroIsPerThread>
    [[nodiscard]] static Stream Borrow(IBackend& backend, void* native,
                                       StreamOptions options = {}) {
        const bool per_thread =
            ZeroIsPerThread && native == nullptr && backend.Find<IGraphCapture>() != nullptr;
        return {backend, per_thread ? reinterpret_cast<void*>(detail::kPerThreadStream) : native,
                options};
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
    /// Does not wait for the stream's work, unless another thread is in a blocking copy on it. The
    /// end of a CUDA or HIP backend does.
    ~Stream() { Close(); }

    /// The cudaStream_t, hipStream_t or cl_command_queue: `stream.GetNative<cudaStream_t>()`.
    template <typename Handle = void*>
    [[nodiscard]] Handle GetNative() const noexcept {
        NoteThread();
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
    friend Stream detail::BorrowLibraryStream(IBackend& backend, detail::Library library,
                                              void* native, bool lasting);

    Stream(IBackend& backend, void* native, StreamOptions options);
    Stream(IBackend& backend, void* native, std::shared_ptr<detail::Timeline> timeline);

    [[nodiscard]] std::shared_ptr<detail::Timeline> GetTimeline() const;
    void Close() noexcept;
    void NoteThread() const noexcept;

    std::shared_ptr<IBackend> backend_;
    /// Null for a per-thread handle: that is a different stream on each thread.
    std::shared_ptr<detail::Timeline> timeline_;
    void* native_ = nullptr;
    bool timing_ = false;
};

/// Names a stream in a call: a Stream, or a bare native handle. Left empty, or given stream 0, it
/// names none: work goes to the default stream, and memory is safe on every stream.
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
                                          std::is_same_v<Native*, cl_command_queue>>,
              bool ZeroIsPerThread = detail::kZeroIsPerThread>
    StreamRef(Native* stream) noexcept : target_(stream), form_(Form::Bare) {
        if (ZeroIsPerThread && stream == nullptr && !std::is_same_v<Native*, cl_command_queue>)
            target_ = reinterpret_cast<void*>(detail::kPerThreadStream);
    }
    /// Stream 0 of CUDA and HIP.
    StreamRef(std::nullptr_t /*zero*/) noexcept : form_(Form::Bare) {}
    // NOLINTEND(google-explicit-constructor)

    /// A bare handle held as `void*`.
    [[nodiscard]] static StreamRef FromNative(void* native) noexcept {
        StreamRef stream(nullptr);
        stream.target_ = native;
        return stream;
    }

    /// As FromNative, for a library whose stream 0 is always the legacy stream of CUDA or HIP.
    [[nodiscard]] static StreamRef FromNativeOrLegacy(void* native) noexcept {
        return FromNative(native != nullptr ? native
                                            : reinterpret_cast<void*>(detail::kLegacyStream));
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
