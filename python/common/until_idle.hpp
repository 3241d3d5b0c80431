#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::python {

/// Waits for the device. False, at once, if that would break a graph capture.
[[nodiscard]] inline bool TrySynchronize(MemoryManager& memory) {
    try {
        memory.GetBackend().Synchronize();
        return true;
    } catch (const InvalidArgument&) {
        return false;
    }
}

/// Memory that was last used on streams that we do not know. Thread-safe.
class UntilIdle {
public:
    void Keep(std::shared_ptr<void> memory, std::size_t bytes) {
        const std::lock_guard lock(mutex_);
        kept_.push_back(std::move(memory));
        bytes_ += bytes;
    }

    /// If more than `allowed` bytes are kept, lets go of all once `wait` has given true.
    template <typename Wait>
    bool Release(std::size_t allowed, Wait wait) {
        detail::RequireRunningProcess();
        std::vector<std::shared_ptr<void>> leaving;
        std::unique_lock lock(mutex_);
        if (bytes_ <= allowed) return false;
        leaving.swap(kept_);
        const std::size_t bytes = std::exchange(bytes_, 0);
        lock.unlock();
        if (wait()) return true;
        lock.lock();
        kept_.insert(kept_.end(), leaving.begin(), leaving.end());
        bytes_ += bytes;
        return false;
    }

private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<void>> kept_;
    std::size_t bytes_ = 0;
};

}  // namespace drv_gpu_lib::python
