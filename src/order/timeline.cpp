#include "DrvGPU/detail/order/timeline.hpp"

#include <algorithm>
#include <cassert>
#include <chrono>
#include <thread>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/order/capture.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "src/system/profiler.hpp"

namespace drv_gpu_lib::detail {
namespace {

// A later event covers an earlier one, so dropping marks costs precision and never safety.
constexpr std::size_t kMostMarks = 8;

std::atomic<std::uint64_t> next_serial{0};

/// Slots are reused, so that tables by slot stay as small as the number of live streams.
class Slots {
public:
    /// Never destroyed: static objects may hold streams.
    static Slots& Get() {
        static auto* const slots = new Slots;
        return *slots;
    }

    std::uint32_t Take() {
        const std::lock_guard lock(lock_);
        if (spare_.empty()) {
            if (spare_.capacity() == count_) spare_.reserve((2 * std::size_t{count_}) + 1);
            return count_++;
        }
        const std::uint32_t slot = spare_.back();
        spare_.pop_back();
        return slot;
    }
    void Return(std::uint32_t slot) noexcept {
        const std::lock_guard lock(lock_);
        spare_.push_back(slot);
    }

private:
    SpinLock lock_;
    std::vector<std::uint32_t> spare_;  // with room for all
    std::uint32_t count_ = 0;
};

}  // namespace

std::atomic<std::uint64_t> missed_seals{0};

void WaitOnHost(IEvent& event, bool sleeps) {
    const ProfilerRange waiting("wait for an event");
    if (!sleeps) {
        event.Wait();
        return;
    }
    // Only CUDA and HIP have events that sleep in the driver, and CUDA's wake some 300 us late.
    using std::chrono::nanoseconds;
    constexpr nanoseconds kShortest{10'000};
    constexpr nanoseconds kLongest{900'000};
    const auto start = std::chrono::steady_clock::now();
    while (!event.Query()) {
        const nanoseconds waited = std::chrono::steady_clock::now() - start;
        std::this_thread::sleep_for(std::clamp(waited / 8, kShortest, kLongest));
    }
}

Timeline::Timeline(std::shared_ptr<IQueue> queue, Kind kind, const void* domain, StreamKey name)
    : queue_(std::move(queue)),
      key_(kind == Kind::Retained || kind == Kind::Identified ? name : StreamKey{0, this, 0}),
      kind_(kind),
      can_capture_(kind < Kind::Device && queue_->CanCapture()),
      domain_(domain),
      serial_(next_serial.fetch_add(1, std::memory_order_relaxed)) {
    marks_.reserve(kMostMarks);
    key_.slot = Slots::Get().Take();
}

Timeline::~Timeline() {
    assert(holds_ == 0);
    Slots::Get().Return(key_.slot);
}

bool Timeline::Poll(Ticket ticket) {
    if (Reached(ticket)) return true;
    const Ticket open = Now();
    // One query settles all the earlier marks too, if it finds this one done.
    const Mark mark = Cover(ticket);
    if (mark.event && mark.event->Query()) {
        MarkReached(mark.ticket);
        return true;
    }
    QueryMarks(/*before=*/mark.event ? mark.ticket : UINT64_MAX);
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
        const Hold hold = TryHold();
        if (!hold) throw;
        FinishHeld();  // which needs no event
    }
    if (mark.event) {
        WaitOnHost(*mark.event, Sleeps());
        MarkReached(mark.ticket);
    }
    return Reached(ticket);
}

bool Timeline::Precede(Ticket ticket, Timeline& follower) {
    if (&follower == this) return true;
    const Mark mark = Cover(ticket);
    if (!mark.event) return Reached(ticket);
    if (follower.Follow(*mark.event)) MarkReached(mark.ticket);
    return true;
}

bool Timeline::Follow(IEvent& event) {
    // A captured wait would run at each replay, on an event that has long been reused.
    if (!IsCapturing(*this) && queue_->Await(event)) return false;
    WaitOnHost(event, Sleeps());
    return true;
}

bool Timeline::TryFinish() {
    std::unique_lock lock(mutex_);
    if (!IsClosed() && IsCapturing(*this)) return false;
    // A lasting handle may be closed and destroyed while we wait, so there we wait for an event.
    const bool by_event = IsClosed() || kind_ == Kind::Lasting;
    lock.unlock();
    if (!by_event) {
        FinishHeld();
        return true;
    }
    if (Wait(Now())) return true;
    if (!IsClosed()) return false;
    throw InvalidArgument("the stream was dropped during a graph capture; call Synchronize");
}

void Timeline::Finish() {
    if (!TryFinish()) ThrowInCapture(Uncapturable::Wait);
}

void Timeline::FinishHeld() {
    const ProfilerRange waiting("wait for a stream");
    const Ticket ticket = Advance();
    Sleeps() ? WaitOnHost(*queue_->Record(/*timed=*/false), /*sleeps=*/true) : queue_->Finish();
    if (!keeps_frees_) MarkReached(ticket);
}

bool Timeline::IsIdle() {
    const Hold hold = TryHold();
    if (!hold) return Poll(Now());
    if (IsCapturing(*this)) return false;
    const Ticket ticket = Advance();
    if (!queue_->IsIdle()) return false;
    if (!keeps_frees_) MarkReached(ticket);
    return true;
}

Timeline::Hold Timeline::TryHold() noexcept {
    ++holds_;
    ++this_thread.stream_holds;
    Hold hold(this);
    return closing_ ? Hold() : std::move(hold);
}

bool Timeline::MayBeCapturing() noexcept {
    if (!can_capture_ || !HasSafeHandle()) return false;
    const Hold hold = kind_ == Kind::Lasting ? TryHold() : Hold();
    bool capturing = kind_ == Kind::Lasting ? static_cast<bool>(hold) : !IsClosed();
    if (capturing) Succeeds([&] { capturing = IsCapturing(*this); });
    return capturing;
}

void Timeline::Seal() noexcept {
    if (IsProcessHalted() || kind_ >= Kind::Device || keeps_frees_) return;
    const bool recorded = Succeeds([&] {
        const std::lock_guard lock(mutex_);
        const Ticket ticket = Now();
        if (!IsClosed()) RecordLocked(/*try_idle=*/false);
        sealed_ = ticket;
        if (OwesSeal()) ++missed_seals;
    });
    if (!recorded) FinishOrGiveUp();
}

void Timeline::Close(bool has_tickets) noexcept {
    if (IsProcessHalted()) return;
    closing_ = true;
    for (Backoff backoff; holds_ != 0;) backoff.Pause();
    std::unique_lock lock(mutex_);
    closed_.store(true, std::memory_order_release);
    if (!has_tickets || IsTransient() || Succeeds([&] { RecordLocked(/*try_idle=*/true); })) return;
    lock.unlock();
    FinishOrGiveUp();
}

/// For a handle that nobody will touch again, when no event could be recorded on it. If it cannot
/// be asked or waited for either, the device runs nothing more, and what its tickets hold back
/// must go.
void Timeline::FinishOrGiveUp() noexcept {
    bool capturing = false;
    Succeeds([&] { capturing = IsCapturing(*this); });
    if (capturing) return;
    const Ticket ticket = Advance();
    Succeeds([&] { queue_->Finish(); });
    MarkReached(ticket);
}

void Timeline::Rejoin() {
    const std::lock_guard lock(mutex_);
    RejoinLocked();
}

void Timeline::RejoinLocked() {
    const bool apart = !marks_.empty() && !Reached(marks_.back().ticket);
    owes_rejoin_ = apart && IsCapturing(*this);
    if (apart && !owes_rejoin_) static_cast<void>(queue_->Await(*marks_.back().event));
}

Ticket Timeline::Advance() noexcept {
    const std::lock_guard lock(mutex_);
    return AdvanceLocked();
}

Ticket Timeline::AdvanceLocked() noexcept {
    // Nothing more is enqueued on a stream once it is closed, so its last ticket stays, unless
    // its tickets stand for the work of other streams too.
    return !IsClosed() || keeps_frees_ ? open_.fetch_add(1, std::memory_order_acq_rel) : Now();
}

void Timeline::MarkReached(Ticket ticket) noexcept {
    assert(ticket <= Now());
    Ticket known = reached_.load(std::memory_order_relaxed);
    while (known < ticket &&
           !reached_.compare_exchange_weak(known, ticket, std::memory_order_release,
                                           std::memory_order_relaxed)) {
    }
}

bool Timeline::IsSettled() {
    QueryMarks();
    return Reached(sealed_);
}

Timeline::Mark Timeline::Cover(Ticket ticket) {
    const std::lock_guard lock(mutex_);
    if (Reached(ticket)) return {};
    // Asking a stream whether it is idle would break a capture that its thread has just begun.
    if (!IsCovered(ticket) && !IsTransient() && !IsClosed()) RecordLocked(!can_capture_);
    const auto mark = std::find_if(marks_.begin(), marks_.end(),
                                   [&](const Mark& known) { return known.ticket >= ticket; });
    return mark == marks_.end() ? Mark{} : *mark;
}

void Timeline::RecordLocked(bool try_idle) {
    if (keeps_frees_ || IsCapturing(*this)) return;
    if (owes_rejoin_) RejoinLocked();
    const Ticket ticket = AdvanceLocked();
    if (try_idle && queue_->HasQuickIdleQuery() && queue_->IsIdle()) {
        MarkReached(ticket);
        return;
    }
    std::shared_ptr<IEvent> event = queue_->Record(/*timed=*/false);
    // Another thread may have begun a capture since the first check. A captured event cannot be
    // queried. A transient handle is only recorded on by the thread that is using it.
    if (!IsTransient() && can_capture_ && IsCapturing(*this)) return;
    marks_.erase(marks_.begin(), std::find_if(marks_.begin(), marks_.end(), [&](const Mark& mark) {
                     return !Reached(mark.ticket);
                 }));
    if (marks_.size() == kMostMarks) marks_.pop_back();
    marks_.push_back({ticket, std::move(event)});
    recorded_.store(ticket, std::memory_order_release);
}

void Timeline::QueryMarks(Ticket before) {
    for (std::size_t i = 0; i < kMostMarks; ++i) {
        std::unique_lock lock(mutex_);
        while (!marks_.empty() && Reached(marks_.front().ticket)) marks_.erase(marks_.begin());
        if (marks_.empty() || marks_.front().ticket >= before) return;
        const Mark oldest = marks_.front();
        lock.unlock();
        if (!oldest.event->Query()) return;
        MarkReached(oldest.ticket);
    }
}

}  // namespace drv_gpu_lib::detail
