#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "DrvGPU/detail/system/thread_state.hpp"

namespace drv_gpu_lib::detail {

/// Memory that is not coherent, and was lent to kernels until the next wait for them. A wait ends
/// no loan of another running thread, since that may be about to launch. Thread-safe.
class Loans {
public:
    /// `queue` is a native handle, or null for any. `take_back` is called under the lock, and never
    /// after Remove has returned.
    void Add(const void* key, const void* queue, std::function<void()> take_back) {
        thread_local const auto this_lender = std::make_shared<char>();
        const std::lock_guard lock(mutex_);
        Loan& loan = loans_[key];
        loan.take_back = std::move(take_back);
        loan.thread = &this_thread;
        loan.lender = this_lender;
        loan.queues.insert(queue);
    }

    void Remove(const void* key) noexcept {
        const std::lock_guard lock(mutex_);
        loans_.erase(key);
    }

    /// For the end of a wait for one queue. True if a loan is left that named no queue, and so has
    /// to wait for the device.
    [[nodiscard]] bool TakeBack(const void* queue) {
        bool unnamed = false;
        TakeBackIf([&](std::set<const void*>& queues) {
            if (queue != nullptr) queues.erase(queue);
            unnamed = unnamed || NamesNoQueue(queues);
            return queues.empty();
        });
        return unnamed;
    }
    /// These two are for the end of a wait for the device.
    void TakeBackUnnamed() { TakeBackIf(NamesNoQueue); }
    void TakeBackAll() {
        TakeBackIf([](const std::set<const void*>& /*queues*/) { return true; });
    }

private:
    struct Loan {
        std::function<void()> take_back;
        std::set<const void*> queues;
        const void* thread = nullptr;
        /// It expires with the thread.
        std::weak_ptr<void> lender;
    };

    [[nodiscard]] static bool NamesNoQueue(const std::set<const void*>& queues) noexcept {
        return queues.size() == 1 && *queues.begin() == nullptr;
    }

    template <typename IsOver>
    void TakeBackIf(IsOver is_over) {
        const std::lock_guard lock(mutex_);
        for (auto next = loans_.begin(); next != loans_.end();) {
            Loan& loan = next->second;
            const bool over =
                (loan.thread == &this_thread || loan.lender.expired()) && is_over(loan.queues);
            if (over) loan.take_back();
            next = over ? loans_.erase(next) : std::next(next);
        }
    }

    std::mutex mutex_;
    std::map<const void*, Loan> loans_;
};

}  // namespace drv_gpu_lib::detail
