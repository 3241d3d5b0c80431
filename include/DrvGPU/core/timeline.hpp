#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/core/queue.hpp"

namespace drv_gpu_lib::detail {

/// Names "all the work enqueued on a stream so far". Later tickets cover earlier ones; 0 covers
/// nothing.
using Ticket = std::uint64_t;

/// The progress of one stream.
///
/// Note [Tickets]
/// Taking a ticket is one load, which is why a free makes no driver call. An event is recorded
/// only when someone needs to know whether a ticket is reached: the open ticket is closed first
/// and the event recorded after, so the event covers all work of everyone who holds that ticket.
/// A bare native handle may be destroyed behind our back, so its timeline is *eager*: whoever
/// takes a ticket seals it at once, and nobody else touches the handle.
///
/// A ticket that no event covers cannot be reached while the stream captures a graph, or if the
/// stream went away during a capture. It then stays pending until the next device-wide wait.
class Timeline {
public:
    /// A Known stream tells us before it goes, by Close.
    enum class Kind : std::uint8_t { Known, Bare };

    /// `domain` is the native context: streams of one domain can use the same memory.
    Timeline(std::shared_ptr<IQueue> queue, Kind kind, const void* domain);

    [[nodiscard]] Ticket Now() const noexcept { return open_.load(std::memory_order_acquire); }
    /// Whether `ticket` is already known to be reached. No driver call.
    [[nodiscard]] bool Reached(Ticket ticket) const noexcept {
        return ticket <= reached_.load(std::memory_order_acquire);
    }
    /// Asks the driver, and does not block.
    bool Poll(Ticket ticket);
    /// Blocks until `ticket` is reached. False if no event can cover it.
    bool Wait(Ticket ticket);
    /// Holds back the later work of `follower` until `ticket`. False if no event can cover it.
    bool Precede(Ticket ticket, Timeline& follower);

    /// Blocks until all work enqueued so far is done. Refuses a capturing stream.
    void Finish();
    /// The same, for a caller that has just found the stream open and not capturing.
    void FinishUncaptured();
    [[nodiscard]] bool IsIdle();

    /// Covers the open ticket with an event now, if that is possible.
    void Seal() noexcept;
    /// Whether the last Seal met a capture, and so has to be repeated.
    [[nodiscard]] bool OwesSeal() const noexcept {
        return owes_seal_.load(std::memory_order_relaxed);
    }
    /// Seals for the last time, unless nobody holds a ticket. The handle is never used again.
    void Close(bool has_tickets = true) noexcept;
    /// For a bare handle that may by now name another stream: orders that after the earlier one.
    void Rejoin();
    /// Closes the open ticket and returns it, to pass to MarkReached after a device-wide wait.
    [[nodiscard]] Ticket Advance() noexcept;
    void MarkReached(Ticket ticket) noexcept;
    /// Whether every sealed ticket is reached. It never touches the stream's handle.
    [[nodiscard]] bool IsSettled();

    /// Only for a caller that knows the stream to be alive.
    [[nodiscard]] IQueue& GetQueue() const noexcept { return *queue_; }
    [[nodiscard]] bool IsClosed() const noexcept { return closed_.load(std::memory_order_acquire); }
    [[nodiscard]] bool IsBare() const noexcept { return kind_ == Kind::Bare; }
    [[nodiscard]] bool IsCapturing() const { return can_capture_ && queue_->IsCapturing(); }
    /// As IsCapturing, for a caller that does not know whether the handle is alive.
    [[nodiscard]] bool IsKnownToCapture();
    [[nodiscard]] const void* GetDomain() const noexcept { return domain_; }
    /// Counts up from 0 over the life of the process.
    [[nodiscard]] std::uint64_t GetSerial() const noexcept { return serial_; }

private:
    struct Mark {
        Ticket ticket = 0;
        std::shared_ptr<IEvent> event;
    };

    [[nodiscard]] Mark Cover(Ticket ticket);
    void RecordLocked(bool try_idle);
    void QueryMarks();
    void FinishOrGiveUp() noexcept;

    std::atomic<Ticket> open_{1};
    std::atomic<Ticket> reached_{0};
    std::atomic<bool> closed_{false};
    std::atomic<bool> owes_seal_{false};
    const std::shared_ptr<IQueue> queue_;
    const Kind kind_;
    const bool can_capture_;
    const void* const domain_;
    const std::uint64_t serial_;
    std::mutex mutex_;
    std::vector<Mark> marks_;  // oldest first
    Ticket sealed_ = 0;        // the newest ticket that a Seal was asked to cover
};

/// A point on a timeline. An empty fence is always reached.
struct Fence {
    std::shared_ptr<Timeline> timeline;
    Ticket ticket = 0;

    /// The work enqueued on `timeline` so far.
    [[nodiscard]] static Fence After(std::shared_ptr<Timeline> timeline) noexcept {
        const Ticket ticket = timeline->Now();
        if (timeline->IsBare()) timeline->Seal();
        return {std::move(timeline), ticket};
    }

    [[nodiscard]] bool Reached() const noexcept { return !timeline || timeline->Reached(ticket); }
    [[nodiscard]] bool Poll() const { return Reached() || timeline->Poll(ticket); }
    [[nodiscard]] bool Wait() const { return Reached() || timeline->Wait(ticket); }
    [[nodiscard]] bool Precede(Timeline& follower) const {
        return Reached() || timeline->Precede(ticket, follower);
    }
};

/// Fences with at most one entry for each timeline: the latest.
class FenceSet {
public:
    void Add(const Fence& fence) {
        if (fence.Reached()) return;
        for (Fence& known : fences_) {
            if (known.timeline != fence.timeline) continue;
            if (fence.ticket > known.ticket) known.ticket = fence.ticket;
            return;
        }
        fences_.push_back(fence);
    }

    void DropReached() noexcept {
        fences_.erase(std::remove_if(fences_.begin(), fences_.end(),
                                     [](const Fence& fence) { return fence.Reached(); }),
                      fences_.end());
    }

    /// Each of these visits every fence, and says whether all gave true.
    bool Poll() const {
        return All([](const Fence& fence) { return fence.Poll(); });
    }
    bool Wait() const {
        return All([](const Fence& fence) { return fence.Wait(); });
    }
    bool Precede(Timeline& follower) const {
        return All([&](const Fence& fence) { return fence.Precede(follower); });
    }
    [[nodiscard]] bool Reached() const noexcept {
        return All([](const Fence& fence) { return fence.Reached(); });
    }

    [[nodiscard]] const std::vector<Fence>& GetFences() const noexcept { return fences_; }

private:
    template <typename Test>
    [[nodiscard]] bool All(Test test) const {
        bool all = true;
        for (const Fence& fence : fences_) all = test(fence) && all;
        return all;
    }

    std::vector<Fence> fences_;
};

}  // namespace drv_gpu_lib::detail
