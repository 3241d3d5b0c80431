#include <atomic>
#include <random>
#include <thread>

#include "tests/support/device_test.hpp"
#include "tools/workloads/allocation_workloads.hpp"

namespace drv_gpu_lib::test {
namespace {

class Budgets : public DeviceTest {
protected:
    [[nodiscard]] bool GrowsInPlace() const { return Backend().Find<IVirtualMemory>() != nullptr; }
    void Touch(std::size_t bytes) { Memory().Free(Memory().Allocate(bytes)); }

    void ReplayInATenthMoreThanThePeak(const std::string& name) {
        if (GetParam() != "CPU" && GetParam() != "CUDA")
            GTEST_SKIP() << "only for real virtual memory";
        const tools::Trace trace =
            tools::ReadTrace(DRVGPU_SOURCE_DIR "/benchmarks/traces/" + name + ".csv");
        const std::size_t budget = trace.peak_live_bytes / 10 * 11;
        // A GPU may be shared, so it needs room to spare.
        const bool fits = GetParam() == "CUDA"
                              ? Memory().GetAvailableMemory() >= 2 * trace.peak_live_bytes
                              : Backend().GetDeviceInfo().total_memory >= budget;
        if (!fits) GTEST_SKIP() << "the device has no room for " << FormatBytes(budget);
        MemoryOptions options;
        options.budget[MemoryType::Device] = budget;
        tools::PoolAllocator pool(Backend(), options);
        tools::Replayer(trace, Backend()).Verify(pool);
        EXPECT_EQ(pool.GetManager().GetPeakMemoryUsage(), trace.peak_live_bytes);
        EXPECT_LE(pool.GetPeakReserved(), budget);
    }
};
DRVGPU_RUN_ON_ALL(Budgets);

TEST_P(Budgets, IdleMemoryMakesRoomForALargerBlock) {
    for (const bool in_place : {true, false}) {
        MemoryOptions options;
        options.budget[MemoryType::Device] = 128 * kMiB;
        options.virtual_memory = in_place;
        Configure(options);
        Touch(64 * kMiB);
        Touch(96 * kMiB);
        Touch(75 * kMiB);
        const auto kept = Memory().AllocateBuffer(kKiB);
        const auto also_kept = Memory().AllocateBuffer(2 * kMiB);
        Touch(100 * kMiB);
        EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 128 * kMiB);
    }
}

TEST_P(Budgets, OfAnySizeAreNotLostToOneSmallBlock) {
    for (const MemoryType type : Types()) {
        for (const std::size_t budget : {kMiB, 8 * kMiB, 48 * kMiB}) {
            // Pages have 2 MiB, whatever the budget.
            if (type == MemoryType::Device && GrowsInPlace() && budget < 48 * kMiB) continue;
            SetBudget(budget, type);
            static_cast<void>(Memory().AllocateBuffer(budget / 10 * 6, type));
            Memory().Synchronize();
            const auto kept = Memory().AllocateBuffer(budget / 48, type);
            EXPECT_NO_THROW(static_cast<void>(Memory().AllocateBuffer(budget / 10 * 8, type)))
                << ToString(type) << " under " << budget;
        }
    }
}

TEST_P(Budgets, AreNotWastedOnAnIdleBlockThatIsTooLarge) {
    SetBudget(128 * kMiB);
    Touch(112 * kMiB);
    const auto first = Memory().AllocateBuffer(58 * kMiB);
    EXPECT_NO_THROW(Touch(58 * kMiB));
}

TEST_P(Budgets, CanBeUsedToTheLastByte) {
    for (const MemoryType type : Types()) {
        SetBudget(kMiB, type);
        const auto half = Memory().AllocateBuffer(kMiB / 2, type);
        EXPECT_EQ(Memory().GetAvailableMemory(type), kMiB / 2);
        const auto other_half = Memory().AllocateBuffer(kMiB / 2, type);
        EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(1, type)), OutOfMemory);
    }
}

TEST_P(Budgets, ThePagesOfHolesMoveAndLiveBlocksDoNot) {
    if (!GrowsInPlace()) GTEST_SKIP() << "the backend has no virtual memory";
    SetBudget(64 * kMiB);
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers(16);
    for (auto& buffer : buffers) buffer = Memory().AllocateBuffer(4 * kMiB);
    const Bytes data = MakeBytes(4 * kMiB);
    for (std::size_t i = 0; i < buffers.size(); i += 2) {
        Copy(*buffers[i], data.data(), data.size());
        buffers[i + 1].reset();
    }
    Fill(*Memory().AllocateBuffer(32 * kMiB), 32 * kMiB, std::uint8_t{1});
    for (std::size_t i = 1; i < buffers.size(); i += 2)
        buffers[i] = Memory().AllocateBuffer(4 * kMiB);
    for (std::size_t i = 0; i < buffers.size(); i += 2)
        EXPECT_TRUE(SameBytes(ReadBytes(*buffers[i]), data));
}

TEST_P(Budgets, TheFftTraceReplaysInATenthMoreThanItsPeak) {
    ReplayInATenthMoreThanThePeak("fft_batches");
}

TEST_P(Budgets, TheTrainingTraceReplaysInATenthMoreThanItsPeak) {
    ReplayInATenthMoreThanThePeak("gpt2_train");
}

TEST_P(Budgets, TheDecodingTraceReplaysInATenthMoreThanItsPeak) {
    ReplayInATenthMoreThanThePeak("llm_decode");
}

TEST_P(Budgets, TheTableTraceReplaysInATenthMoreThanItsPeak) {
    ReplayInATenthMoreThanThePeak("table_ops");
}

TEST_P(Budgets, ExhaustionSaysWhatIsWhereAndLeavesTheManagerUsable) {
    SetBudget(16 * kMiB);
    const ScopedTag tag("weights");
    const auto held = Memory().AllocateBuffer(10 * kMiB);
    const std::string message =
        MessageOf<std::bad_alloc>([&] { return Memory().Allocate(7 * kMiB); });
    for (const char* const part :
         {"7 MiB", "Device", "Live 10 MiB", "reserved 10 MiB", "largest free block",
          "budget 16 MiB", "free on the device", "'weights' 10 MiB"}) {
        EXPECT_THAT(message, HasSubstr(part));
    }
    EXPECT_THAT(message, HasSubstr(Backend().GetDeviceInfo().name));
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), 10 * kMiB);
    Touch(6 * kMiB);
}

TEST_P(Budgets, TheCallbackMayFreeMemoryAndTheHostIsTheLastResort) {
    std::vector<std::shared_ptr<IMemoryBuffer>> cache;
    std::vector<unsigned> attempts;
    MemoryOptions options;
    options.budget[MemoryType::Device] = 8 * kMiB;
    options.on_out_of_memory = [&](const Shortage& shortage) {
        attempts.push_back(shortage.attempt);
        if (cache.empty()) return false;
        cache.pop_back();
        return true;
    };
    Configure(options);
    for (int i = 0; i < 2; ++i) cache.push_back(Memory().AllocateBuffer(4 * kMiB));
    const AllocationOptions lenient{
        MemoryType::Device, {}, MemoryFlags::HostFallback | MemoryFlags::Zeroed};
    const auto on_device = Memory().AllocateBuffer(8 * kMiB, lenient);
    EXPECT_EQ(on_device->GetType(), MemoryType::Device);
    EXPECT_THAT(attempts, ::testing::ElementsAre(0, 1));

    const auto on_host = Memory().AllocateBuffer(1024, lenient);
    EXPECT_EQ(on_host->GetType(), MemoryType::Shared);
    EXPECT_EQ(Memory().GetSnapshot().types[MemoryType::Shared].live_bytes, 1024U);
    Add(*on_host, 256, 3);
    EXPECT_EQ(ReadWords(*on_host), Words(256, 3));
    EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(1024)), OutOfMemory);
}

TEST_P(Budgets, ACallbackThatAllocatesGetsTheFailureAndIsNotCalledAgain) {
    std::shared_ptr<IMemoryBuffer> cache;
    int calls = 0;
    MemoryOptions options;
    options.budget[MemoryType::Device] = 8 * kMiB;
    options.on_out_of_memory = [&](const Shortage& /*shortage*/) {
        ++calls;
        EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(kMiB)), OutOfMemory);
        return std::exchange(cache, nullptr) != nullptr;
    };
    Configure(options);
    for (const int expected : {1, 2}) {
        cache = Memory().AllocateBuffer(8 * kMiB);
        EXPECT_EQ(Memory().AllocateBuffer(4 * kMiB)->GetSize(), 4 * kMiB);
        EXPECT_EQ(calls, expected);
    }
}

TEST_P(Budgets, MemoryThatCannotBeCarvedCannotBeReserved) {
    if (Backend().IsDivisible(MemoryType::Device)) GTEST_SKIP() << "its Device memory is carved";
    EXPECT_THROW(Memory().Reserve(kMiB), Unsupported);
}

TEST_P(Budgets, ReservedMemoryServesAnyStream) {
    if (!Backend().IsDivisible(MemoryType::Device))
        GTEST_SKIP() << "its Device memory is not carved";
    Memory().Reserve(96 * kMiB);
    const std::size_t reserved = Memory().GetReservedMemory();
    Memory().Reserve(96 * kMiB);
    const Stream stream(Backend());
    const auto large = Memory().AllocateBuffer(64 * kMiB, stream);
    const auto rest = Memory().AllocateBuffer(32 * kMiB);
    const auto small = Memory().AllocateBuffer(100);
    EXPECT_EQ(Memory().GetReservedMemory(), reserved);
    EXPECT_EQ(Memory().GetSnapshot().total.cache_hits, 3U);
    EXPECT_THROW(Memory().Reserve(SIZE_MAX), OutOfMemory);
}

TEST_P(Budgets, TheReleaseThresholdAppliesAtSynchronize) {
    MemoryOptions options;
    options.release_threshold[MemoryType::Device] = 40 * kMiB;
    Configure(options);
    {
        const auto first = Memory().AllocateBuffer(40 * kMiB);
        const auto second = Memory().AllocateBuffer(80 * kMiB);
    }
    EXPECT_GE(Memory().GetReservedMemory(), 120 * kMiB);
    Memory().Synchronize();
    EXPECT_LE(Memory().GetReservedMemory(), 40 * kMiB);
    Touch(40 * kMiB);
    Memory().SetBudget(kMiB);
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
    EXPECT_EQ(Memory().GetBudget(), kMiB);
}

TEST_P(Budgets, ALargeSharedBufferPinsLittleMoreThanItsSize) {
    if (Backend().GetDeviceInfo().max_allocation < 134 * kMiB)
        GTEST_SKIP() << "the device is too small";
    const auto buffer = Memory().AllocateBuffer((130 * kMiB) + 1, MemoryType::Shared);
    EXPECT_LE(Memory().GetReservedMemory(), 134 * kMiB);
}

TEST_P(Budgets, ThreadsUnderATightBudgetNeverFailWhileThereIsRoom) {
    constexpr unsigned kThreads = 4;
    SetBudget(kThreads * 12 * kMiB);
    std::atomic<int> failures{0};
    std::vector<std::thread> threads;
    threads.reserve(kThreads);
    for (unsigned seed = 0; seed < kThreads; ++seed) {
        threads.emplace_back([&, seed] {
            std::mt19937 random(seed);
            const std::array<Stream, 3> streams = {Stream(Backend()), Stream(Backend()),
                                                   Stream(Backend())};
            for (int step = 0; step < 150; ++step) {
                const bool served = detail::Attempt("allocation", [&] {
                    static_cast<void>(Memory().AllocateBuffer(1 + (random() % (6 * kMiB)),
                                                              streams.at(random() % 3)));
                });
                if (!served) ++failures;
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(failures, 0);
}

TEST(Options, ComeFromTheEnvironmentUnlessTheyAreSet) {
    const auto backend = CreateBackend(BackendType::CPU);
    const ScopedVariable budget("DRVGPU_BUDGET", "25%");
    const ScopedVariable pinned("DRVGPU_PINNED_BUDGET", "1.5 GiB");
    const ScopedVariable reserve("DRVGPU_RESERVE", "8mb");
    const MemoryManager memory(backend.get());
    EXPECT_EQ(memory.GetBudget(), backend->GetDeviceInfo().total_memory / 4);
    EXPECT_EQ(memory.GetBudget(MemoryType::Shared), 1536 * kMiB);
    EXPECT_EQ(memory.GetSnapshot().total.largest_free_block, 8 * kMiB);
    MemoryOptions options;
    options.budget[MemoryType::Device] = 64 * kMiB;
    EXPECT_EQ(MemoryManager(backend.get(), options).GetBudget(), 64 * kMiB);
    for (const char* const name : {"DRVGPU_BUDGET", "DRVGPU_RELEASE_THRESHOLD", "DRVGPU_POOL",
                                   "DRVGPU_CHECK", "DRVGPU_VIRTUAL_MEMORY"}) {
        const ScopedVariable wrong(name, "lots");
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { const MemoryManager refused(backend.get()); }),
                    HasSubstr(name));
    }
}

TEST_P(Budgets, AWholeBufferCacheIsTightUntilThatCostsTooManyMisses) {
    if (!IsOpenCl()) GTEST_SKIP() << "its Device memory is carved";
    const Stream stream(Backend());
    const auto alternate = [&](int times) {
        for (int i = 0; i < times; ++i) {
            for (const std::size_t size : {256 * kMiB, 96 * kMiB})
                Memory().Free(Memory().Allocate(size, stream));
        }
    };
    alternate(3);
    EXPECT_EQ(Memory().GetSnapshot().total.peak_reserved_bytes, 256 * kMiB);
    alternate(100);
    const std::size_t hits = Memory().GetSnapshot().total.cache_hits;
    alternate(1000);
    EXPECT_EQ(Memory().GetSnapshot().total.cache_hits, hits + 2000);
    EXPECT_EQ(Memory().GetReservedMemory(), 352 * kMiB);
}

}  // namespace
}  // namespace drv_gpu_lib::test
