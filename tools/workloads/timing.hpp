#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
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

/// The mean and the slowest of calls that are timed one by one. Each time includes a reading of the
/// clock.
class CallTimes {
public:
    template <typename Call>
    void Time(Call&& call) {
        const double seconds = TimeOnce(call);
        slowest_ = std::max(slowest_, seconds);
        total_ += seconds;
        ++count_;
    }

    [[nodiscard]] double GetSlowest() const noexcept { return slowest_; }
    [[nodiscard]] double GetMean() const noexcept {
        return count_ == 0 ? 0 : total_ / static_cast<double>(count_);
    }

private:
    double slowest_ = 0;
    double total_ = 0;
    std::size_t count_ = 0;
};

class Deadline {
public:
    explicit Deadline(double seconds_from_now) : length_(seconds_from_now) {}

    [[nodiscard]] bool HasPassed() const {
        return std::chrono::steady_clock::now() - start_ >= length_;
    }

private:
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
    std::chrono::duration<double> length_;
};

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

/// The seconds that one call of each step takes, over about `duration` for each. They take turns in
/// batches of a millisecond or two, so that a machine whose speed drifts treats them alike.
[[nodiscard]] inline std::vector<double> TimeInTurns(
    double duration, const std::vector<std::function<void()>>& steps) {
    constexpr double kLeastBatch = 1e-3;
    constexpr std::size_t kLeastTurns = 5;
    std::vector<std::size_t> counts(steps.size(), 1);
    const auto run_batch = [&](std::size_t which) {
        return TimeOnce([&] {
            for (std::size_t i = 0; i < counts[which]; ++i) steps[which]();
        });
    };
    for (std::size_t which = 0; which < steps.size(); ++which) {
        steps[which]();
        while (run_batch(which) < kLeastBatch) counts[which] *= 2;
    }
    std::vector<std::vector<double>> samples(steps.size());
    double left = duration * static_cast<double>(steps.size());
    for (std::size_t turn = 0; turn < kLeastTurns || left > 0; ++turn) {
        for (std::size_t which = 0; which < steps.size(); ++which) {
            const double seconds = run_batch(which);
            samples[which].push_back(seconds / static_cast<double>(counts[which]));
            left -= seconds;
        }
    }
    std::vector<double> medians(steps.size());
    std::transform(samples.begin(), samples.end(), medians.begin(), GetMedian);
    return medians;
}

}  // namespace drv_gpu_lib::tools
