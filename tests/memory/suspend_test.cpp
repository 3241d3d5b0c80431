#include <atomic>
#include <bitset>
#include <cstring>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr std::array<SuspendMode, 3> kSuspendModes = {SuspendMode::Keep, SuspendMode::Discard,
                                                      SuspendMode::OnHost};

class Suspending : public DeviceTest {
protected:
    [[nodiscard]] std::size_t Reserved(MemoryType type = MemoryType::Device) {
        return Memory().GetSnapshot().types[type].reserved_bytes;
    }
    [[nodiscard]] static std::shared_ptr<IMemoryBuffer> Upload(MemoryPool& pool,
                                                               std::size_t bytes) {
        auto buffer = pool.AllocateBuffer(bytes);
        Copy(*buffer, MakeBytes(bytes, bytes).data(), bytes);
        return buffer;
    }
    static void ExpectIntact(IMemoryBuffer& buffer) {
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), MakeBytes(buffer.GetSize(), buffer.GetSize())));
    }
};
INSTANTIATE_TEST_SUITE_P(, Suspending, ::testing::Values("CPU", "CUDA", "FakeCUDA"),
                         [](const auto& target) { return target.param; });

TEST_P(Suspending, ACallbackThatSuspendsThePoolFailsTheRequestThatCalledIt) {
    for (const bool grows : {false, true}) {
        std::optional<MemoryPool> pool;
        std::vector<std::shared_ptr<IMemoryBuffer>> buffers(4);
        MemoryOptions options;
        options.budget[MemoryType::Device] = 2 * kMiB;
        options.on_out_of_memory = [&](const Shortage& shortage) {
            buffers[1].reset();
            pool->Suspend();
            return shortage.attempt == 0;
        };
        Configure(options);
        pool.emplace(Memory());
        const auto growable = pool->AllocateGrowable(kGiB);
        for (auto& buffer : buffers) buffer = Upload(*pool, 512 * kKiB);
        EXPECT_THAT(MessageOf<InvalidArgument>([&] {
                        if (grows) growable->Resize(kMiB);
                        if (!grows) static_cast<void>(pool->AllocateBuffer(512 * kKiB));
                    }),
                    HasSubstr("suspended"));
        pool->Resume();
        EXPECT_EQ(growable->GetSize(), 0U);
        ExpectIntact(*buffers.back());
    }
}

TEST_P(Suspending, SparedBytesStayUsableAndAllOthersAreDiscarded) {
    MemoryPool pool(Memory());
    std::mt19937 random(7);
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers(12);
    for (std::size_t i = 0; i < buffers.size(); ++i)
        buffers[i] = pool.AllocateBuffer(1 + (random() % (i % 2 == 0 ? kKiB : 3 * kMiB)));
    const auto outside = Memory().AllocateBuffer(kKiB);
    for (int round = 0; round < 4; ++round) {
        const std::bitset<12> is_spared(round == 2 ? 0 : random());
        std::vector<std::pair<const void*, std::size_t>> spared{{outside->Data(), kKiB}};
        for (std::size_t i = 0; i < buffers.size(); ++i) {
            const std::size_t size = buffers[i]->GetSize();
            Copy(*buffers[i], MakeBytes(size, size).data(), size);
            if (is_spared[i]) spared.emplace_back(buffers[i]->Data(), size);
        }
        pool.DiscardExcept(spared);
        EXPECT_EQ(pool.GetSuspendMode(), SuspendMode::Discard);
        EXPECT_EQ(pool.GetSnapshot().reserved_bytes, 0U);
        Memory().Trim();
        const std::size_t budget = Memory().GetBudget();
        Memory().SetBudget(4 * kMiB);
        EXPECT_THROW(pool.Resume(), OutOfMemory);
        Memory().SetBudget(budget);
        for (std::size_t i = 0; i < buffers.size(); ++i) {
            if (!is_spared[i]) continue;
            ExpectIntact(*buffers[i]);
            Fill(*buffers[i], buffers[i]->GetSize(), std::uint8_t{9});
        }
        pool.Resume();
        for (std::size_t i = 0; i < buffers.size(); ++i) {
            const auto bytes = ReadBytes(*buffers[i]);
            EXPECT_THAT(bytes, ::testing::Each(
                                   static_cast<decltype(bytes)::value_type>(is_spared[i] ? 9 : 0)));
        }
    }
}

TEST_P(Suspending, SparedRangesMayOverlapOrBeEmptyOrEndless) {
    constexpr std::size_t kSize = 64 * kKiB;
    MemoryPool pool(Memory());
    const auto buffer = pool.AllocateBuffer(kSize);
    auto* const first = buffer->Data<std::byte>();
    std::mt19937 random(8);
    for (std::size_t round = 0; round < 12; ++round) {
        Fill(*buffer, kSize, std::uint8_t{9});
        decltype(ReadBytes(*buffer)) expected(kSize);
        std::vector<std::pair<const void*, std::size_t>> spared;
        const auto spare = [&](std::size_t offset, std::size_t size) {
            spared.emplace_back(first + offset, size);
            std::memset(expected.data() + offset, 9, std::min(size, kSize - offset));
        };
        for (std::size_t i = 0; i < 6; ++i) {
            const std::size_t offset = random() % (kSize / 2);
            spare(offset, i == 0 ? 0 : random() % (kSize / 4));
        }
        if (round % 3 == 2) spare(kSize - kKiB, SIZE_MAX);
        pool.DiscardExcept(spared);
        pool.Resume();
        EXPECT_TRUE(ReadBytes(*buffer) == expected) << "round " << round;
    }
}

TEST_P(Suspending, GivesTheDeviceItsMemoryAndKeepsEveryPointer) {
    for (const bool checking : {false, true}) {
        MemoryOptions options;
        options.checking = checking;
        Configure(options);
        MemoryPool pool(Memory());
        const auto growable = pool.AllocateGrowable(kGiB);
        growable->Resize((2 * kMiB) + 1);
        Copy(*growable, MakeBytes(growable->GetSize(), growable->GetSize()).data(),
             growable->GetSize());
        const std::vector<std::shared_ptr<IMemoryBuffer>> buffers = {
            Upload(pool, 1000), Upload(pool, (3 * kMiB) + 1), growable};
        pool.Free(pool.Allocate(16 * kMiB));
        const std::size_t live = Memory().GetCurrentMemoryUsage();

        for (const SuspendMode mode : {SuspendMode::Keep, SuspendMode::Keep, SuspendMode::OnHost,
                                       SuspendMode::OnHost, SuspendMode::Discard}) {
            SCOPED_TRACE(ToString(mode));
            for (int twice = 0; twice < 2; ++twice) pool.Suspend(mode);
            const PrivatePoolStatistics away = pool.GetSnapshot();
            EXPECT_EQ(away.suspended, mode);
            EXPECT_EQ(away.suspended_bytes, 10 * kMiB);
            EXPECT_EQ(Reserved(), 0U);
            EXPECT_EQ(Memory().GetCurrentMemoryUsage(), live);
            Memory().Trim();
            EXPECT_EQ(Memory().Check(), 0U);
            EXPECT_EQ(Reserved(MemoryType::Shared), mode == SuspendMode::Discard ? 0 : 10 * kMiB);

            for (int twice = 0; twice < 2; ++twice) pool.Resume();
            EXPECT_FALSE(pool.IsSuspended());
            EXPECT_EQ(Reserved(), 10 * kMiB);
            for (const auto& buffer : buffers) {
                if (mode != SuspendMode::Discard) ExpectIntact(*buffer);
                EXPECT_TRUE(mode != SuspendMode::Discard ||
                            SameBytes(ReadBytes(*buffer), Bytes(buffer->GetSize())));
            }
        }
        pool.Suspend();
        pool.Resume();
        EXPECT_EQ(Memory().GetSnapshot().types[MemoryType::Shared].largest_free_block, 10 * kMiB);
        EXPECT_EQ(Memory().Trim(MemoryType::Shared), 10 * kMiB);
    }
}

TEST_P(Suspending, WaitsForTheKernelsThatUseThePool) {
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    const auto buffer = pool.AllocateBuffer(64);
    Memory().Synchronize();
    SetSlowly(*buffer, 16, 7, stream.GetNative());
    pool.Suspend(SuspendMode::OnHost);
    EXPECT_EQ(ReadWords(*buffer), Words(16, 7));
    SetSlowly(*buffer, 16, 8, stream.GetNative());
    pool.Resume();
    EXPECT_EQ(ReadWords(*buffer), Words(16, 8));
}

TEST_P(Suspending, OnTheHostItIsStillDeviceMemoryToEveryCall) {
    MemoryPool pool(Memory());
    const auto buffer = Upload(pool, 3 * kMiB);
    pool.Suspend(SuspendMode::OnHost);
    ExternalOptions options;
    options.type = MemoryType::Device;
    ExternalPointerAdapter adapter(&Backend(), buffer->Data(), 3 * kMiB, options);
    ExpectIntact(adapter);
    const auto copy = Memory().AllocateBuffer(3 * kMiB);
    Copy(*copy, buffer->Data(), 3 * kMiB);
    ExpectIntact(*copy);
}

TEST_P(Suspending, OurCallsRefuseMemoryThatIsAway) {
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    const auto buffer = Upload(pool, 4096);
    const auto slice = MakeSlice(*buffer, {256}, {});
    const auto growable = pool.AllocateGrowable(kMiB);
    const auto other = Memory().AllocateBuffer(4096);
    pool.Free(pool.Allocate(8));
    void* const address = buffer->Data();
    pool.Suspend(SuspendMode::Keep);
    Bytes host(4096);
    const std::uint64_t on_stack = 0;
    const void* const low = &host[8];
    const void* const high = &on_stack;
    const std::vector<std::function<void()>> calls = {
        [&] { Copy(host.data(), *buffer, 8); },
        [&] { Copy(*slice, host.data(), 8); },
        [&] { static_cast<void>(buffer->Data()); },
        [&] { Copy(*other, address, 8); },
        [&] { CopyAsync(*other, DevicePointer{Backend(), address}, 8, stream); },
        [&] { CopyBatch({{*other, host.data(), 8}, {{*other, 8}, *buffer, 8}}); },
        [&] {
            CopyBatch({{*other, host.data(), 8},
                       {{*other, 8}, low, 8},
                       {{*other, 16}, high, 8},
                       {{*other, 24}, address, 8}});
        },
        [&] { Fill(*buffer, 8, std::uint8_t{0}); },
        [&] { Backend().MemcpyDeviceToHost(host.data(), address, 8); },
        [&] { static_cast<void>(buffer->Data(stream)); },
        [&] { const DeviceAccess access(*buffer); },
        [&] { static_cast<void>(pool.Allocate(8)); },
        [&] { pool.Reserve(8 * kMiB); },
        [&] { growable->Resize(8); },
        [&] { pool.Suspend(SuspendMode::Discard); },
    };
    for (const auto& call : calls) {
        SCOPED_TRACE(&call - calls.data());
        EXPECT_THAT(MessageOf<InvalidArgument>(call), HasSubstr("call Resume"));
    }
    pool.Resume();
    ExpectIntact(*buffer);
}

TEST_P(Suspending, AResumeWithNoRoomChangesNothingAndCanBeRepeated) {
    for (const SuspendMode mode : {SuspendMode::Keep, SuspendMode::OnHost}) {
        SetBudget(16 * kMiB);
        MemoryPool pool(Memory());
        const auto buffer = Upload(pool, 10 * kMiB);
        pool.Suspend(mode);
        auto rival = Memory().AllocateBuffer(12 * kMiB);
        EXPECT_THAT(MessageOf<OutOfMemory>([&] { pool.Resume(); }), HasSubstr("10 MiB"));
        EXPECT_EQ(pool.GetSuspendMode(), mode);
        if (mode == SuspendMode::OnHost) ExpectIntact(*buffer);
        rival.reset();
        pool.Resume();
        ExpectIntact(*buffer);
    }
}

TEST_P(Suspending, TheSharedBudgetDoesNotLimitTheSavedContents) {
    SetBudget(4 * kMiB, MemoryType::Shared);
    MemoryPool pool(Memory());
    const auto buffer = Upload(pool, 6 * kMiB);
    for (const SuspendMode mode : {SuspendMode::Keep, SuspendMode::OnHost}) {
        pool.Suspend(mode);
        EXPECT_EQ(Reserved(MemoryType::Shared), 6 * kMiB);
        EXPECT_NO_THROW(static_cast<void>(Memory().AllocateBuffer(2 * kMiB, MemoryType::Shared)));
        Memory().Trim(MemoryType::Shared);
        pool.Resume();
        ExpectIntact(*buffer);
    }
}

TEST_P(Suspending, APipelinesSinkMayWaitForIt) {
    MemoryPool pool(Memory());
    Words results;
    FramePipeline pipeline(
        pool,
        [&](const PipelineChunk& chunk) {
            Add(chunk.input, chunk.records, 1, chunk.stream.GetNative());
        },
        [&](const void* data, std::size_t /*bytes*/) {
            results.push_back(*static_cast<const std::uint32_t*>(data));
            std::async(std::launch::async, [&] {
                pool.IsSuspended() ? pool.Resume() : pool.Suspend();
            }).get();
        },
        {sizeof(std::uint32_t), 0, sizeof(std::uint32_t), 2, nullptr});
    const Words words{1, 2, 3, 4};
    pipeline.Push(words.data(), sizeof(std::uint32_t) * words.size());
    pipeline.Flush();
    EXPECT_EQ(results, (Words{2, 3, 4, 5}));
}

TEST_P(Suspending, AKernelAfterAPlainSuspendLosesNothing) {
    MemoryPool pool(Memory());
    const auto weights = pool.AllocateBuffer(kMiB);
    Fill(*weights, kMiB, 40U);
    Add(*weights, kMiB / 4, 1);
    pool.Suspend();
    EXPECT_EQ(pool.GetSuspendMode(), SuspendMode::OnHost);
    EXPECT_EQ(Reserved(), 0U);
    Add(*weights, kMiB / 4, 1);
    pool.Resume();
    EXPECT_EQ(ReadWords(*weights), Words(kMiB / 4, 42));
}

TEST_P(Suspending, ThreadsNearTheBudgetAreNotRefusedForTheBytesOfASuspendedPool) {
    SetBudget(32 * kMiB);
    MemoryPool pool(Memory());
    const auto away = Upload(pool, 30 * kMiB);
    pool.Suspend(SuspendMode::Keep);
    std::vector<std::future<void>> threads;
    threads.reserve(4);
    for (unsigned thread = 0; thread < 4; ++thread) {
        threads.push_back(std::async(std::launch::async, [&, thread] {
            const Stream stream(Backend());
            for (unsigned i = 0; i < 200; ++i)
                Memory().Free(Memory().Allocate((1 + ((i + thread) % 3)) * 2 * kMiB, stream),
                              stream);
        }));
    }
    for (std::future<void>& thread : threads) EXPECT_NO_THROW(thread.get());
}

TEST_P(Suspending, WhatIsFreedMeanwhileDoesNotComeBack) {
    for (const SuspendMode mode : kSuspendModes) {
        MemoryPool pool(Memory());
        const auto kept = Upload(pool, 2 * kMiB);
        auto dropped = Upload(pool, 8 * kMiB);
        pool.Suspend(mode);
        dropped.reset();
        Memory().Synchronize();
        pool.Resume();
        EXPECT_EQ(pool.GetSnapshot().reserved_bytes, 2 * kMiB);
        if (mode != SuspendMode::Discard) ExpectIntact(*kept);
    }
}

TEST_P(Suspending, APoolOrItsManagerMayEndSuspended) {
    for (const SuspendMode mode : kSuspendModes) {
        for (const bool manager_first : {false, true}) {
            std::optional<MemoryPool> pool(std::in_place, Memory());
            auto buffer = Upload(*pool, kMiB);
            pool->Suspend(mode);
            pool.reset();
            if (mode == SuspendMode::OnHost) ExpectIntact(*buffer);
            if (manager_first) Configure({});
            buffer.reset();
            Memory().Synchronize();
            EXPECT_EQ(Memory().GetReservedMemory(), 0U);
            MemoryPool next(Memory());
            ExpectIntact(*Upload(next, kMiB));
        }
    }
}

TEST_P(Suspending, HostMemoryThatSavesNothingServesAnotherPool) {
    for (const bool ended : {false, true}) {
        SetBudget(8 * kMiB, MemoryType::Shared);
        std::optional<MemoryPool> first(std::in_place, Memory());
        MemoryPool second(Memory());
        auto dispensable = Upload(*first, 6 * kMiB);
        const auto buffer = Upload(second, 6 * kMiB);
        first->Suspend(SuspendMode::Keep);
        if (ended) {
            first.reset();
            dispensable.reset();
        } else {
            first->Resume();
            first->Suspend(SuspendMode::Discard);
        }
        second.Suspend(SuspendMode::Keep);
        second.Resume();
        ExpectIntact(*buffer);
    }
}

TEST_P(Suspending, OtherThreadsMayAllocateFreeAndTrimMeanwhile) {
    MemoryPool pool(Memory());
    const auto buffer = Upload(pool, kMiB);
    std::atomic<bool> done{false};
    std::thread rival([&] {
        for (std::size_t round = 0; !done; ++round) {
            try {
                pool.Free(pool.Allocate((round % 5) * kMiB));
            } catch (const InvalidArgument& error) {
                EXPECT_THAT(error.what(), HasSubstr("suspended"));
            }
            Memory().Trim();
        }
    });
    for (int round = 0; round < 20; ++round) {
        pool.Suspend(round % 2 == 0 ? SuspendMode::Keep : SuspendMode::OnHost);
        pool.Resume();
    }
    done = true;
    rival.join();
    ExpectIntact(*buffer);
}

class SuspendingAnywhere : public DeviceTest {};
DRVGPU_RUN_ON_ALL(SuspendingAnywhere);

TEST_P(SuspendingAnywhere, WhatCannotKeepItsAddressIsRefusedAndStaysAsItWas) {
    for (const bool in_slabs : {true, false}) {
        MemoryOptions options;
        options.virtual_memory = !in_slabs;
        Configure(options);
        MemoryPool pool(Memory());
        const unsigned flags = MemoryFlags::Zeroed | (in_slabs ? 0 : MemoryFlags::Dedicated);
        const auto buffer = pool.AllocateBuffer(64, {MemoryType::Device, {}, flags});
        const std::size_t reserved = Memory().GetReservedMemory();
        for (const SuspendMode mode : kSuspendModes) EXPECT_THROW(pool.Suspend(mode), Unsupported);
        pool.Resume();
        EXPECT_EQ(Memory().GetReservedMemory(), reserved);
        EXPECT_EQ(ReadBytes(*buffer), Bytes(64));
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
