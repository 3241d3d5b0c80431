// PyTorch's allocator: private pools, graphs and their callbacks.

#include "tests/support/test_graphs.hpp"
#include "tests/support/torch_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class TorchPools : public TorchTest {};
DRVGPU_RUN_ON(TorchPools, "FakeCUDA");

TEST_P(TorchPools, ListenersAndFiltersMayAllocate) {
    int calls = 0;
    bool inside = false;
    const auto allocate = [&] {
        if (std::exchange(inside, true)) return;
        Free(Allocate(kKiB, 0, nullptr));
        Pinned().Free(AllocatePinned(kKiB, nullptr));
        ++calls;
        inside = false;
    };
    const auto filter = [&](const pytorch::StreamName& /*any*/) { return allocate(), false; };
    Plugin().SetListener([&](auto&&... /*facts*/) { allocate(); });
    Free(Allocate(kKiB, 0, nullptr));
    EXPECT_EQ(std::exchange(calls, 0), 3);
    Plugin().SetListener([](auto&&... /*facts*/) {});
    Plugin().BeginPool({}, kPool, filter);
    Pinned().BeginPool(kPool, filter);
    Free(Allocate(kKiB, 0, nullptr));
    Pinned().Free(AllocatePinned(kKiB, nullptr));
    EXPECT_EQ(calls, 2);
}

TEST_P(TorchPools, ASuspendedPoolIsNotCountedAndTakesNothingOfAnotherModelWithIt) {
    const auto home = std::make_shared<MemoryPool>(Manager(0));
    const pytorch::Scope scope = Plugin().OpenScope(home);
    void* const weights = AllocateIn(scope, kBlock);
    BeginPool(nullptr);
    Free(AllocateIn(scope, kBlock));
    void* const other_graph = AllocateIn(0, kBlock);
    Plugin().EndPool(0, kPool);
    EXPECT_TRUE(home->Owns(weights));

    home->Suspend(SuspendMode::Discard);
    EXPECT_EQ(Plugin().GetStatistics(0).bytes[0].current, kBlock);
    EXPECT_EQ(Plugin().GetStatistics(0).reserved[0].current, kBlock);
    ExpectSafeToUse(other_graph, NewStream());
    void* const meanwhile = AllocateIn(scope, kBlock);
    home->Resume();
    EXPECT_EQ(Plugin().GetStatistics(0).bytes[0].current, 3 * kBlock);
    Plugin().CloseScope(scope);
    void* const later = AllocateIn(scope, kBlock);
    EXPECT_FALSE(home->Owns(meanwhile) || home->Owns(later));
    home->Suspend();
    for (void* const block : {weights, other_graph, meanwhile, later}) Free(block);
    EXPECT_EQ(Plugin().GetStatistics(0).bytes[0].current, 0);
}

TEST_P(TorchPools, ACaptureReusesThePinnedBlocksThatNoCopyHasUsed) {
    void* const stream = NewStream();
    Pinned().BeginPool(kPool, [](const pytorch::StreamName& /*any*/) { return true; });
    void* const first = AllocatePinned(kKiB, stream);
    Pinned().Free(first);
    EXPECT_EQ(AllocatePinned(kKiB, stream), first);
    EXPECT_TRUE(Pinned().RecordStream(first, {stream, 0}));
    Pinned().Free(first);
    void* const second = AllocatePinned(kKiB, stream);
    EXPECT_NE(second, first);
    Pinned().Free(second);
    Pinned().EndPool(kPool);
    void* const outside = AllocatePinned(kKiB, stream);
    EXPECT_NE(outside, second);
    Pinned().Free(outside);
    EXPECT_EQ(Pinned().GetStatistics().growths, 1);
}

TEST_P(TorchPools, AGraphsPoolReusesItsBlocksAndKeepsThemFromEveryoneElse) {
    void* const stream = NewStream();
    BeginPool(stream);
    void* const warm = Allocate(kBlock, 0, stream);
    Free(warm);
    void* result = nullptr;
    const auto graph = CaptureGraph(Manager(0).GetBackend(), stream, [&] {
        void* const temporary = Allocate(kBlock, 0, stream);
        EXPECT_EQ(temporary, warm);
        result = Allocate(kBlock, 0, stream);
        Write(temporary, 1, stream);
        Write(result, 2, stream);
        Free(temporary);
    });
    ASSERT_NE(graph, nullptr);
    Plugin().EndPool(0, kPool);
    Plugin().EmptyCache({});
    Manager(0).SetBudget(2 * kBlock);
    EXPECT_THROW(Allocate(kBlock, 0, stream), OutOfMemory);

    graph->Launch(stream);
    Plugin().ReleasePool(0, kPool);
    void* const later = Allocate(kBlock * 3 / 4, 0, stream);
    ExpectSafeToUse(later, stream);
    EXPECT_EQ(Read(result), 2U);
    Free(later);
    Free(result);
    Plugin().EmptyCache({});
    EXPECT_EQ(Manager(0).GetReservedMemory(), 0U);
}

TEST_P(TorchPools, APrivateBlockWaitsForItsRecordedStreams) {
    void* const own = NewStream();
    void* const other = NewStream();
    BeginPool(own);
    void* const old = Allocate(kBlock, 0, own);
    RecordStream(old, other);
    Write(old, 1, other);
    Free(old);
    void* const second = Allocate(kBlock, 0, own);
    ExpectSafeToUse(second, own);
    void* const third = Allocate(kBlock, 0, own);
    EXPECT_EQ(third, old);
    Free(second);
    Free(third);
}

TEST_P(TorchPools, ACheckpointPutsBlocksBackWhereTheyWere) {
    BeginPool(nullptr);
    std::vector<void*> blocks;
    for (const std::size_t size : {kBlock, kBlock, kKiB, kBlock, kKiB})
        blocks.push_back(Allocate(size, 0, nullptr));
    Free(blocks[0]);
    Free(blocks[2]);
    const std::vector<pytorch::BlockInfo> saved = Plugin().ListPool(0, kPool);
    for (const std::size_t live : {1U, 3U, 4U}) Free(blocks[live]);
    void* const between = Allocate(2 * kBlock, 0, nullptr);

    const std::vector<pytorch::BlockInfo> freed = Plugin().RestorePool(0, kPool, saved);
    ASSERT_EQ(freed.size(), 1U);
    EXPECT_EQ(reinterpret_cast<void*>(freed[0].address), between);
    EXPECT_EQ(Plugin().GetStatistics(0).bytes[0].current, (2 * kBlock) + kKiB);
    EXPECT_EQ(Allocate(kBlock, 0, nullptr), blocks[0]);
    EXPECT_EQ(Allocate(kKiB, 0, nullptr), blocks[2]);
    for (void* const block : blocks) Free(block);
}

TEST_P(TorchPools, APrivatePoolFillsItsInnerHolesBeforeTheOneAtItsEnd) {
    BeginPool(nullptr);
    void* const inner = Allocate(2 * kBlock, 0, nullptr);
    void* const between = Allocate(kBlock, 0, nullptr);
    Free(Allocate(kBlock, 0, nullptr));
    Free(inner);
    void* const next = Allocate(kBlock, 0, nullptr);
    // Without virtual memory each run is a slab, which cannot grow.
    EXPECT_EQ(next == inner, Manager(0).GetBackend().Find<IVirtualMemory>() != nullptr);
    Free(next);
    Free(between);
    Plugin().ReleasePool(0, kPool);
}

TEST_P(TorchPools, TheListenerHearsOfAForeignSlabsEndBeforeItIsFreed) {
    using pytorch::Action;
    std::vector<Action> heard;
    Plugin().SetListener([&](Action action, int /*device*/, const pytorch::BlockInfo& /*block*/,
                             const pytorch::PoolId& /*pool*/) { heard.push_back(action); });
    BeginPool(nullptr);
    Plugin().ConfigurePool(0, kPool, [&](pytorch::PoolSettings& settings) {
        settings.allocate = [&](std::size_t /*bytes*/, void* /*stream*/) {
            return std::shared_ptr<void>(reinterpret_cast<void*>(kGiB), [&](void* /*slab*/) {
                EXPECT_EQ(heard.back(), Action::RemoveForeign);
            });
        };
    });
    Free(Allocate(kBlock, 0, nullptr));
    EXPECT_GT(Plugin().ListSegments().at(0).serial, 0);
    Plugin().ReleasePool(0, kPool);
    Plugin().EmptyCache(kPool);
    EXPECT_EQ(heard, (std::vector{Action::AddForeign, Action::Allocate, Action::Free,
                                  Action::RemoveForeign}));
}

TEST_P(TorchPools, AWorkspaceThatIsClearedOutlivesTheGraphsThatMayUseIt) {
    void* const earlier = Allocate(kBlock, 0, nullptr);
    BeginPool(nullptr);
    Plugin().EndPool(0, kPool);
    void* const later = Allocate(2 * kBlock, 0, nullptr);
    pytorch::Plugin::KeepFreesForGraphs(true);
    Free(earlier);
    Free(later);
    pytorch::Plugin::KeepFreesForGraphs(false);
    Plugin().EmptyCache({});
    EXPECT_EQ(Manager(0).GetCurrentMemoryUsage(), kBlock);
    Plugin().ReleasePool(0, kPool);
    Plugin().EmptyCache({});
    EXPECT_EQ(Manager(0).GetReservedMemory(), 0U);
}

TEST_P(TorchPools, PinnedMemoryWaitsForItsCopiesAndForGraphs) {
    void* const stream = NewStream();
    auto* const old = static_cast<std::byte*>(AllocatePinned(kBlock, stream));
    EXPECT_FALSE(Pinned().RecordStream(old + kBlock, {stream, 0}));
    EXPECT_TRUE(Pinned().RecordStream(old + 1, {stream, 0}));
    Write(old, 1, stream);
    Pinned().Free(old);
    Pinned().BeginPool(kPool, [](const pytorch::StreamName& /*any*/) { return true; });
    void* const captured = AllocatePinned(kBlock, stream);
    EXPECT_NE(captured, old);
    Pinned().EndPool(kPool);
    Pinned().Free(captured);
    Pinned().EmptyCache();
    EXPECT_EQ(Manager(0).GetCurrentMemoryUsage(), kBlock);
    Pinned().ReleasePool(kPool);
    Pinned().EmptyCache();
    EXPECT_EQ(Pinned().GetStatistics().reserved.current, 0);
}

}  // namespace
}  // namespace drv_gpu_lib::test
