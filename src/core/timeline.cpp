#include "DrvGPU/core/timeline.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/process.hpp"

namespace drv_gpu_lib::detail {
namespace {

// A later event covers an earlier one, so dropping marks costs precision and never safety.
constexpr std::size_t kMostMarks = 8;

std::atomic<std::uint64_t> next_serial{0};

}  // namespace

Timeline::Timeline(std::shared_ptr<IQueue> queue, Kind kind, const void* domain)
    : queue_(std::move(queue)),
      kind_(kind),
      can_capture_(queue_->CanCapture()),
      domain_(domain),
      serial_(next_serial.fetch_add(1, std::memory_order_relaxed)) {
    marks_.reserve(kMostMarks);
}

bool Timeline::Poll(Ticket ticket) {
    if (Reached(ticket)) return true;
    const Ticket open = Now();
    static_cast<void>(Cover(ticket));
    QueryMarks();
    // An event that was only just recorded needs a moment, even on an idle stream.
    if (can_capture_ && Now() != open) {
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(10);
        while (!Reached(ticket) && std::chrono::steady_clock::now() < deadline) QueryMarks();
    }
    return Reached(ticket);
}

bool Timeline::Wait(Ticket ticket) {
    Mark mark;
    try {
        mark = Cover(ticket);
    } catch (const std::bad_alloc&) {
        Finish();  // which needs no event
    }
    if (mark.event) {
        mark.event->Wait();
        MarkReached(mark.ticket);
    }
    return Reached(ticket);
}

bool Timeline::Precede(Ticket ticket, Timeline& follower) {
    if (&follower == this) return true;
    const Mark mark = Cover(ticket);
    if (!mark.event) return Reached(ticket);
    // A captured wait would run at each replay, on an event that has long been reused.
    if (follower.queue_->IsCapturing() || !follower.queue_->Await(*mark.event)) {
        mark.event->Wait();
        MarkReached(mark.ticket);
    }
    return true;
}

void Timeline::Finish() {
    if (IsClosed()) {
        if (Wait(Now())) return;
        throw InvalidArgument("the stream was dropped during a graph capture; call Synchronize");
    }
    if (queue_->IsCapturing()) {
        throw InvalidArgument("waiting for this stream would break a graph capture");
    }
    FinishUncaptured();
}

void Timeline::FinishUncaptured() {
    const Ticket ticket = Advance();
    queue_->Finish();
    MarkReached(ticket);
}

bool Timeline::IsIdle() {
    if (IsClosed()) return Poll(Now());
    if (queue_->IsCapturing()) return false;
    const Ticket ticket = Advance();
    if (!queue_->IsIdle()) return false;
    MarkReached(ticket);
    return true;
}

void Timeline::Seal() noexcept {
    if (IsProcessHalted()) return;
    const bool recorded = Succeeds([&] {
        const std::lock_guard lock(mutex_);
        sealed_ = Now();
        if (!IsClosed()) RecordLocked(/*try_idle=*/false);
        const bool covered =
            Reached(sealed_) || (!marks_.empty() && marks_.back().ticket >= sealed_);
        owes_seal_.store(!covered, std::memory_order_relaxed);
    });
    if (!recorded) FinishOrGiveUp();
}

void Timeline::Close(bool has_tickets) noexcept {
    if (IsProcessHalted()) return;
    std::unique_lock lock(mutex_);
    closed_.store(true, std::memory_order_release);
    if (!has_tickets || Succeeds([&] { RecordLocked(/*try_idle=*/true); })) return;
    lock.unlock();
    FinishOrGiveUp();
}

/// For a handle that nobody will touch again, when no event could be recorded on it. If it cannot
/// be waited for either, the device runs nothing more, and what its tickets hold back must go.
void Timeline::FinishOrGiveUp() noexcept {
    bool capturing = false;
    Succeeds([&] { capturing = queue_->IsCapturing(); });
    if (capturing) return;
    const Ticket ticket = Advance();
    Succeeds([&] { queue_->Finish(); });
    MarkReached(ticket);
}

void Timeline::Rejoin() {
    const std::lock_guard lock(mutex_);
    if (marks_.empty() || Reached(marks_.back().ticket) || queue_->IsCapturing()) return;
    static_cast<void>(queue_->Await(*marks_.back().event));
}

Ticket Timeline::Advance() noexcept {
    // Nothing more is enqueued on a stream once it is closed, so its last ticket stays.
    return !IsClosed() ? open_.fetch_add(1, std::memory_order_acq_rel) : Now();
}

void Timeline::MarkReached(Ticket ticket) noexcept {
    Ticket known = reached_.load(std::memory_order_relaxed);
    while (known < ticket &&
           !reached_.compare_exchange_weak(known, ticket, std::memory_order_release,
                                           std::memory_order_relaxed)) {
    }
}

bool Timeline::IsSettled() {
    QueryMarks();
    const std::lock_guard lock(mutex_);
    return Reached(sealed_);
}

bool Timeline::IsKnownToCapture() {
    const std::lock_guard lock(mutex_);
    return kind_ != Kind::Bare && !IsClosed() && queue_->IsCapturing();
}

Timeline::Mark Timeline::Cover(Ticket ticket) {
    const std::lock_guard lock(mutex_);
    if (Reached(ticket)) return {};
    const bool covered = !marks_.empty() && marks_.back().ticket >= ticket;
    // Asking a stream whether it is idle would break a capture that its thread has just begun.
    if (!covered && kind_ != Kind::Bare && !IsClosed()) RecordLocked(/*try_idle=*/!can_capture_);
    const auto mark = std::find_if(marks_.begin(), marks_.end(),
                                   [&](const Mark& known) { return known.ticket >= ticket; });
    return mark == marks_.end() ? Mark{} : *mark;
}

void Timeline::RecordLocked(bool try_idle) {
    if (queue_->IsCapturing()) return;
    const Ticket ticket = Advance();
    if (try_idle && queue_->HasQuickIdleQuery() && queue_->IsIdle()) {
        MarkReached(ticket);
        return;
    }
    std::shared_ptr<IEvent> event = queue_->Record(/*timed=*/false);
    // Another thread may have begun a capture since the first check. A captured event cannot be
    // queried. A bare handle is only recorded on by the thread that is using it.
    if (kind_ != Kind::Bare && IsCapturing()) return;
    marks_.erase(marks_.begin(), std::find_if(marks_.begin(), marks_.end(), [&](const Mark& mark) {
                     return !Reached(mark.ticket);
                 }));
    if (marks_.size() == kMostMarks) marks_.pop_back();
    marks_.push_back({ticket, std::move(event)});
}

void Timeline::QueryMarks() {
    for (std::size_t i = 0; i < kMostMarks; ++i) {
        std::unique_lock lock(mutex_);
        while (!marks_.empty() && Reached(marks_.front().ticket)) marks_.erase(marks_.begin());
        if (marks_.empty()) return;
        const Mark oldest = marks_.front();
        lock.unlock();
        if (!oldest.event->Query()) return;
        MarkReached(oldest.ticket);
    }
}

}  // namespace drv_gpu_lib::detail
