// Counters, tags and traces while several threads allocate.

#include <array>
#include <atomic>
#include <optional>
#include <thread>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr std::size_t kThreads = 4;

template <typename Work>
void OnThreads(Work work) {
    std::vector<std::thread> threads;
    threads.reserve(kThreads);
    for (std::size_t index = 0; index < kThreads; ++index) threads.emplace_back(work, index);
    for (std::thread& thread : threads) thread.join();
}

TEST(Threads, PeaksAreExactInAllAndByTag) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    std::atomic<std::size_t> arrived{0};
    OnThreads([&](std::size_t index) {
        const Stream stream(gpu.GetBackend());
        const ScopedTag tag(index % 2 == 0 ? "even" : "odd");
        for (int i = 0; i < 5000; ++i) {
            const auto buffer = memory.AllocateBuffer(i == 2500 ? 1001 : 1000, stream);
            if (i % 500 == 0) static_cast<void>(memory.GetSnapshot());
            if (i != 2500) continue;
            for (++arrived; arrived != kThreads;) std::this_thread::yield();
        }
    });
    const MemoryStatistics statistics = memory.GetSnapshot();
    EXPECT_EQ(statistics.total.peak_bytes, kThreads * 1001);
    EXPECT_EQ(statistics.total.total_count, kThreads * 5000);
    ASSERT_EQ(statistics.tags.size(), 2U);
    for (const TagStatistics& tag : statistics.tags) {
        EXPECT_EQ(tag.peak_bytes, kThreads / 2 * 1001);
        EXPECT_EQ(tag.live_count, 0U);
    }
}

TEST(Threads, WithLanesOfTheirOwnOnOneStreamStillShareItsMemory) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    memory.SetBudget(8 * kMiB);
    std::array<std::atomic<void*>, 16> passed{};
    OnThreads([&](std::size_t index) {
        detail::this_thread.lane_choice = static_cast<std::uint32_t>(index);
        for (std::size_t i = 0; i < 3000; ++i) {
            auto* const block = static_cast<std::size_t*>(memory.Allocate(64 * kKiB));
            *block = index;
            std::this_thread::yield();
            EXPECT_EQ(*block, index);
            void* const other = passed.at(i % passed.size()).exchange(block);
            i % 2 == 0 ? memory.Free(other) : memory.Free(other, StreamRef());
        }
    });
    for (const auto& block : passed) memory.Free(block);
    EXPECT_EQ(memory.GetAllocationCount(), 0U);
    EXPECT_NO_THROW(memory.Free(memory.Allocate(8 * kMiB)));
}

TEST(Threads, ABufferThatOutlivesItsObjectOrItsManagerReturnsItsRecordOnce) {
    for (int round = 0; round < 200; ++round) {
        std::optional<DrvGPU> gpu(CreateBackend(BackendType::CPU));
        auto buffer = gpu->GetMemoryManager().AllocateBuffer(64, MemoryType::Shared);
        auto plain = gpu->GetMemoryManager().AllocateBuffer(64);
        std::weak_ptr<IMemoryBuffer> watched = plain;
        const std::weak_ptr<IBackend> backend = gpu->GetBackend().weak_from_this();
        std::optional<DeviceAccess> access(std::in_place, *buffer);
        OnThreads([&](std::size_t index) {
            if (index == 0) gpu.reset();
            if (index == 1) buffer = plain = nullptr;
            if (index == 2) watched.reset();
            if (index == 3) access.reset();
        });
        ASSERT_TRUE(backend.expired());
    }
}

TEST(Threads, FillOneTraceInWhichEachFreeFollowsItsAllocation) {
    const TemporaryFolder folder;
    MemoryOptions options;
    options.trace_path = folder.GetPath("run.csv");
    const DrvGPU gpu(CreateBackend(BackendType::CPU), options);
    MemoryManager& memory = gpu.GetMemoryManager();
    constexpr std::size_t kEach = 15'000;
    std::atomic<void*> passed{nullptr};
    OnThreads([&](std::size_t index) {
        const Stream stream(gpu.GetBackend());
        const ScopedTag tag("thread " + std::to_string(index));
        for (std::size_t i = 0; i < kEach; ++i) {
            memory.Free(passed.exchange(memory.Allocate(100, stream)), stream);
        }
    });
    memory.Free(passed);
    // Nothing asks for the last rows: they must arrive by themselves.
    std::size_t events = 0;
    for (int attempt = 0; attempt < 50 && events != 2 * kThreads * kEach; ++attempt) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        const tools::Trace trace = tools::ReadTrace(folder.GetPath("run.csv"));
        EXPECT_LE(trace.peak_live_bytes, (kThreads + 1) * 100);
        events = trace.events.size();
    }
    EXPECT_EQ(events, 2 * kThreads * kEach);
}

}  // namespace
}  // namespace drv_gpu_lib::test
