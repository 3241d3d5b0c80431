#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tools/workloads/allocation_blocks.hpp"
#include "tools/workloads/allocation_replay.hpp"
#include "tools/workloads/timing.hpp"

// Each workload gives the seconds for one allocation with its free, over about `duration` seconds.
// It then checks the blocks that it holds with VerifyBlocks. On several threads the result is the
// inverse of the throughput of all together.

namespace drv_gpu_lib::tools {

/// Counts the steps of one thread, on cache lines of its own.
class alignas(128) StepCounter {
public:
    /// Counts a step, and says whether to take it.
    [[nodiscard]] bool Next() noexcept {
        steps_.store(GetSteps() + 1, std::memory_order_relaxed);
        return !stopped_.load(std::memory_order_relaxed);
    }
    [[nodiscard]] std::size_t GetSteps() const noexcept {
        return steps_.load(std::memory_order_relaxed);
    }
    void Stop() noexcept { stopped_.store(true, std::memory_order_relaxed); }

private:
    std::atomic<std::size_t> steps_{0};
    std::atomic<bool> stopped_{false};
};

/// Runs `work` on each of `threads` threads, with the device current, and gives the seconds for a
/// step. Timing starts after every thread's first step and a warm-up.
[[nodiscard]] double TimeStepsOnThreads(
    IBackend& backend, unsigned threads, double duration,
    const std::function<void(unsigned thread, StepCounter& counter)>& work);

/// Allocates and frees one size.
template <typename Interface>
[[nodiscard]] double TimePair(Interface& allocator, const StreamsOf<Interface>& streams,
                              std::size_t bytes, double duration) {
    BlockTable<Interface> table(allocator, streams, 2);
    const double seconds = TimeSteps(duration, [&] { table.AllocateAndFree(bytes); });
    table.AllocateAll(bytes);
    VerifyBlocks(streams.backend, table.ListLive());
    return seconds;
}

struct ThreadedPairs {
    unsigned threads = 1;
    std::size_t bytes = kMiB;
    /// If not null, each thread opens a ScopedTag of this name.
    const char* tag = nullptr;
};

/// Pairs on threads that have a stream each.
template <typename Interface>
[[nodiscard]] double TimeThreadedPairs(Interface& allocator, const StreamsOf<Interface>& streams,
                                       const ThreadedPairs& pairs, double duration) {
    std::vector<std::unique_ptr<BlockTable<Interface>>> tables(pairs.threads);
    const auto work = [&](unsigned thread, StepCounter& counter) {
        std::optional<ScopedTag> tag;
        if (pairs.tag != nullptr) tag.emplace(pairs.tag);
        tables[thread] = std::make_unique<BlockTable<Interface>>(allocator, streams, 2);
        BlockTable<Interface>& table = *tables[thread];
        while (counter.Next()) table.AllocateAndFree(pairs.bytes);
        table.AllocateAll(pairs.bytes);
    };
    const double seconds = TimeStepsOnThreads(streams.backend, pairs.threads, duration, work);
    std::vector<LiveBlock> live;
    for (const auto& table : tables) live = table->ListLive(std::move(live));
    VerifyBlocks(streams.backend, std::move(live));
    return seconds;
}

/// Frees a random one of `live` blocks, and allocates 256 B to 1 MiB, log-uniform, in its place.
template <typename Interface>
[[nodiscard]] double TimeChurn(Interface& allocator, const StreamsOf<Interface>& streams,
                               std::size_t live, double duration) {
    Churner<Interface> churner(allocator, streams, {live});
    // A heap that was filled in order is tidier than one in use, so age it first.
    const Deadline aged(2 * duration);
    for (std::size_t steps = 0; steps < 4 * live && !aged.HasPassed(); ++steps) churner.Step();
    const double seconds = TimeSteps(duration, [&] { churner.Step(); });
    VerifyBlocks(streams.backend, churner.GetTable().ListLive());
    return seconds;
}

/// Churn on `threads` threads, each with a stream and 64 blocks of 256 B to 64 KiB.
template <typename Interface>
[[nodiscard]] double TimeThreads(Interface& allocator, const StreamsOf<Interface>& streams,
                                 unsigned threads, double duration) {
    std::vector<std::unique_ptr<Churner<Interface>>> churners(threads);
    const auto work = [&](unsigned thread, StepCounter& counter) {
        churners[thread] = std::make_unique<Churner<Interface>>(
            allocator, streams, ChurnShape{64, 64 * kKiB, thread + 1});
        Churner<Interface>& churner = *churners[thread];
        while (counter.Next()) churner.Step();
    };
    const double seconds = TimeStepsOnThreads(streams.backend, threads, duration, work);
    std::vector<LiveBlock> live;
    for (const auto& churner : churners) live = churner->GetTable().ListLive(std::move(live));
    VerifyBlocks(streams.backend, std::move(live));
    return seconds;
}

/// Allocates 256 B to 1 MiB on one stream, and frees each block on another, 16 blocks later.
template <typename Interface>
[[nodiscard]] double TimeHandOver(Interface& allocator, const StreamsOf<Interface>& streams,
                                  double duration) {
    constexpr std::size_t kInFlight = 16;
    const auto consumer = streams.open();
    Churner<Interface> producer(allocator, streams, {kInFlight});
    std::size_t oldest = 0;
    const double seconds = TimeSteps(duration, [&] {
        const std::size_t slot = oldest++ % kInFlight;
        producer.GetTable().Free(slot, consumer);
        producer.Refill(slot);
    });
    VerifyBlocks(streams.backend, producer.GetTable().ListLive());
    return seconds;
}

}  // namespace drv_gpu_lib::tools
