#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <mutex>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/spin_lock.hpp"

namespace drv_gpu_lib::detail {

/// Counts of requested bytes.
struct Usage {
    std::size_t live_bytes = 0;
    std::size_t live_count = 0;
    std::size_t total_bytes = 0;
    std::size_t total_count = 0;
    std::size_t peak_bytes = 0;
};

/// One part of a manager's counters. A pool's lane guards its heap with the same lock, so
/// counting adds no atomic operation to an allocation.
struct Account {
    explicit Account(MemoryType of) noexcept : type(of) {}

    /// True if the caller must call UsageLedger::Settle once it has released the lock.
    [[nodiscard]] bool Add(std::size_t bytes) noexcept {
        live_bytes += bytes;
        total_bytes += bytes;
        ++live_count;
        ++total_count;
        return live_bytes > quota;
    }
    void Subtract(std::size_t bytes) noexcept {
        live_bytes -= bytes;
        --live_count;
    }

    SpinLock lock;
    const MemoryType type;
    std::size_t live_bytes = 0;
    std::size_t live_count = 0;
    std::size_t total_bytes = 0;
    std::size_t total_count = 0;
    std::size_t quota = 0;
    std::size_t settled_count = 0;  ///< `total_count` when the quota was last set.
};

/// Exact totals and peaks over many accounts.
///
/// Note [Quotas]
/// A shared counter would give the exact peak, but threads would queue for its cache line. Instead
/// the room below the peak is shared out as quotas. While every account is within its own, the sum
/// cannot be a new peak. One that goes over has all of them locked, summed and given new shares.
class UsageLedger {
public:
    struct Totals {
        Usage all;
        std::array<Usage, kMemoryTypes.size()> by_type;
    };

    /// `account` must live as long as the ledger is used.
    void Register(Account& account) {
        const std::lock_guard lock(mutex_);
        accounts_.push_back(&account);
    }

    [[gnu::noinline]] Totals Settle() noexcept { return Visit(/*reset=*/false); }

    /// Clears the sums, and lowers the peaks to what is live.
    void Reset() noexcept { Visit(/*reset=*/true); }

private:
    static void Sum(Usage& usage, const Account& account) noexcept {
        usage.live_bytes += account.live_bytes;
        usage.live_count += account.live_count;
        usage.total_bytes += account.total_bytes;
        usage.total_count += account.total_count;
    }

    Totals Visit(bool reset) noexcept {
        const std::lock_guard lock(mutex_);
        Totals totals{};
        std::size_t active = 0;
        std::array<std::size_t, kMemoryTypes.size()> active_by_type{};
        for (Account* const account : accounts_) {
            account->lock.lock();
            Sum(totals.all, *account);
            Sum(totals.by_type[IndexOf(account->type)], *account);
            if (account->total_count == account->settled_count) continue;
            ++active;
            ++active_by_type[IndexOf(account->type)];
        }
        const auto raise = [&](std::size_t& peak, Usage& usage) {
            peak = std::max(reset ? 0 : peak, usage.live_bytes);
            usage.peak_bytes = peak;
        };
        raise(peak_, totals.all);
        for (std::size_t i = 0; i < peaks_.size(); ++i) raise(peaks_[i], totals.by_type[i]);

        for (Account* const account : accounts_) {
            const std::size_t type = IndexOf(account->type);
            account->quota = account->live_bytes;
            if (account->total_count != account->settled_count) {
                account->quota += std::min(
                    (peak_ - totals.all.live_bytes) / active,
                    (peaks_[type] - totals.by_type[type].live_bytes) / active_by_type[type]);
            }
            if (reset) account->total_bytes = account->total_count = 0;
            account->settled_count = account->total_count;
            account->lock.unlock();
        }
        return totals;
    }

    std::mutex mutex_;
    std::vector<Account*> accounts_;
    std::size_t peak_ = 0;
    std::array<std::size_t, kMemoryTypes.size()> peaks_{};
};

}  // namespace drv_gpu_lib::detail
