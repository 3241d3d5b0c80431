#include "src/transfer/copy_team.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/system/system.hpp"
#include "src/system/threads.hpp"

namespace drv_gpu_lib::detail {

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

/// Waking a thread takes about this long, so it is worth spinning for as long before sleeping.
constexpr std::chrono::microseconds kLinger{200};

/// Spins until `ready` gives true, or kLinger has passed.
template <typename Ready>
bool Linger(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kLinger;
    for (Backoff backoff; !ready(); backoff.Pause()) {
        if (std::chrono::steady_clock::now() > deadline) return false;
    }
    return true;
}

class Team {
public:
    void Post(const JobPtr& job) {
        const std::lock_guard lock(mutex_);
        jobs_.push_back(job);
        // Where no more threads can be started, the copy makes do with those there are.
        while (threads_ < job->most_helpers && Succeeds([&] {
                   HaltOnFork();
                   StartBackgroundThread("drvgpu-copy", [this] { Serve(); });
               })) {
            ++threads_;
        }
    }

    void Withdraw(const JobPtr& job) noexcept {
        const std::lock_guard lock(mutex_);
        jobs_.erase(std::find(jobs_.begin(), jobs_.end(), job));
    }

    /// Each thread that wakes does this too, so that the caller pays for two wake-ups at most.
    void Call(const TeamJob::State& job) {
        if (job.helpers.load() >= job.most_helpers || !job.HasWork()) return;
        calls_.fetch_add(1);
        if (sleepers_.load() == 0 || job.helpers.load() + lingering_.load() >= job.most_helpers) {
            return;
        }
        {
            const std::lock_guard lock(sleep_mutex_);
        }
        wake_.notify_one();
        wake_.notify_one();
    }

private:
    JobPtr Join() {
        const std::lock_guard lock(mutex_);
        for (const JobPtr& job : jobs_) {
            if (job->helpers.load() >= job->most_helpers || !job->HasWork()) continue;
            ++job->helpers;
            return job;
        }
        return nullptr;
    }

    void Work(TeamJob::State& job) {
        Call(job);
        const auto changed = [&] {
            return job.HasWork() || job.next.load() == TeamJob::State::kClosed;
        };
        while (job.RunOne() || (Linger(changed) && job.next.load() != TeamJob::State::kClosed)) {
        }
        --job.helpers;
    }

    [[noreturn]] void Serve() {
        for (;;) {
            const std::size_t seen = calls_.load();
            if (const JobPtr job = Join()) {
                Work(*job);
                continue;
            }
            const auto called = [&] { return calls_.load() != seen; };
            ++lingering_;
            const bool soon = Linger(called);
            --lingering_;
            if (soon) continue;
            std::unique_lock lock(sleep_mutex_);
            ++sleepers_;
            wake_.wait(lock, called);
            --sleepers_;
        }
    }

    SpinLock mutex_;
    std::vector<JobPtr> jobs_;
    std::size_t threads_ = 0;
    std::mutex sleep_mutex_;
    std::condition_variable wake_;
    std::atomic<std::size_t> calls_{0};
    std::atomic<std::size_t> lingering_{0};
    std::atomic<std::size_t> sleepers_{0};
};

// Never destroyed: its threads sleep in it until the process ends.
Team& GetTeam() {
    static auto* const team = new Team;
    return *team;
}

}  // namespace

TeamJob::TeamJob(std::function<void(std::size_t)> run, std::size_t helpers)
    : state_(std::make_shared<State>()) {
    state_->run = std::move(run);
    state_->most_helpers = helpers;
    if (helpers != 0) GetTeam().Post(state_);
}

TeamJob::~TeamJob() {
    const std::size_t started = state_->next.exchange(State::kClosed);
    if (state_->most_helpers != 0) GetTeam().Withdraw(state_);
    for (Backoff backoff; state_->done.load() != started;) backoff.Pause();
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

std::size_t CountHelpers(std::size_t bytes) {
    if (bytes < 256 * kKiB) return 0;  // It is done before a thread has woken.
    const std::size_t threads =
        std::min<std::size_t>(GetTransferOptions().threads, bytes / (64 * kKiB));
    return threads < 2 ? 0 : threads - 1;
}

void RunInParallel(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& run) {
    constexpr std::size_t kPiece = 256 * kKiB;
    const std::size_t helpers = CountHelpers(bytes / 8);
    if (helpers == 0) {
        run(0, bytes);
        return;
    }
    TeamJob job(
        [&](std::size_t piece) { run(piece * kPiece, std::min(kPiece, bytes - (piece * kPiece))); },
        helpers);
    job.Open((bytes + kPiece - 1) / kPiece);
    while (job.Help()) job.Check();
    for (Backoff backoff; !job.IsCaughtUp();) backoff.Pause();
    job.Check();
}

}  // namespace drv_gpu_lib::detail
