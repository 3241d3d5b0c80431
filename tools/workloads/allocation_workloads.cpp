#include "tools/workloads/allocation_workloads.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <random>
#include <thread>

#include "DrvGPU/interop/device_guard.hpp"

namespace drv_gpu_lib::tools {
namespace {

void RequireDisjoint(std::vector<LiveBlock>& blocks) {
    const auto start = [](const LiveBlock& block) {
        return reinterpret_cast<std::uintptr_t>(block.pointer);
    };
    std::sort(blocks.begin(), blocks.end(),
              [&](const LiveBlock& a, const LiveBlock& b) { return start(a) < start(b); });
    const auto overlap = [&](const LiveBlock& a, const LiveBlock& b) {
        return start(a) + a.bytes > start(b);
    };
    if (std::adjacent_find(blocks.begin(), blocks.end(), overlap) != blocks.end()) {
        throw DeviceError("the addresses of two live blocks overlap");
    }
}

/// Stops its thread and waits for it, however the timing ends.
struct SteppingThread {
    ~SteppingThread() { counter.Stop(); }

    StepCounter counter;
    std::future<void> done;
};

}  // namespace

void VerifyBlocks(IBackend& backend, std::vector<LiveBlock> blocks) {
    constexpr std::size_t kMostBlocks = 1000;
    // Where memory cannot be divided, a pointer is a handle and not an address.
    if (backend.IsDivisible(MemoryType::Device)) RequireDisjoint(blocks);
    backend.Synchronize();
    std::vector<DevicePointer> spots;
    for (std::size_t i = 0; i < blocks.size(); i += 1 + (blocks.size() / (kMostBlocks + 1))) {
        if (blocks[i].bytes < 2 * sizeof(std::size_t)) continue;
        spots.push_back({backend, blocks[i].pointer, 0});
        spots.push_back({backend, blocks[i].pointer, blocks[i].bytes - sizeof(std::size_t)});
    }
    for (std::size_t i = 0; i < spots.size(); ++i) Copy(spots[i], &i, sizeof i);
    for (std::size_t i = 0; i < spots.size(); ++i) {
        std::size_t mark = kUnlimited;
        Copy(&mark, spots[i], sizeof mark);
        if (mark != i) throw DeviceError("two live blocks share memory");
    }
}

std::vector<ChurnDraw> DrawChurn(const ChurnShape& shape) {
    std::mt19937 random(shape.seed);
    std::uniform_real_distribution<double> exponent(8,
                                                    std::log2(static_cast<double>(shape.largest)));
    std::vector<ChurnDraw> draws(detail::FloorPowerOfTwo(8 * shape.live + 8192));
    for (ChurnDraw& draw : draws) {
        draw.slot = static_cast<std::uint32_t>(random() % shape.live);
        draw.bytes = static_cast<std::uint32_t>(std::exp2(exponent(random)));
    }
    return draws;
}

double TimeStepsOnThreads(IBackend& backend, unsigned threads, double duration,
                          const std::function<void(unsigned thread, StepCounter& counter)>& work) {
    std::vector<SteppingThread> workers(threads);
    for (unsigned thread = 0; thread < threads; ++thread) {
        workers[thread].done = std::async(std::launch::async, [&, thread] {
            const DeviceGuard current(backend);
            work(thread, workers[thread].counter);
        });
    }
    for (const SteppingThread& worker : workers) {
        // A thread that has failed takes no step. Its exception is thrown below.
        while (worker.counter.GetSteps() < 2 &&
               worker.done.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout) {
        }
    }
    const auto count_steps = [&] {
        std::size_t steps = 0;
        for (const SteppingThread& worker : workers) steps += worker.counter.GetSteps();
        return steps;
    };
    const auto measure = [&] {
        const std::size_t before = count_steps();
        const double seconds = TimeOnce(
            [&] { std::this_thread::sleep_for(std::chrono::duration<double>(duration / 5)); });
        return seconds / static_cast<double>(std::max<std::size_t>(count_steps() - before, 1));
    };
    static_cast<void>(MedianOf(3, measure));
    const double seconds = MedianOf(5, measure);
    for (SteppingThread& worker : workers) worker.counter.Stop();
    for (SteppingThread& worker : workers) worker.done.get();
    return seconds;
}

template class BasicReplayer<Allocator>;

}  // namespace drv_gpu_lib::tools
