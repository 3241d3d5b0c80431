#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace drv_gpu_lib::detail {

/// A pause that grows: it spins at first, then yields, then sleeps.
class Backoff {
public:
    void Pause() noexcept {
        if (rounds_ < kSpins) {
#if defined(__x86_64__) && !defined(__CUDACC__)
            __builtin_ia32_pause();
#endif
        } else if (rounds_ < kSpins + kYields) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(std::chrono::microseconds(50));
            return;
        }
        ++rounds_;
    }
    void Reset() noexcept { rounds_ = 0; }

private:
    static constexpr unsigned kSpins = 256;
    static constexpr unsigned kYields = 2048;
    unsigned rounds_ = 0;
};

/// A lock for a few dozen instructions. It costs one atomic operation where std::mutex costs two.
class SpinLock {
public:
    // NOLINTBEGIN(readability-identifier-naming): the names that std::lock_guard calls.
    void lock() noexcept {
        if (locked_.exchange(true, std::memory_order_acquire)) Contend();
    }
    [[nodiscard]] bool try_lock() noexcept {
        return !locked_.exchange(true, std::memory_order_acquire);
    }
    void unlock() noexcept { locked_.store(false, std::memory_order_release); }
    // NOLINTEND(readability-identifier-naming)

private:
    [[gnu::noinline]] void Contend() noexcept {
        Backoff backoff;
        while (locked_.load(std::memory_order_relaxed) ||
               locked_.exchange(true, std::memory_order_acquire)) {
            backoff.Pause();
        }
    }

    std::atomic<bool> locked_{false};
};

}  // namespace drv_gpu_lib::detail
