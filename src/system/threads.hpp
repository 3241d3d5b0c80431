#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <functional>
#include <optional>
#include <vector>

namespace drv_gpu_lib::detail {

/// Where a thread runs. What is left out follows the process, not the thread that happens to start
/// it; and no thread is a real-time one unless this says so.
struct ThreadPlacement {
    std::vector<unsigned> cores;
    int realtime_priority = 0;
    std::optional<int> nice;
};

/// A thread of the library, which takes no signals. Its end waits for it, unless it is detached.
class Thread {
public:
    /// Throws std::system_error.
    Thread(const char* name, std::function<void()> run, const ThreadPlacement& placement = {});
    Thread(const Thread&) = delete;
    Thread& operator=(const Thread&) = delete;
    ~Thread();

    void Detach() noexcept;

private:
    std::optional<pthread_t> handle_;
};

/// Throws InvalidArgument unless the system grants all of `placement` to a thread.
void CheckPlacement(const ThreadPlacement& placement);

/// Unlike a condition variable's, its Post takes no lock and never waits for the sleeper.
class Semaphore {
public:
    Semaphore() noexcept { sem_init(&handle_, 0, 0); }
    Semaphore(const Semaphore&) = delete;
    Semaphore& operator=(const Semaphore&) = delete;
    ~Semaphore() { sem_destroy(&handle_); }

    void Post() noexcept { sem_post(&handle_); }
    void Wait() noexcept {
        while (sem_wait(&handle_) != 0) {
        }
    }

private:
    sem_t handle_{};
};

}  // namespace drv_gpu_lib::detail
