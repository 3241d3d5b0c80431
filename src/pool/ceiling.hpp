#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace drv_gpu_lib::detail {

/// How much a pool of slabs may reserve before it has to trade idle slabs for new ones.
///
/// It is the most that the pool has held, so a trade happens only where it avoids a new peak. Each
/// trade raises it a little. A program that needs its slabs in turn therefore comes to keep them
/// all, and stops calling the driver. Threads that race here change only how much is traded.
class Ceiling {
public:
    /// How much should go before a pool that holds `reserved` takes `bytes` more.
    [[nodiscard]] std::size_t GetExcess(std::size_t reserved, std::size_t bytes) noexcept {
        std::size_t ceiling = bytes_.load();
        while (ceiling < reserved && !bytes_.compare_exchange_weak(ceiling, reserved)) {
        }
        return bytes - std::min(bytes, ceiling - std::min(ceiling, reserved));
    }

    void NoteTrade(std::size_t traded_bytes) noexcept { bytes_ += traded_bytes / kTradesToKeep; }

    /// Ends all trading until the next Reset.
    void Lift() noexcept { bytes_ = kLifted; }
    [[nodiscard]] bool IsLifted() const noexcept { return bytes_ >= kLifted; }

    /// For when memory goes back for another reason, after which the past is no guide.
    void Reset() noexcept { bytes_ = 0; }

private:
    static constexpr std::size_t kTradesToKeep = 8;
    static constexpr std::size_t kLifted = SIZE_MAX / 2;

    std::atomic<std::size_t> bytes_{0};
};

}  // namespace drv_gpu_lib::detail
