#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "benchmarks/harness.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {

/// A step of a real-time loop. Only `run` is timed.
struct PacedStep {
    std::string name;
    std::function<void()> run;
    /// Before the thread goes idle, and after `run`.
    std::function<void()> prepare = [] {};
    std::function<void()> check = [] {};
};

/// Runs each step `count` times, after the thread has slept for 2 ms, and gives the median and the
/// 99th percentile of each. Its CPU time is the whole process's, up to 0.5 ms after the step, so it
/// counts threads that go on spinning. The first step is ours, and the others become its peers.
///
/// The steps take turns, since what else runs on the host changes the times from moment to moment.
/// A turn is two runs, and the first is not counted: so each finds the caches as in its own
/// program.
[[nodiscard]] inline Result TimePaced(std::size_t count, const std::vector<PacedStep>& steps) {
    std::vector<std::vector<double>> times(steps.size());
    std::vector<std::vector<double>> cpu_times(steps.size());
    for (std::size_t which = 0; times.back().size() < count; which = (which + 1) % steps.size()) {
        for (const bool counted : {false, true}) {
            steps[which].prepare();
            std::this_thread::sleep_for(std::chrono::milliseconds(2));
            const std::clock_t start = std::clock();
            const double seconds = tools::TimeOnce(steps[which].run);
            std::this_thread::sleep_for(std::chrono::microseconds(500));
            const double cpu = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
            steps[which].check();
            if (!counted) continue;
            times[which].push_back(seconds);
            cpu_times[which].push_back(cpu);
        }
    }
    const auto summarise = [&](std::size_t which) {
        std::vector<double>& own = times[which];
        std::sort(own.begin(), own.end());
        Result result{own[count / 2], {{"cpu_ns", tools::GetMedian(cpu_times[which]) * 1e9}}};
        if (count >= 200) result.counters["p99_ns"] = own[count * 99 / 100] * 1e9;
        return result;
    };
    Result result = summarise(0);
    for (std::size_t i = 1; i < steps.size(); ++i) result.AddPeer(steps[i].name, summarise(i));
    return result;
}

}  // namespace drv_gpu_lib::benchmarks
