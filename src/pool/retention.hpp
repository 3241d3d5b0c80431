#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>

namespace drv_gpu_lib::detail {

/// Decides whether much idle Device memory goes back to the driver at a Synchronize. It does, so
/// that other libraries can have it, until the program is seen to come straight back for it: that
/// is a loop, and it keeps its memory for as long as it goes on using it. Thread-safe.
class Retention {
public:
    using Clock = std::chrono::steady_clock;

    /// For an allocation that may make the pool grow.
    void NoteMiss() noexcept {
        if (first_miss_.load(std::memory_order_relaxed) == kNoMiss) first_miss_ = Clock::now();
    }

    /// `allocated` is the sum of all requests so far. Many small requests look like a use of all
    /// the idle memory, so now and then a loop has to show itself again.
    [[nodiscard]] bool Keeps(std::size_t reserved, std::size_t idle, std::size_t allocated) {
        constexpr std::chrono::seconds kPatience(1);
        const std::lock_guard lock(mutex_);
        const Clock::time_point now = Clock::now();
        const bool used = allocated - std::exchange(allocated_, allocated) >= idle / 2;
        if (reserved >= regrown_ && first_miss_.load() <= straight_back_) {
            regrown_ = SIZE_MAX;
            loop_until_ = now + trusted_for_;
            last_use_ = now;
        } else if (used) {
            last_use_ = now;
        } else if (now - last_use_ >= kPatience) {
            loop_until_ = {};
        }
        return now < loop_until_;
    }

    void Forget() {
        const std::lock_guard lock(mutex_);
        regrown_ = SIZE_MAX;
        loop_until_ = {};
    }

    /// For the end of a release of `bytes` that began at `start`, and has left `reserved`.
    void NoteRelease(Clock::time_point start, std::size_t bytes, std::size_t reserved) {
        constexpr Clock::duration kShortest = std::chrono::microseconds(200);
        const std::lock_guard lock(mutex_);
        const Clock::time_point now = Clock::now();
        // Nobody else can have taken and returned that much memory in a part of this time.
        straight_back_ = now + std::max(kShortest, (now - start) / 8);
        regrown_ = reserved + (bytes / 2);
        trusted_for_ = std::max<Clock::duration>(std::chrono::seconds(5), 200 * (now - start));
        first_miss_ = kNoMiss;
    }

private:
    static constexpr Clock::time_point kNoMiss = Clock::time_point::max();

    std::atomic<Clock::time_point> first_miss_{Clock::time_point()};
    std::mutex mutex_;
    Clock::time_point straight_back_;
    std::size_t regrown_ = SIZE_MAX;
    /// Long enough that giving the memory back once more costs a loop next to nothing.
    Clock::duration trusted_for_{};
    Clock::time_point loop_until_;
    Clock::time_point last_use_;
    std::size_t allocated_ = 0;
};

}  // namespace drv_gpu_lib::detail
