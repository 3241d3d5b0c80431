#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/core/event.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/detail/system/thread_state.hpp"

namespace drv_gpu_lib::detail {

/// Names "all the work enqueued on a stream so far". Later tickets cover earlier ones; 0 covers
/// nothing.
using Ticket = std::uint64_t;

/// How a pool finds the lane of a stream, and makes sure of it, without touching the timeline.
struct StreamKey {
    /// In place of an id: whichever stream the handle was last known as.
    static constexpr std::uint64_t kAnyId = UINT64_MAX;
    static constexpr std::uint32_t kNoSlot = UINT32_MAX;

    /// A small number that no other live timeline has.
    std::uint32_t slot = kNoSlot;
    /// A bare handle and the driver's id for it; for any other stream, its timeline and 0.
    const void* handle = nullptr;
    std::uint64_t id = 0;
};

/// How many calls of Timeline::Seal in the process have met a capture.
DRVGPU_API extern std::atomic<std::uint64_t> missed_seals;

/// The progress of one stream.
///
/// Note [Tickets]
/// Taking a ticket is one load, which is why a free makes no driver call. An event is recorded
/// only when someone needs to know whether a ticket is reached: the open ticket is closed first
/// and the event recorded after, so the event covers all work of everyone who holds that ticket.
///
/// A *transient* handle may be destroyed behind our back. Only a call that names it may use it, and
/// that call records an event by Seal. A ticket that no event covers stays pending until the next
/// Seal or device fence; so does one of a stream that is capturing a graph, or went away during a
/// capture. See Note [The device fence] in device_context.hpp.
///
/// Note [Streams that keep their frees]
/// The pools of PyTorch and CuPy never move a block to another stream, and programs rely on that:
/// they free a tensor that a second stream is reading, and only later make its own stream wait. So
/// these libraries allocate on timelines whose tickets only the device fence reaches. Such a stream
/// reuses its freed memory at once, and grows the pool rather than wait for that of another.
class Timeline {
public:
    enum class Kind : std::uint8_t {
        Owned,       ///< The handle lives as long as the timeline.
        Lasting,     ///< The handle lives until Close.
        Retained,    ///< A bare handle that the queue keeps alive.
        AllQueues,   ///< The whole device, where events on all known queues stand for it.
        Identified,  ///< A transient bare handle, with an id that no later stream gets.
        Anonymous,   ///< A transient bare handle that may by now name another stream.
        Borrowed,    ///< The transient handle of a Stream, or an adopted one.
        Device,      ///< The whole device. Only the device fence reaches its tickets.
        Graph,       ///< The life of a graph. Its one ticket is reached when that has gone.
    };

    /// Keeps Close from returning, and so a lasting handle alive, while it exists. It stays on one
    /// thread, which runs no deferred release meanwhile: a deleter might close the stream.
    class Hold {
    public:
        Hold() = default;
        explicit Hold(Timeline* timeline) noexcept : timeline_(timeline) {}
        explicit operator bool() const noexcept { return timeline_ != nullptr; }

    private:
        struct LetGo {
            void operator()(Timeline* timeline) const noexcept {
                --this_thread.stream_holds;
                --timeline->holds_;
            }
        };
        std::unique_ptr<Timeline, LetGo> timeline_;
    };

    /// `domain` is the native context: streams of one domain can use the same memory. `name` has
    /// the handle and id of a Retained or Identified stream.
    Timeline(std::shared_ptr<IQueue> queue, Kind kind, const void* domain, StreamKey name = {});
    Timeline(const Timeline&) = delete;
    Timeline& operator=(const Timeline&) = delete;
    ~Timeline();

    [[nodiscard]] Ticket Now() const noexcept { return open_.load(std::memory_order_acquire); }
    /// Whether `ticket` is already known to be reached. No driver call.
    [[nodiscard]] bool Reached(Ticket ticket) const noexcept {
        return ticket <= reached_.load(std::memory_order_acquire);
    }
    /// Whether it is reached, or has an event that can be polled without the handle.
    [[nodiscard]] bool IsCovered(Ticket ticket) const noexcept {
        return ticket <= recorded_.load(std::memory_order_acquire) || Reached(ticket);
    }
    /// Whether nothing but the device fence can be counted on to reach it.
    [[nodiscard]] bool NeedsDeviceFence(Ticket ticket) const noexcept {
        return (keeps_frees_ || (IsTransient() && kind_ != Kind::Graph)) && !IsCovered(ticket);
    }

    /// Asks the driver, and does not block.
    DRVGPU_API bool Poll(Ticket ticket);
    /// Blocks until `ticket` is reached. False if no event can cover it.
    DRVGPU_API bool Wait(Ticket ticket);
    /// Holds back the later work of `follower` until `ticket`. False if no event can cover it.
    bool Precede(Ticket ticket, Timeline& follower);
    /// Holds back the later work of this stream until `event`. The host waits if the stream cannot,
    /// and then this gives true.
    bool Follow(IEvent& event);

    /// Blocks until all work enqueued so far is done. False, at once, for a capturing stream.
    [[nodiscard]] bool TryFinish();
    /// The same, but throws InvalidArgument for a capturing stream.
    DRVGPU_API void Finish();
    /// The same, for a caller that keeps the stream open and has found it not capturing.
    void FinishHeld();
    [[nodiscard]] bool IsIdle();
    /// An event after the work so far, for a caller that keeps the stream open.
    [[nodiscard]] Event Record(bool timed = false) const {
        return Event(queue_->Record(timed), Sleeps());
    }
    /// See StreamOptions::sleeping_waits.
    void MakeWaitsSleep() noexcept { sleeps_ = true; }
    [[nodiscard]] bool Sleeps() const noexcept { return sleeps_.load(std::memory_order_relaxed); }
    /// For a new timeline. See Note [Streams that keep their frees].
    void MakeKeepFrees() noexcept { keeps_frees_ = true; }
    [[nodiscard]] bool KeepsFrees() const noexcept { return keeps_frees_; }
    /// Empty once the stream is closing.
    [[nodiscard]] Hold TryHold() noexcept;

    /// Covers the open ticket with an event now, if that is possible.
    DRVGPU_API void Seal() noexcept;
    /// Whether the last Seal met a capture, and so has to be repeated.
    [[nodiscard]] bool OwesSeal() const noexcept { return !IsCovered(sealed_.load()); }
    /// Seals for the last time, unless nobody holds a ticket or the handle is transient. The handle
    /// is never used again.
    void Close(bool has_tickets = true) noexcept;
    /// For an Anonymous handle: orders the stream that it names now after the earlier one.
    void Rejoin();
    /// Closes the open ticket and returns it, to pass to MarkReached after a device-wide wait.
    [[nodiscard]] Ticket Advance() noexcept;
    void MarkReached(Ticket ticket) noexcept;
    /// Whether every sealed ticket is reached. It never touches the stream's handle.
    [[nodiscard]] bool IsSettled();

    /// Only for a caller that knows the stream to be alive.
    [[nodiscard]] IQueue& GetQueue() const noexcept { return *queue_; }
    [[nodiscard]] Kind GetKind() const noexcept { return kind_; }
    [[nodiscard]] bool IsBare() const noexcept {
        return kind_ == Kind::Retained || kind_ == Kind::Identified || kind_ == Kind::Anonymous;
    }
    [[nodiscard]] bool IsWholeDevice() const noexcept {
        return kind_ == Kind::Device || kind_ == Kind::AllQueues;
    }
    [[nodiscard]] bool IsTransient() const noexcept { return kind_ >= Kind::Identified; }
    /// Whether a call that does not name the stream may use its handle.
    [[nodiscard]] bool HasSafeHandle() const noexcept {
        return !IsTransient() || key_.handle == reinterpret_cast<void*>(kPerThreadStream);
    }
    /// Whether it is open and capturing a graph, for such a call. A failure of the driver counts as
    /// a yes, so that a fast path leaves it to the slow one.
    [[nodiscard]] DRVGPU_API bool MayBeCapturing() noexcept;
    /// The thread that last took its handle is the one that may be capturing on it.
    void NoteThread() noexcept {
        if (!IsOnThisThread()) thread_.store(&this_thread, std::memory_order_relaxed);
    }
    [[nodiscard]] bool IsOnThisThread() const noexcept {
        return thread_.load(std::memory_order_relaxed) == &this_thread;
    }
    [[nodiscard]] bool IsClosed() const noexcept { return closed_.load(std::memory_order_acquire); }
    /// IQueue::CanCapture, without the call.
    [[nodiscard]] bool CanCapture() const noexcept { return can_capture_; }
    [[nodiscard]] const StreamKey& GetKey() const noexcept { return key_; }
    [[nodiscard]] const void* GetDomain() const noexcept { return domain_; }
    /// Counts up from 0 over the life of the process.
    [[nodiscard]] std::uint64_t GetSerial() const noexcept { return serial_; }
    /// For a new timeline that a trace shows as the stream `other`.
    void ShareSerial(const Timeline& other) noexcept { serial_ = other.serial_; }

private:
    struct Mark {
        Ticket ticket = 0;
        std::shared_ptr<IEvent> event;
    };

    [[nodiscard]] Mark Cover(Ticket ticket);
    [[nodiscard]] Ticket AdvanceLocked() noexcept;
    void RecordLocked(bool try_idle);
    void RejoinLocked();
    void QueryMarks(Ticket before = UINT64_MAX);
    void FinishOrGiveUp() noexcept;

    // What an allocation and a free read comes first, to share a cache line.
    std::atomic<Ticket> open_{1};
    const std::shared_ptr<IQueue> queue_;
    StreamKey key_;
    const Kind kind_;
    const bool can_capture_;
    bool keeps_frees_ = false;
    std::atomic<bool> closed_{false};

    std::atomic<bool> closing_{false};
    std::atomic<bool> sleeps_{false};
    std::atomic<unsigned> holds_{0};
    std::atomic<Ticket> reached_{0};
    std::atomic<Ticket> recorded_{0};  // the newest ticket that has had an event
    std::atomic<Ticket> sealed_{0};    // the newest ticket that a Seal was asked to cover
    const void* const domain_;
    std::uint64_t serial_;
    std::atomic<const void*> thread_{nullptr};
    std::mutex mutex_;          // for the marks, and for changes of `open_` and `closed_`
    std::vector<Mark> marks_;   // oldest first
    bool owes_rejoin_ = false;  // The last Rejoin met a capture.
};

using TimelinePtr = std::shared_ptr<Timeline>;

}  // namespace drv_gpu_lib::detail
