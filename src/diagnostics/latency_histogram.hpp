#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>

#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {

/// Counts any number of times in fixed memory, each to within 1 part in 64.
class LatencyHistogram {
public:
    void Add(std::chrono::nanoseconds time) noexcept {
        const auto value = static_cast<std::size_t>(std::max(time, time.zero()).count());
        const unsigned shift = FloorLog2(value | kSteps) - kStepBits;
        ++counts_[(shift * kSteps) + (value >> shift)];
        ++total_;
        longest_ = std::max(longest_, value);
    }

    [[nodiscard]] std::size_t GetCount() const noexcept { return total_; }

    /// The seconds that `share` of the times are within, rounded up; 0 if there are none.
    [[nodiscard]] double GetQuantile(double share) const noexcept {
        const auto rank = static_cast<std::size_t>(std::ceil(share * static_cast<double>(total_)));
        std::size_t bin = 0;
        for (std::size_t seen = counts_[0]; seen < rank;) seen += counts_[++bin];
        const std::size_t shift = std::max(bin / kSteps, std::size_t{1}) - 1;
        const std::size_t top = ((bin - (shift * kSteps) + 1) << shift) - 1;
        return static_cast<double>(std::min(top, longest_)) / 1e9;
    }

private:
    static constexpr unsigned kStepBits = 6;
    static constexpr std::size_t kSteps = std::size_t{1} << kStepBits;

    std::array<std::size_t, (64 - kStepBits) * kSteps> counts_{};
    std::size_t total_ = 0;
    std::size_t longest_ = 0;
};

}  // namespace drv_gpu_lib::detail
