#include "src/transfer/copy_team.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/system/system.hpp"
#include "src/system/threads.hpp"

namespace drv_gpu_lib {
namespace detail {

struct TeamJob::State {
    static constexpr std::size_t kClosed = SIZE_MAX;

    [[nodiscard]] bool HasWork() const noexcept { return next.load() < open.load(); }

    bool RunOne() noexcept {
        std::size_t piece = next.load();
        do {
            if (piece >= open.load()) return false;
        } while (!next.compare_exchange_weak(piece, piece + 1));
        try {
            run(piece);
        } catch (...) {
            const std::lock_guard lock(mutex);
            if (!error) error = std::current_exception();
            failed = true;
        }
        done.fetch_add(1);
        return true;
    }

    std::function<void(std::size_t)> run;
    std::size_t most_helpers = 0;
    /// It came right after another job, so a third is likely to follow.
    bool in_burst = false;
    std::atomic<std::size_t> helpers{0};
    std::mutex mutex;
    std::exception_ptr error;
    std::atomic<bool> failed{false};
    std::atomic<std::size_t> open{0};
    alignas(64) std::atomic<std::size_t> next{0};
    alignas(64) std::atomic<std::size_t> done{0};
};

namespace {

using JobPtr = std::shared_ptr<TeamJob::State>;
using Clock = std::chrono::steady_clock;

/// Waking a thread takes about this long, so it is worth spinning for as long before sleeping.
constexpr std::chrono::microseconds kLinger{60};
/// A thread that a job keeps nearly always busy cannot make up for a sleep. So it may also spin for
/// a part of the time that it has worked, up to a limit.
constexpr int kWorkPerSpin = 4;
constexpr std::chrono::microseconds kMostEarnedSpin{500};
/// The bytes that repay a thread: one that has to be woken, and one that is spinning already.
constexpr std::size_t kShareOfSleeper = 512 * kKiB;
constexpr std::size_t kShareOfSpinner = kLeastSharedCopy / 2;
/// Each wake-up costs its caller some microseconds, so the threads that wake call the rest.
constexpr std::size_t kMostWakeUps = 4;

/// Spins until `ready` gives true, or the deadline has passed.
template <typename Ready>
bool Linger(Ready ready, Clock::time_point deadline = Clock::now() + kLinger) {
    for (Backoff backoff; !ready(); backoff.Pause()) {
        if (Clock::now() > deadline) return false;
    }
    return true;
}

class Team {
public:
    [[nodiscard]] bool IsInBurst() const noexcept {
        return Clock::now() - last_end_.load(std::memory_order_relaxed) < kLinger;
    }
    void NoteEnd() noexcept { last_end_.store(Clock::now(), std::memory_order_relaxed); }

    [[nodiscard]] std::size_t CountHelpers(std::size_t bytes, bool in_burst) const {
        const std::size_t threads = bytes / (in_burst ? kShareOfSpinner : kShareOfSleeper);
        return threads < 2 ? 0 : std::min(threads - 1, GetCap());
    }

    /// Where another thread is starting them, or no more can start, a copy makes do with fewer.
    void Start(std::size_t count) noexcept {
        if (started_.load() >= count) return;
        const std::unique_lock lock(roster_, std::try_to_lock);
        if (lock) StartLocked(count);
    }

    void Post(const JobPtr& job) {
        Start(job->most_helpers);
        const std::lock_guard lock(mutex_);
        jobs_.push_back(job);
    }

    void Withdraw(const JobPtr& job) noexcept {
        const std::lock_guard lock(mutex_);
        jobs_.erase(std::find(jobs_.begin(), jobs_.end(), job));
    }

    void Call(const TeamJob::State& job) {
        if (job.helpers.load() >= job.most_helpers || !job.HasWork()) return;
        calls_.fetch_add(1);
        const std::size_t allowed = std::min(started_.load(), GetCap());
        for (std::size_t index = 0, woken = 0; index < allowed && woken < kMostWakeUps; ++index) {
            if (job.helpers.load() + looking_.load() >= job.most_helpers) return;
            if (Wake(helpers_.at(index))) ++woken;
        }
    }

    [[nodiscard]] ThreadPlacement GetPlacement() {
        const std::lock_guard lock(roster_);
        return placement_;
    }

    /// The threads are replaced, since without privilege a thread cannot become less nice.
    void Place(ThreadPlacement placement) {
        const std::lock_guard lock(roster_);
        const std::size_t count = started_.exchange(0);
        retiring_ = true;
        for (Helper& helper : helpers_) {
            Wake(helper);
            helper.thread.reset();
        }
        retiring_ = false;
        placement_ = std::move(placement);
        cores_ = placement_.cores.empty() ? kUnlimited : placement_.cores.size();
        StartLocked(std::min(count, GetCap()));
    }

private:
    struct alignas(64) Helper {
        std::optional<Thread> thread;
        Semaphore alarm;
        std::atomic<bool> asleep{false};
    };

    /// The helpers from this index on stay asleep.
    [[nodiscard]] std::size_t GetCap() const {
        return std::min<std::size_t>(std::max(GetTransferOptions().threads, 1U) - 1, cores_.load());
    }
    [[nodiscard]] bool MayWork(std::size_t index) const { return !retiring_ && index < GetCap(); }

    void StartLocked(std::size_t count) noexcept {
        for (std::size_t index = started_; index < count; started_ = ++index) {
            const auto start = [&] {
                HaltOnFork();
                helpers_.at(index).thread.emplace(
                    "drvgpu-copy", [this, index] { Serve(index); }, placement_);
            };
            if (!Succeeds(start)) return;  // The copies go on with the threads there are.
        }
    }

    /// Whoever takes a helper's mark owes it either an alarm or, if it is the helper, more work.
    bool TakeSleeper(Helper& helper) noexcept {
        if (!helper.asleep.load() || !helper.asleep.exchange(false)) return false;
        ++looking_;
        return true;
    }
    bool Wake(Helper& helper) noexcept {
        if (!TakeSleeper(helper)) return false;
        helper.alarm.Post();
        return true;
    }

    JobPtr Join() {
        const std::lock_guard lock(mutex_);
        for (const JobPtr& job : jobs_) {
            if (job->helpers.load() >= job->most_helpers || !job->HasWork()) continue;
            ++job->helpers;
            return job;
        }
        return nullptr;
    }

    void Work(std::size_t index, TeamJob::State& job) {
        --looking_;
        Call(job);
        const auto is_closed = [&] { return job.next.load() == TeamJob::State::kClosed; };
        const auto has_changed = [&] { return job.HasWork() || is_closed(); };
        Clock::duration earned{};
        Clock::time_point busy_since = Clock::now();
        while (MayWork(index)) {
            if (job.RunOne()) continue;
            const Clock::time_point idle_since = Clock::now();
            earned = std::min<Clock::duration>(earned + ((idle_since - busy_since) / kWorkPerSpin),
                                               kMostEarnedSpin);
            if (!Linger(has_changed, idle_since + kLinger + earned) || is_closed()) break;
            busy_since = Clock::now();
            earned -= std::max(busy_since - idle_since - kLinger, Clock::duration());
        }
        ++looking_;
        --job.helpers;
    }

    void Serve(std::size_t index) {
        Helper& self = helpers_.at(index);
        ++looking_;
        for (bool linger = false; !retiring_;) {
            const std::size_t seen = calls_.load();
            if (const JobPtr job = MayWork(index) ? Join() : nullptr) {
                Work(index, *job);
                linger = job->in_burst;
                continue;
            }
            const auto is_called = [&] { return calls_.load() != seen && MayWork(index); };
            if (std::exchange(linger, false) && Linger(is_called)) continue;
            --looking_;
            self.asleep = true;
            if (!((is_called() || retiring_) && TakeSleeper(self))) self.alarm.Wait();
        }
        --looking_;
    }

    SpinLock mutex_;
    std::vector<JobPtr> jobs_;
    std::atomic<std::size_t> calls_{0};
    /// The helpers that are awake, or have been woken, and have no job.
    std::atomic<std::size_t> looking_{0};
    std::atomic<Clock::time_point> last_end_{Clock::time_point()};

    alignas(64) std::mutex roster_;  // for starting and replacing threads
    ThreadPlacement placement_;
    std::atomic<std::size_t> cores_{kUnlimited};
    std::atomic<std::size_t> started_{0};
    std::atomic<bool> retiring_{false};
    std::array<Helper, kMostCopyThreads - 1> helpers_;
};

// Never destroyed: its threads sleep in it until the process ends.
Team& GetTeam() {
    static auto* const team = new Team;
    return *team;
}

}  // namespace

TeamJob::TeamJob(std::function<void(std::size_t)> run, std::size_t bytes)
    : state_(std::make_shared<State>()) {
    Team& team = GetTeam();
    state_->run = std::move(run);
    state_->in_burst = team.IsInBurst();
    state_->most_helpers = team.CountHelpers(bytes, state_->in_burst);
    if (state_->most_helpers != 0) team.Post(state_);
}

TeamJob::~TeamJob() {
    const std::size_t started = state_->next.exchange(State::kClosed);
    if (state_->most_helpers != 0) GetTeam().Withdraw(state_);
    for (Backoff backoff; state_->done.load() != started;) backoff.Pause();
    GetTeam().NoteEnd();
}

void TeamJob::Open(std::size_t end) {
    if (end <= state_->open.load()) return;
    state_->open.store(end);
    if (state_->most_helpers != 0) GetTeam().Call(*state_);
}

bool TeamJob::Help() {
    return state_->RunOne();
}

bool TeamJob::IsCaughtUp() const noexcept {
    return state_->done.load() == state_->open.load();
}

void TeamJob::Check() const {
    if (!state_->failed.load()) return;
    const std::lock_guard lock(state_->mutex);
    std::rethrow_exception(state_->error);
}

void RunInParallel(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& run) {
    constexpr std::size_t kPiece = 256 * kKiB;
    if (bytes < 2 * kShareOfSleeper) {
        run(0, bytes);
        return;
    }
    TeamJob job(
        [&](std::size_t piece) { run(piece * kPiece, std::min(kPiece, bytes - (piece * kPiece))); },
        bytes);
    job.Open((bytes + kPiece - 1) / kPiece);
    while (job.Help()) job.Check();
    for (Backoff backoff; !job.IsCaughtUp();) backoff.Pause();
    job.Check();
}

void StartCopyThreads(std::size_t bytes) {
    GetTeam().Start(GetTeam().CountHelpers(bytes, /*in_burst=*/true));
}

}  // namespace detail

CopyThreadOptions GetCopyThreadOptions() {
    detail::RequireRunningProcess();
    detail::ThreadPlacement placement = detail::GetTeam().GetPlacement();
    return {std::move(placement.cores), placement.realtime_priority, placement.nice};
}

void SetCopyThreadOptions(const CopyThreadOptions& options) {
    detail::RequireRunningProcess();
    detail::ThreadPlacement placement{options.cores, options.realtime_priority, options.nice};
    std::vector<unsigned>& cores = placement.cores;
    std::sort(cores.begin(), cores.end());
    cores.erase(std::unique(cores.begin(), cores.end()), cores.end());
    detail::CheckPlacement(placement);
    detail::GetTeam().Place(std::move(placement));
}

}  // namespace drv_gpu_lib
