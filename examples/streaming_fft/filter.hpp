#pragma once

// A low-pass filter over an endless signal, by overlap-save: each block of 1,024 samples is
// transformed, multiplied by the filter's spectrum and transformed back, and its last 768 samples
// are kept. This file has all but the transforms: fft_filter_cufft.cu and fft_filter_opencl.cpp
// each bring their own.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <complex>
#include <ctime>
#include <iostream>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace filter {

using Sample = std::complex<float>;

constexpr std::size_t kBlock = 1024;
constexpr std::size_t kOverlap = 256;
constexpr std::size_t kHop = kBlock - kOverlap;
constexpr double kPi = 3.14159265358979323846;

/// A windowed sinc, with one more tap than the overlap has samples.
inline std::vector<double> MakeTaps() {
    std::vector<double> taps(kOverlap + 1);
    for (std::size_t i = 0; i < taps.size(); ++i) {
        const double x = static_cast<double>(i) - (kOverlap / 2.0);
        const double sinc = x == 0 ? 0.25 : std::sin(0.25 * kPi * x) / (kPi * x);
        taps[i] = sinc * (0.54 + (0.46 * std::cos(2 * kPi * x / kOverlap)));
    }
    return taps;
}

/// The taps' transform, divided by the gain of a transform and its inverse.
inline std::vector<Sample> MakeSpectrum() {
    const std::vector<double> taps = MakeTaps();
    std::vector<Sample> spectrum(kBlock);
    for (std::size_t bin = 0; bin < kBlock; ++bin) {
        std::complex<double> sum;
        for (std::size_t i = 0; i < taps.size(); ++i) {
            sum += taps[i] * std::polar(1.0, -2 * kPi * static_cast<double>(bin * i) / kBlock);
        }
        spectrum[bin] = Sample(sum / double{kBlock});
    }
    return spectrum;
}

/// The blocks of a frame: 1 MiB on a GPU, and less where a processor stands in for one.
inline std::size_t CountBlocks(const drv_gpu_lib::IBackend& backend) {
    return backend.GetDeviceInfo().is_gpu ? 170 : 3;
}

/// Noise that repeats, but not from frame to frame, and its filtered form by direct convolution.
class Signal {
public:
    Signal() : input_(kPeriod), output_(2 * kPeriod) {
        std::mt19937 random(1);
        std::uniform_real_distribution<float> level(-1, 1);
        for (Sample& sample : input_) sample = {level(random), level(random)};
        const std::vector<double> taps = MakeTaps();
        for (std::size_t at = 0; at < output_.size(); ++at) {
            std::complex<double> sum;
            for (std::size_t i = 0; i < std::min(taps.size(), at + 1); ++i) {
                sum += taps[i] * std::complex<double>(input_[(at - i) % kPeriod]);
            }
            output_[at] = Sample(sum);
        }
    }

    void Produce(Sample* frame, std::size_t count) {
        for (std::size_t i = 0; i < count; ++i) frame[i] = input_[produced_++ % kPeriod];
    }

    /// Throws unless these are the next results.
    void Check(const Sample* results, std::size_t count) {
        for (std::size_t i = 0; i < count; ++i, ++checked_) {
            const std::size_t at = checked_ < kPeriod ? checked_ : kPeriod + (checked_ % kPeriod);
            if (std::norm(results[i] - output_[at]) < 1e-8F) continue;
            throw std::runtime_error("sample " + std::to_string(checked_) + " is wrong");
        }
    }

    [[nodiscard]] bool IsAllChecked() const { return checked_ == produced_; }

private:
    static constexpr std::size_t kPeriod = 10'007;

    std::vector<Sample> input_;
    std::vector<Sample> output_;
    std::size_t produced_ = 0;
    std::size_t checked_ = 0;
};

/// Sends a frame through `kernel` every 2 ms, checks every result, and prints how that went.
inline void Run(drv_gpu_lib::MemoryManager& memory, const drv_gpu_lib::PipelineKernel& kernel) {
    using namespace drv_gpu_lib;
    using Clock = std::chrono::steady_clock;
    constexpr int kFrames = 500;
    const std::size_t samples = CountBlocks(memory.GetBackend()) * kHop;
    Signal signal;
    Clock::duration own_work{};  // making and checking the signal, which is not the filter's cost
    const auto timed = [&](const auto& work) {
        const Clock::time_point start = Clock::now();
        work();
        own_work += Clock::now() - start;
    };
    const auto sink = [&](const void* results, std::size_t bytes) {
        timed([&] { signal.Check(static_cast<const Sample*>(results), bytes / sizeof(Sample)); });
    };

    PipelineOptions options;
    options.record_bytes = options.result_bytes = sizeof(Sample);
    options.chunk_bytes = samples * sizeof(Sample);
    options.overlap_records = kOverlap;
    options.streams.priority = GetStreamPriorities(memory.GetBackend()).highest;
    FramePipeline pipeline(memory, kernel, sink, options);
    const auto filter_frame = [&] {
        auto* const frame = static_cast<Sample*>(pipeline.BorrowFrame());
        timed([&] { signal.Produce(frame, samples); });
        pipeline.SubmitFrame(samples * sizeof(Sample));
        pipeline.Flush();  // A loop with other work to do would call Poll between its steps.
    };

    // The first frames on each stream make its plans and load the kernels.
    for (unsigned i = 0; i < options.depth; ++i) filter_frame();
    pipeline.ResetStatistics();
    own_work = {};
    const std::clock_t cpu_start = std::clock();
    const Clock::time_point start = Clock::now();
    for (int i = 1; i <= kFrames; ++i) {
        filter_frame();
        std::this_thread::sleep_until(start + i * std::chrono::milliseconds(2));
    }
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    const double cpu = (static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC) -
                       std::chrono::duration<double>(own_work).count();
    if (!signal.IsAllChecked()) throw std::runtime_error("results are missing");

    const PipelineLatency latency = pipeline.GetStatistics().latency;
    std::cout << memory.GetBackend().Describe() << ": " << kFrames << " frames of "
              << FormatBytes(options.chunk_bytes) << ", all correct\n"
              << "latency: median " << std::lround(latency.median * 1e6) << " us, 99th percentile "
              << std::lround(latency.p99 * 1e6) << " us\n"
              << "CPU, besides making and checking the signal: "
              << std::lround(100 * std::max(cpu, 0.0) / seconds) << "% of a core\n";
}

/// Runs `program`, prints the error if it throws, and gives the exit status.
inline int ReportErrors(void (*program)()) {
    try {
        program();
        return 0;
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}

}  // namespace filter
