#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <vector>

namespace drv_gpu_lib::tools {

template <typename Work>
[[nodiscard]] double TimeOnce(Work&& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

[[nodiscard]] inline double GetMedian(std::vector<double> samples) {
    const auto middle = samples.begin() + static_cast<std::ptrdiff_t>(samples.size() / 2);
    std::nth_element(samples.begin(), middle, samples.end());
    return *middle;
}

/// The median of `count` results of `measure`.
template <typename Measure>
[[nodiscard]] double MedianOf(std::size_t count, Measure&& measure) {
    std::vector<double> samples(count);
    for (double& sample : samples) sample = measure();
    return GetMedian(std::move(samples));
}

/// The seconds that one call of `step` takes: after a warm-up, the median of five batches that
/// together last about `duration`.
template <typename Step>
[[nodiscard]] double TimeSteps(double duration, Step&& step) {
    constexpr std::size_t kBatches = 5;
    std::size_t count = 1;
    const auto run_batch = [&] {
        return TimeOnce([&] {
            for (std::size_t i = 0; i < count; ++i) step();
        });
    };
    step();
    while (run_batch() < duration / kBatches / 2) count *= 2;
    return MedianOf(kBatches, run_batch) / static_cast<double>(count);
}

}  // namespace drv_gpu_lib::tools
