#include <optional>
#include <thread>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"

namespace drv_gpu_lib::test {
namespace {

class MemoryPools : public DeviceTest {};
DRVGPU_RUN_ON_ALL(MemoryPools);

TEST_P(MemoryPools, ServeEveryTypeAndDoorAndAreCountedWithTheirManager) {
    for (const bool checking : {false, true}) {
        MemoryOptions options;
        options.checking = checking;
        Configure(options);
        MemoryPool pool(Memory(), "weights");
        const auto own = Memory().AllocateBuffer(100);
        const Bytes data = MakeBytes(1000);
        for (const MemoryType type : Types()) {
            const auto buffer = pool.AllocateBuffer(1000, type);
            ASSERT_TRUE(buffer->CopyFromHost(data.data(), 1000));
            EXPECT_EQ(ReadBytes(*buffer), data);
        }
        const Buffer<float> typed(pool, 500);
        void* const raw = pool.Allocate(3000);
        EXPECT_TRUE(pool.Owns(raw) && pool.Owns(typed->Data()) && Memory().Owns(raw));
        EXPECT_FALSE(pool.Owns(own->Data()));

        const MemoryStatistics all = Memory().GetSnapshot();
        EXPECT_EQ(all.total.live_bytes, 5100U);
        EXPECT_EQ(all.total.peak_bytes, 5100U);
        ASSERT_EQ(all.pools.size(), 1U);
        EXPECT_EQ(all.pools[0].name, "weights");
        EXPECT_EQ(all.pools[0].live_bytes, 5000U);
        EXPECT_EQ(all.pools[0].total_count, Types().size() + 2);
        EXPECT_LT(all.pools[0].reserved_bytes, all.types[MemoryType::Device].reserved_bytes);
        EXPECT_THAT(Memory().GetStatistics(), HasSubstr("weights"));
        EXPECT_THAT(ToJson(all), HasSubstr(R"("pools":[{"name":"weights","live_bytes":5000,)"));

        Memory().Free(raw);
        EXPECT_EQ(pool.GetSnapshot().peak_bytes, 5000U);
        Memory().ResetStatistics();
        EXPECT_EQ(pool.GetSnapshot().peak_bytes, 2000U);
        pool.Free(raw);
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("free"));
    }
}

TEST_P(MemoryPools, KeepTheirBlocksToThemselvesUntilTheBudgetIsShort) {
    SetBudget(48 * kMiB);
    MemoryPool first(Memory());
    MemoryPool second(Memory());
    const Stream stream(Backend());
    void* const block = first.Allocate(kMiB, stream);
    first.Free(block);
    void* const other = second.Allocate(kMiB);
    EXPECT_NE(other, block);
    second.Free(other);

    auto large = first.AllocateBuffer(30 * kMiB);
    EXPECT_THROW(static_cast<void>(second.Allocate(30 * kMiB)), OutOfMemory);
    large.reset();
    second.Free(second.Allocate(30 * kMiB));
    Memory().Free(Memory().Allocate(30 * kMiB));
    first.Free(first.Allocate(30 * kMiB, stream));
    EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 48 * kMiB);
    EXPECT_GE(first.Trim(), 30 * kMiB);
    EXPECT_EQ(first.GetSnapshot().reserved_bytes, 0U);
}

TEST_P(MemoryPools, TheirMemoryOutlivesThemAndThenGoesBack) {
    std::optional<MemoryPool> pool(std::in_place, Memory());
    const Bytes data = MakeBytes(kMiB);
    auto buffer = pool->AllocateBuffer(kMiB);
    void* const raw = pool->Allocate(kMiB);
    pool.reset();
    ASSERT_TRUE(buffer->CopyFromHost(data.data(), kMiB));
    EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
    EXPECT_EQ(Memory().GetSnapshot().pools.at(0).name, "pool 1");
    buffer.reset();
    Memory().Free(raw);
    Memory().Synchronize();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
    EXPECT_THAT(Memory().GetSnapshot().pools, ::testing::IsEmpty());

    const PrivatePoolStatistics next = MemoryPool(Memory()).GetSnapshot();
    EXPECT_EQ(next.name, "pool 2");
    EXPECT_EQ(next.total_count + next.peak_bytes + next.peak_reserved_bytes, 0U);
}

TEST_P(MemoryPools, AnArenaAllocatesFromItsOwnEvenAfterItHasGone) {
    std::optional<MemoryPool> pool(std::in_place, Memory(), "first");
    Arena arena(*pool, MemoryType::Shared);
    pool.reset();
    const MemoryPool next(Memory(), "next");
    void* const block = arena.allocate(kMiB);
    const std::vector<PrivatePoolStatistics> pools = Memory().GetSnapshot().pools;
    ASSERT_EQ(pools.size(), 2U);
    EXPECT_EQ(pools[0].name, "first");
    EXPECT_EQ(pools[0].live_bytes, kMiB);
    arena.deallocate(block, kMiB);
}

TEST_P(MemoryPools, OutliveTheirManager) {
    std::optional<MemoryPool> pool(std::in_place, Memory());
    Configure({});
    const auto buffer = pool->AllocateBuffer(64, {MemoryType::Device, {}, MemoryFlags::Zeroed});
    static_cast<void>(pool->Allocate(77));
    pool.reset();
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("77 bytes"));
    EXPECT_EQ(ReadBytes(*buffer), Bytes(64));
}

TEST_P(MemoryPools, AsAManagerCountTrimAndOwnOnlyTheirOwn) {
    MemoryPool pool(Memory(), "own");
    MemoryManager& view = pool;
    const auto outside = Memory().AllocateBuffer(1000);
    const auto inside = view.AllocateBuffer(30);
    Memory().Free(Memory().Allocate(8 * kMiB));
    view.Free(view.Allocate(4 * kMiB));
    EXPECT_TRUE(view.Owns(inside->Data()));
    EXPECT_FALSE(view.Owns(outside->Data()));
    EXPECT_TRUE(Memory().Owns(inside->Data()));
    EXPECT_EQ(view.GetCurrentMemoryUsage(), 30U);
    EXPECT_EQ(view.GetSnapshot().types[MemoryType::Device].peak_bytes, (4 * kMiB) + 30);
    view.ResetStatistics();
    EXPECT_EQ(view.GetPeakMemoryUsage(), 30U);
    EXPECT_GE(Memory().GetPeakMemoryUsage(), 8 * kMiB);
    const std::size_t others = Memory().GetReservedMemory() - view.GetReservedMemory();
    view.Trim();
    EXPECT_LT(view.GetReservedMemory(), 4 * kMiB);
    EXPECT_EQ(Memory().GetReservedMemory() - view.GetReservedMemory(), others);
}

TEST_P(MemoryPools, AreNamedInTheTrace) {
    const TemporaryFolder folder;
    MemoryOptions options;
    options.trace_path = folder.GetPath("trace.csv");
    Configure(options);
    MemoryPool pool(Memory(), "=a,b");
    const ScopedTag tag("layer");
    pool.Free(pool.Allocate(10));
    Memory().Free(Memory().Allocate(20));
    Memory().Synchronize();
    EXPECT_THAT(
        folder.Read("trace.csv"),
        ::testing::MatchesRegex(
            "op,id,bytes,stream,time_ns,type,tag,pool,route,from,to,duration_ns,link_bytes_per_s\n"
            "([a-z]+,0,10,0,[0-9]+,Device,layer,\"'=a,b\",,,,,\n){2}"
            "([a-z]+,1,20,0,[0-9]+,Device,layer,,,,,,\n){2}"));
}

TEST_P(MemoryPools, ThreadsOpenUseAndCloseThem) {
    std::vector<std::thread> threads;
    threads.reserve(4);
    while (threads.size() < 4) {
        threads.emplace_back([&] {
            for (int round = 0; round < 20; ++round) {
                std::optional<MemoryPool> pool(std::in_place, Memory());
                void* const block = pool->Allocate(1000);
                EXPECT_EQ(pool->GetSnapshot().live_bytes, 1000U);
                if (round % 2 == 0) pool.reset();
                Memory().Free(block);
                if (round % 5 == 0) Memory().Trim();
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    Memory().Synchronize();
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), 80'000U);
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
