#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {

/// A count of bytes, and the highest it has been.
class Gauge {
public:
    [[nodiscard]] std::size_t Get() const noexcept { return value_.load(); }
    [[nodiscard]] std::size_t GetPeak() const noexcept { return peak_.load(); }

    void Add(std::size_t bytes) noexcept {
        const std::size_t value = value_.fetch_add(bytes) + bytes;
        std::size_t peak = peak_.load();
        while (peak < value && !peak_.compare_exchange_weak(peak, value)) {
        }
    }
    void Subtract(std::size_t bytes) noexcept { value_.fetch_sub(bytes); }
    void ResetPeak() noexcept { peak_.store(Get()); }

private:
    std::atomic<std::size_t> value_{0};
    std::atomic<std::size_t> peak_{0};
};

/// The limit, not the driver, refused a request.
class OverBudget : public OutOfMemory {
public:
    OverBudget() : OutOfMemory("the budget is used up") {}
};

/// The bytes that one memory type holds from the driver, and the limit on them.
class Budget {
public:
    /// A share of the budget, returned when it dies.
    class Charge {
    public:
        Charge() = default;
        Charge(Charge&& other) noexcept { *this = std::move(other); }
        Charge& operator=(Charge&& other) noexcept {
            std::swap(budget_, other.budget_);
            std::swap(holder_, other.holder_);
            std::swap(bytes_, other.bytes_);
            std::swap(confirmed_, other.confirmed_);
            std::swap(leaving_, other.leaving_);
            std::swap(limited_, other.limited_);
            return *this;
        }
        ~Charge() {
            if (budget_ == nullptr) return;
            if (confirmed_) {
                holder_->Subtract(bytes_);
                budget_->reserved_.Subtract(bytes_);
                budget_->total_.Subtract(bytes_);
            }
            if (limited_) budget_->claimed_.fetch_sub(bytes_);
            if (leaving_) budget_->left_.fetch_add(1);
        }

        /// The driver has supplied the memory, so it counts as reserved.
        void Confirm() noexcept {
            holder_->Add(bytes_);
            budget_->reserved_.Add(bytes_);
            budget_->total_.Add(bytes_);
            confirmed_ = true;
        }
        /// The memory is out of its pool and on its way to the driver.
        void MarkLeaving() noexcept {
            if (budget_ == nullptr) return;
            budget_->leaving_.fetch_add(1);
            leaving_ = true;
        }

    private:
        friend class Budget;
        Budget* budget_ = nullptr;
        Gauge* holder_ = nullptr;
        std::size_t bytes_ = 0;
        bool confirmed_ = false;
        bool leaving_ = false;
        bool limited_ = false;
    };

    /// A second limit, for this thread's claims while it exists.
    class ThreadLimit {
    public:
        ThreadLimit(const Budget& budget, std::size_t bytes) noexcept
            : budget_(budget), bytes_(bytes), outer_(std::exchange(innermost, this)) {}
        ThreadLimit(const ThreadLimit&) = delete;
        ThreadLimit& operator=(const ThreadLimit&) = delete;
        ~ThreadLimit() { innermost = outer_; }

        [[nodiscard]] static std::size_t Of(const Budget& budget) noexcept {
            return innermost != nullptr && &innermost->budget_ == &budget ? innermost->bytes_
                                                                          : kUnlimited;
        }

    private:
        static inline thread_local const ThreadLimit* innermost = nullptr;
        const Budget& budget_;
        std::size_t bytes_;
        const ThreadLimit* outer_;
    };

    /// `total` sums the reserved bytes of all memory types.
    Budget(std::size_t limit, Gauge& total) noexcept : limit_(limit), total_(total) {}

    [[nodiscard]] std::size_t GetLimit() const noexcept { return limit_.load(); }
    void SetLimit(std::size_t limit) noexcept { limit_.store(limit); }
    [[nodiscard]] Gauge& GetReserved() noexcept { return reserved_; }

    [[nodiscard]] std::size_t GetClaimed() const noexcept { return claimed_.load(); }
    [[nodiscard]] std::size_t GetRoom() const noexcept {
        const std::size_t limit = GetClaimLimit();
        const std::size_t claimed = claimed_.load();
        return claimed < limit ? limit - claimed : 0;
    }

    /// `holder` counts the reserved bytes of one pool. Throws OverBudget.
    [[nodiscard]] Charge Claim(std::size_t bytes, Gauge& holder) {
        std::size_t claimed = claimed_.load();
        do {
            if (SaturatingAdd(claimed, bytes) > GetClaimLimit()) throw OverBudget();
        } while (!claimed_.compare_exchange_weak(claimed, claimed + bytes));
        Charge charge = Count(bytes, holder);
        charge.limited_ = true;
        return charge;
    }

    /// For memory that is reserved, and that the limit does not apply to.
    [[nodiscard]] Charge Count(std::size_t bytes, Gauge& holder) noexcept {
        Charge charge;
        charge.budget_ = this;
        charge.holder_ = &holder;
        charge.bytes_ = bytes;
        return charge;
    }

    /// Whether another thread is giving memory back, so that room is about to appear.
    [[nodiscard]] bool IsReleasing() const noexcept { return left_.load() != leaving_.load(); }
    [[nodiscard]] std::size_t GetReleaseCount() const noexcept { return left_.load(); }

private:
    [[nodiscard]] std::size_t GetClaimLimit() const noexcept {
        return std::min(GetLimit(), ThreadLimit::Of(*this));
    }

    std::atomic<std::size_t> limit_;
    std::atomic<std::size_t> claimed_{0};
    std::atomic<std::size_t> leaving_{0};
    std::atomic<std::size_t> left_{0};
    Gauge reserved_;
    Gauge& total_;
};

}  // namespace drv_gpu_lib::detail
