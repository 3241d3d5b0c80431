#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "DrvGPU/detail/order/timeline.hpp"

namespace drv_gpu_lib::detail {

/// Memory that is not coherent, and was lent to kernels until the next wait for them. Thread-safe.
class Loans {
public:
    /// `take_back` is called under the lock, and never after Remove has returned.
    void Add(const void* key, const Timeline* stream, std::function<void()> take_back) {
        thread_local const auto this_lender = std::make_shared<char>();
        const std::lock_guard lock(mutex_);
        const auto known = loans_.find(key);
        if (known != loans_.end() && known->second.stream != stream) stream = nullptr;
        loans_[key] = {stream, &this_thread, this_lender, std::move(take_back)};
    }

    void Remove(const void* key) noexcept {
        const std::lock_guard lock(mutex_);
        loans_.erase(key);
    }

    /// For the end of a wait for `stream`, or with null for the device. Another running thread's
    /// loans stay, since it may be about to launch.
    void TakeBack(const Timeline* stream) {
        const std::lock_guard lock(mutex_);
        for (auto next = loans_.begin(); next != loans_.end();) {
            const Loan& loan = next->second;
            const bool over = (stream == nullptr || loan.stream == stream) &&
                              (loan.thread == &this_thread || loan.lender.expired());
            if (over) loan.take_back();
            next = over ? loans_.erase(next) : std::next(next);
        }
    }

private:
    struct Loan {
        /// Null if it is in use on several.
        const Timeline* stream = nullptr;
        const void* thread = nullptr;
        /// It expires with the thread.
        std::weak_ptr<void> lender;
        std::function<void()> take_back;
    };

    std::mutex mutex_;
    std::map<const void*, Loan> loans_;
};

}  // namespace drv_gpu_lib::detail
