// Device memory without virtual memory: how much it reserves, and when slabs go back.

#include <cmath>
#include <future>

#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"
#include "tests/support/scripted_backend.hpp"
#include "tools/trace/address_backend.hpp"
#include "tools/workloads/allocation_workloads.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr std::array kTraceNames{"fft_batches", "gpt2_train", "llm_decode", "table_ops"};
constexpr std::size_t kThreeGigabytes = 3'000'000'000;
constexpr std::size_t kFiveGigabytes = 5'000'000'000;

MemoryOptions WithSlabs(std::size_t budget = SIZE_MAX) {
    MemoryOptions options;
    options.virtual_memory = false;
    options.budget[MemoryType::Device] = budget;
    return options;
}

tools::Trace ReadRecorded(const std::string& name) {
    return tools::ReadTrace(DRVGPU_SOURCE_DIR "/benchmarks/traces/" + name + ".csv");
}

/// The requests that went to the driver. No slab goes back without one.
std::size_t CountMisses(const MemoryManager& memory) {
    const PoolStatistics total = memory.GetSnapshot().total;
    return total.total_count - total.cache_hits;
}

double GetFootprint(const MemoryManager& memory) {
    const PoolStatistics total = memory.GetSnapshot().total;
    return static_cast<double>(total.peak_reserved_bytes) / static_cast<double>(total.peak_bytes);
}

void UseInTurn(MemoryManager& memory, std::initializer_list<std::size_t> sizes, int times = 1) {
    for (int i = 0; i < times; ++i) {
        for (const std::size_t bytes : sizes) memory.Free(memory.Allocate(bytes));
    }
}

/// Leaves `count` empty slabs.
void UseTogether(MemoryManager& memory, std::size_t count, std::size_t bytes,
                 StreamRef stream = {}) {
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = memory.Allocate(bytes, stream);
    for (void* const block : blocks) memory.Free(block);
}

TEST(Slabs, TheTracesReplayTightlyAndOnceWarmWithoutTheDriver) {
    double product = 1;
    for (const char* const name : kTraceNames) {
        const tools::Trace trace = ReadRecorded(name);
        tools::AddressBackend backend(128 * kGiB);
        tools::PoolAllocator pool(backend, WithSlabs());
        tools::Replayer replayer(trace, backend);
        const auto count_misses = [&] {
            const std::size_t before = CountMisses(pool.GetManager());
            replayer.Run(pool);
            return CountMisses(pool.GetManager()) - before;
        };
        EXPECT_LE(count_misses(), 128U) << name;
        EXPECT_LE(count_misses(), 4U) << name;
        EXPECT_EQ(count_misses() + count_misses(), 0U) << name;
        EXPECT_LE(GetFootprint(pool.GetManager()), 1.45) << name;
        product *= GetFootprint(pool.GetManager());
    }
    EXPECT_LE(std::pow(product, 1.0 / kTraceNames.size()), 1.30);
}

TEST(Slabs, TheTracesReplayUnderABudgetOfAFifthMoreThanTheirPeak) {
    for (const char* const name : kTraceNames) {
        const tools::Trace trace = ReadRecorded(name);
        tools::AddressBackend backend(32 * kGiB);
        tools::PoolAllocator pool(backend, WithSlabs(trace.peak_live_bytes / 5 * 6));
        EXPECT_NO_THROW(tools::Replayer(trace, backend).Run(pool)) << name;
    }
}

TEST(Slabs, StreamsThatTakeTurnsShareALargeBlock) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    const std::array streams{Stream(backend), Stream(backend), Stream(backend)};
    for (std::size_t turn = 0; turn < 12; ++turn) {
        memory.Free(memory.Allocate(256 * kMiB, streams.at(turn % streams.size())));
        memory.Synchronize();
    }
    EXPECT_EQ(memory.GetReservedMemory(), 256 * kMiB);
}

TEST(Slabs, WhatWasReservedIsNotTraded) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    memory.Reserve(256 * kMiB);
    const auto larger = memory.AllocateBuffer(300 * kMiB);
    const std::size_t misses = CountMisses(memory);
    const auto planned = memory.AllocateBuffer(256 * kMiB);
    EXPECT_EQ(CountMisses(memory), misses);
}

TEST(Slabs, TwoHugeBuffersFitABudgetOfTheirPeak) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager exact(&backend, WithSlabs(kFiveGigabytes));
    EXPECT_NO_THROW(UseInTurn(exact, {kThreeGigabytes, kFiveGigabytes}, 20));
    for (const std::size_t percent : {101U, 105U, 120U}) {
        MemoryManager in_turn(&backend, WithSlabs(kFiveGigabytes / 100 * percent));
        UseInTurn(in_turn, {kThreeGigabytes, kFiveGigabytes}, 20);
        EXPECT_LE(GetFootprint(in_turn), 1.05) << percent;

        MemoryManager together(&backend,
                               WithSlabs((kThreeGigabytes + kFiveGigabytes) / 100 * percent));
        UseInTurn(together, {kFiveGigabytes});
        const auto kept = together.AllocateBuffer(kThreeGigabytes);
        UseInTurn(together, {kFiveGigabytes});
        EXPECT_LE(GetFootprint(together), 1.05) << percent;
    }
}

TEST(Slabs, TwoHugeBuffersInTurnShareASlabOnALargeDevice) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    UseInTurn(memory, {kThreeGigabytes, kFiveGigabytes}, 20);
    EXPECT_LE(GetFootprint(memory), 1.05);
    EXPECT_EQ(CountMisses(memory), 2U);
}

TEST(Slabs, WhatIsTradedBackAndForthComesToStay) {
    for (const std::size_t device : {16 * kGiB, 32 * kGiB}) {
        tools::AddressBackend backend(device);
        MemoryManager memory(&backend, WithSlabs());
        UseInTurn(memory, {kThreeGigabytes, kFiveGigabytes});
        EXPECT_LE(GetFootprint(memory), 1.05);
        UseInTurn(memory, {kThreeGigabytes, kFiveGigabytes}, 8);
        const std::size_t misses = CountMisses(memory);
        UseInTurn(memory, {kThreeGigabytes, kFiveGigabytes}, 20);
        EXPECT_EQ(CountMisses(memory), misses);
    }
}

TEST(Slabs, OneSmallBlockDoesNotKeepMuchOfTheDevice) {
    tools::AddressBackend backend(16 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    UseInTurn(memory, {6 * kGiB});
    const auto kept = memory.AllocateBuffer(2 * kMiB);
    EXPECT_NO_THROW(UseInTurn(memory, {15 * kGiB}));
}

TEST(Slabs, ASmallBlockStaysOutOfAHugeEmptySlabOfAnyStream) {
    for (const bool same_stream : {true, false}) {
        tools::AddressBackend backend(64 * kGiB);
        MemoryManager memory(&backend, WithSlabs());
        const Stream other(backend);
        std::vector<std::shared_ptr<IMemoryBuffer>> tables;
        for (std::size_t frame = 1; frame <= 7; ++frame) {
            UseTogether(memory, 1, frame * kGiB, same_stream ? StreamRef() : StreamRef(other));
            tables.push_back(memory.AllocateBuffer(4 * kMiB));
        }
        memory.Trim();
        EXPECT_LE(memory.GetReservedMemory(), 64 * kMiB) << same_stream;
    }
}

TEST(Slabs, ASmallBlockGoesIntoAHugeSlabIfThereIsNoOtherRoom) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    UseInTurn(memory, {2 * kGiB});
    memory.SetBudget(2 * kGiB);
    UseInTurn(memory, {4 * kMiB});
    EXPECT_EQ(CountMisses(memory), 1U);
}

TEST(Slabs, WhatWasReservedServesLargeBlocksOfAnySize) {
    for (const bool held_already : {false, true}) {
        tools::AddressBackend backend(64 * kGiB);
        MemoryManager memory(&backend, WithSlabs());
        if (held_already) UseInTurn(memory, {4 * kGiB});
        memory.Reserve(4 * kGiB);
        const std::size_t misses = CountMisses(memory);
        UseInTurn(memory, {4 * kMiB, 4 * kGiB, 8 * kMiB});
        EXPECT_EQ(CountMisses(memory), misses) << held_already;
    }
}

TEST(Slabs, ThoseOfAnotherStreamAreTradedToo) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    const Stream other(backend);
    UseTogether(memory, 4, 64 * kMiB, other);
    UseInTurn(memory, {256 * kMiB});
    EXPECT_EQ(memory.GetSnapshot().total.peak_reserved_bytes, 256 * kMiB);
}

TEST(Slabs, ReservedMemoryIsNotTradedForSmallBlocks) {
    tools::AddressBackend backend(64 * kGiB);
    MemoryManager memory(&backend, WithSlabs());
    memory.Reserve(kGiB);
    UseTogether(memory, 400, 512 * kKiB);
    EXPECT_EQ(memory.GetSnapshot().total.largest_free_block, kGiB);
}

TEST(Slabs, SmallBlocksInThePlaceOfLargeOnesDoNotStrandTheDevice) {
    constexpr std::size_t kDevice = 80 * kGiB;
    tools::AddressBackend backend(kDevice);
    MemoryManager memory(&backend, WithSlabs());
    std::vector<void*> blocks(kDevice / 10 * 9 / (512 * kMiB));
    for (void*& block : blocks) block = memory.Allocate(512 * kMiB);
    for (void*& block : blocks) {
        memory.Free(block);
        memory.Synchronize();
        block = memory.Allocate(40 * kMiB);
    }
    EXPECT_NO_THROW(memory.Free(memory.Allocate(kDevice / 10 * 6)));
    for (void* const block : blocks) memory.Free(block);
}

TEST(Slabs, TheTracesNeedLittleMoreMemoryWithNoStreamNamed) {
    for (const char* const name : kTraceNames) {
        const tools::Trace trace = ReadRecorded(name);
        const auto measure = [&](auto* kind) {
            tools::AddressBackend backend(128 * kGiB);
            std::remove_pointer_t<decltype(kind)> pool(backend);
            tools::Replayer replayer(trace, backend);
            for (int run = 0; run < 3; ++run) replayer.Run(pool);
            return GetFootprint(pool.GetManager());
        };
        EXPECT_LE(measure(static_cast<tools::NoStreamAllocator*>(nullptr)),
                  1.1 * measure(static_cast<tools::PoolAllocator*>(nullptr)))
            << name;
    }
}

class ScriptedSlabs : public ::testing::Test {
protected:
    void SetUp() override { script.capacity = kGiB; }

    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the tests work on these.
    Script script;
    ScriptedBackend backend{script};
    MemoryManager memory{&backend};
    // NOLINTEND(misc-non-private-member-variables-in-classes)
};

TEST_F(ScriptedSlabs, ABusyStreamIsWaitedForOnlyIfManyOfItsSlabsAreEmpty) {
    const Stream stream(backend);
    script.busy = true;
    UseTogether(memory, 2, 32 * kMiB, stream);
    const auto first = memory.AllocateBuffer(48 * kMiB, stream);
    EXPECT_TRUE(script.busy);
    EXPECT_EQ(script.used, 112 * kMiB);

    UseTogether(memory, 4, 32 * kMiB, stream);
    script.During("release", [&] { EXPECT_FALSE(script.busy); });
    const auto second = memory.AllocateBuffer(48 * kMiB, stream);
    EXPECT_EQ(script.used, 128 * kMiB);
}

TEST_F(ScriptedSlabs, AStreamWaitsForTheSlabsOfABusyOneOnlyWhenMemoryIsShort) {
    const Stream other(backend);
    script.busy = true;
    UseTogether(memory, 4, 32 * kMiB, other);
    const auto grown = memory.AllocateBuffer(32 * kMiB);
    EXPECT_TRUE(script.busy);
    EXPECT_EQ(script.used, 160 * kMiB);

    script.capacity = script.used;
    UseInTurn(memory, {32 * kMiB});
    EXPECT_FALSE(script.busy);  // This backend's streams can only wait through the host.
    EXPECT_EQ(script.used, 160 * kMiB);
}

TEST_F(ScriptedSlabs, OtherThreadsAllocateWhileOneGoesBack) {
    UseInTurn(memory, {32 * kMiB});
    std::future<void> other;
    script.During("release", [&] {
        other = std::async(std::launch::async, [&] { UseInTurn(memory, {kKiB}); });
        EXPECT_EQ(other.wait_for(std::chrono::seconds(20)), std::future_status::ready);
    });
    UseInTurn(memory, {48 * kMiB});
    EXPECT_TRUE(other.valid());
}

class CapturedSlabs : public DeviceTest {};
DRVGPU_RUN_ON(CapturedSlabs, "FakeCUDA");

TEST_P(CapturedSlabs, AreTradedWithoutBreakingTheCapture) {
    Configure(WithSlabs());
    const Stream capturing(Backend());
    UseInTurn(Memory(), {20 * kMiB});
    Memory().Synchronize();
    fake::FindCuda()->gpu.SetCapturing(capturing.GetNative(), true);
    std::async(std::launch::async, [&] { UseInTurn(Memory(), {24 * kMiB}); }).get();
    fake::FindCuda()->gpu.SetCapturing(capturing.GetNative(), false);
    EXPECT_EQ(Memory().GetReservedMemory(), 24 * kMiB);
}

}  // namespace
}  // namespace drv_gpu_lib::test
