#include <map>
#include <thread>

#include "python/torch/pinned.hpp"
#include "python/torch/plugin.hpp"
#include "tests/support/framework_test.hpp"
#include "tests/support/test_graphs.hpp"

namespace drv_gpu_lib::test {
namespace {

class TorchAllocator : public FrameworkTest {
protected:
    static constexpr pytorch::PoolId kPool{1, 0};

    void TearDown() override {
        parts_.reset();
        FrameworkTest::TearDown();
    }

    [[nodiscard]] pytorch::Plugin& Plugin() { return parts_->plugin; }
    [[nodiscard]] pytorch::Pinned& Pinned() { return parts_->pinned; }
    [[nodiscard]] MemoryManager& Manager(int device) { return parts_->devices.Get(device); }
    [[nodiscard]] std::size_t CountOpened() const { return opened_.size(); }

    void* Allocate(std::size_t bytes, int device, void* stream, bool lasting = true) {
        return Plugin().Allocate({bytes, {stream, device, lasting}}).pointer;
    }
    void* AllocateIn(pytorch::Scope scope, std::size_t bytes) {
        return Plugin().Allocate({bytes, {}, nullptr, false, scope}).pointer;
    }
    /// A word that says whether the slow kernel, which this puts on `stream`, has run.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> KeepBusy(void* stream) {
        auto done = Manager(0).AllocateBuffer(4, MemoryType::Shared);
        *done->Data<std::uint32_t>() = 0;
        Write(done->Data(), 1, stream);
        return done;
    }
    [[nodiscard]] Stream BorrowForCuPy(void* stream) {
        return detail::BorrowLibraryStream(Manager(0).GetBackend(), detail::Library::CuPy, stream,
                                           /*lasting=*/false);
    }
    void LimitTo(std::size_t bytes) {
        Plugin().SetFraction(0, static_cast<double>(bytes) / fake::Gpu::kMemory);
    }
    void Free(void* pointer) { EXPECT_TRUE(Plugin().Free(pointer, nullptr).has_value()); }
    void RecordStream(void* pointer, void* stream, int device = 0) {
        Plugin().RecordStream(pointer, {stream, device, /*lasting=*/false});
    }
    void BeginPool(void* stream) {
        Plugin().BeginPool({stream, 0}, kPool,
                           [](const pytorch::StreamName& /*any*/) { return true; });
    }
    [[nodiscard]] void* AllocatePinned(std::size_t bytes, void* stream) {
        return Pinned().Allocate(bytes, [&] { return pytorch::StreamName{stream, 0}; });
    }

private:
    struct Parts {
        explicit Parts(TorchAllocator& test)
            : devices([this, &test](int device) -> MemoryManager& {
                  MemoryOptions options;
                  options.on_out_of_memory = [this, device](const Shortage& /*shortage*/) {
                      return plugin.Relieve(devices.Get(device));
                  };
                  const auto backend = test.opened_.emplace_back(Driver().open(device, nullptr));
                  return gpus.try_emplace(device, backend, options)
                      .first->second.GetMemoryManager();
              }) {}

        std::map<int, DrvGPU> gpus;
        pytorch::Devices devices;
        pytorch::Plugin plugin{devices};
        pytorch::Pinned pinned{devices};
    };

    /// Kept for the streams, which outlive the plug-in.
    std::vector<std::shared_ptr<IBackend>> opened_;
    std::unique_ptr<Parts> parts_ = std::make_unique<Parts>(*this);
};
DRVGPU_RUN_ON(TorchAllocator, "FakeCUDA");

TEST_P(TorchAllocator, OpensEachDeviceOnceAndGivesEmptyTensorsTheirOwnAddresses) {
    EXPECT_EQ(CountOpened(), 0U);
    void* const first = Allocate(0, 1, nullptr);
    void* const second = Allocate(0, 1, nullptr);
    EXPECT_NE(first, second);
    EXPECT_EQ(Manager(1).GetBackend().GetDeviceInfo().index, 1);
    EXPECT_EQ(Manager(1).GetAllocationCount(), 2U);
    EXPECT_EQ(CountOpened(), 1U);
    Free(first);
    Free(second);
    EXPECT_EQ(Manager(1).GetAllocationCount(), 0U);
}

TEST_P(TorchAllocator, ReusesABlockOnAnotherStreamAfterItsLastKernel) {
    Manager(0).SetBudget(kBlock);
    void* const first = NewStream();
    void* const second = NewStream();
    void* const old = Allocate(kBlock, 0, first);
    Write(old, 1, first);
    Free(old);
    void* const block = Allocate(kBlock, 0, second);
    ExpectSafeToUse(block, second);
    Free(block);
}

TEST_P(TorchAllocator, GrowsRatherThanMoveABlockThatASideStreamMayStillUse) {
    for (const bool lasting : {true, false}) {
        for (const std::size_t size : {kKiB, 40 * kBlock}) {
            void* const own = NewStream();
            void* const side = NewStream();
            void* const third = NewStream();
            void* const old = Allocate(size, 0, own, lasting);
            Write(old, 1, side);
            const auto done = KeepBusy(side);
            Free(old);
            void* const block = Allocate(size, 0, third, lasting);
            EXPECT_EQ(*done->Data<std::uint32_t>(), 0U);
            ExpectSafeToUse(block, third);
            Free(block);
            Plugin().EmptyCache({});
        }
    }
}

TEST_P(TorchAllocator, MovesSuchABlockAfterTheWholeDeviceWhenMemoryIsShort) {
    Manager(0).SetBudget(kBlock);
    for (const bool recorded : {false, true}) {
        void* const own = NewStream();
        void* const third = NewStream();
        void* const old = Allocate(kBlock, 0, own);
        if (recorded) RecordStream(old, third);
        Write(old, 1, NewStream());
        Free(old);
        void* const block = Allocate(kBlock, 0, third);
        EXPECT_EQ(block, old);
        ExpectSafeToUse(block, third);
        Free(block);
    }
}

TEST_P(TorchAllocator, ItsFreedMemoryServesOtherAllocationsAfterTheWholeDevice) {
    void* const own = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    Write(old, 1, NewStream());
    Free(old);
    void* const block = Manager(0).Allocate(kBlock);
    EXPECT_EQ(block, old);
    ExpectSafeToUse(block, own);
    Manager(0).Free(block);
}

TEST_P(TorchAllocator, AnotherLibraryOnTheSameStreamDoesNotGetItsBlockAtOnce) {
    void* const own = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    Write(old, 1, NewStream());
    Free(old);
    const Stream cupy = BorrowForCuPy(own);
    void* const block = Manager(0).Allocate(kBlock, cupy);
    ExpectSafeToUse(block, own);
    Manager(0).Free(block);
}

TEST_P(TorchAllocator, TheMemoryOfGraphsAndThreadsThatHaveGoneComesBack) {
    void* const own = NewStream();
    const Stream cupy = BorrowForCuPy(own);
    for (int i = 0; i < 100; ++i) {
        static_cast<void>(CaptureGraph(Manager(0).GetBackend(), own, [&] {
            void* const temporary = Manager(0).Allocate(kBlock, cupy);
            Write(temporary, 1, own);
            Manager(0).Free(temporary);
        }));
    }
    EXPECT_LT(Manager(0).GetReservedMemory(), 25 * kBlock);
    Manager(0).Trim();
    for (const std::size_t size : {kBlock, kKiB}) {
        for (int i = 0; i < 400; ++i) {
            std::thread([&] {
                const Stream stream =
                    BorrowForCuPy(reinterpret_cast<void*>(detail::kPerThreadStream));
                Manager(0).Free(Manager(0).Allocate(size, stream));
            }).join();
        }
        EXPECT_LT(Manager(0).GetReservedMemory(), 40 * kBlock);
    }
}

TEST_P(TorchAllocator, WithSlabsAStreamFindsItsOwnBlockAmongThoseOfOthers) {
    const ScopedVariable slabs("DRVGPU_VIRTUAL_MEMORY", "0");
    void* const first = NewStream();
    void* const second = NewStream();
    std::vector<void*> blocks(30);
    for (void*& block : blocks) block = Allocate(4 * kBlock, 0, first);
    for (void* const block : blocks) Free(block);
    Free(Allocate(4 * kBlock, 0, second));
    const std::size_t reserved = Manager(0).GetReservedMemory();
    for (int i = 0; i < 10; ++i) Free(Allocate(4 * kBlock, 0, second));
    EXPECT_EQ(Manager(0).GetReservedMemory(), reserved);
}

TEST_P(TorchAllocator, NoStreamIsMadeToWaitForARecordedOneWhileThereIsRoom) {
    void* const own = NewStream();
    void* const side = NewStream();
    const auto done = KeepBusy(side);
    for (int i = 0; i < 12; ++i) {
        void* const block = Allocate(kBlock, 0, own);
        RecordStream(block, side);
        Free(block);
    }
    Finish(own);
    EXPECT_EQ(*done->Data<std::uint32_t>(), 0U);
    Finish(side);
}

TEST_P(TorchAllocator, EachStreamGrowsInPlace) {
    const std::vector<void*> streams = {nullptr, NewStream(), NewStream(), NewStream()};
    for (std::size_t size = kBlock; size <= 8 * kBlock; size += kBlock) {
        for (void* const stream : streams) Free(Allocate(size, 0, stream));
    }
    EXPECT_EQ(Manager(0).GetReservedMemory(), streams.size() * 8 * kBlock);
}

TEST_P(TorchAllocator, AnotherDeviceReachesItsTensorsAndItsPrivatePools) {
    void* const theirs = NewStream(1);
    void* const before = Allocate(kBlock, 0, nullptr);
    Plugin().OpenToPeer(1, 0);
    void* const after = Allocate(kBlock, 0, nullptr);
    BeginPool(nullptr);
    for (void* const block : {before, after, Allocate(kBlock, 0, nullptr)}) {
        Write(block, 7, theirs);
        Finish(theirs);
        EXPECT_EQ(Read(block), 7U);
        Free(block);
    }
}

TEST_P(TorchAllocator, TheFractionLimitsWhatPyTorchReservesAndNoOtherLibrary) {
    LimitTo(4 * kBlock);
    void* const side = NewStream();
    Free(Allocate(3 * kBlock, 0, side));
    void* const held = Allocate(3 * kBlock, 0, nullptr);
    EXPECT_LE(Plugin().GetStatistics(0).reserved[0].peak, 4 * kBlock);
    const auto others = Manager(0).AllocateBuffer(10 * kBlock);
    void* const rest = Allocate(kBlock, 0, nullptr);
    EXPECT_THROW(Allocate(kKiB, 0, nullptr), OutOfMemory);
    Free(rest);
    Free(held);
}

TEST_P(TorchAllocator, TheFractionCoversACustomAllocatorAndOpensNoDevice) {
    LimitTo(4 * kBlock);
    EXPECT_EQ(Plugin().GetFraction(0), 1.0 / 64);
    EXPECT_EQ(CountOpened(), 0U);
    Free(Allocate(3 * kBlock, 0, nullptr));
    BeginPool(nullptr);
    Plugin().ConfigurePool(0, kPool, [&](pytorch::PoolSettings& settings) {
        settings.allocate = [](std::size_t /*bytes*/, void* /*stream*/) {
            return std::shared_ptr<void>(reinterpret_cast<void*>(kGiB), [](void* /*slab*/) {});
        };
    });
    void* const foreign = Allocate(3 * kBlock, 0, nullptr);
    EXPECT_LE(Plugin().GetStatistics(0).reserved[0].current, 4 * kBlock);
    EXPECT_EQ(Plugin().GetPrivateReserved(0).at(kPool)[0].current, 3 * kBlock);
    EXPECT_THROW(Allocate(2 * kBlock, 0, nullptr), OutOfMemory);
    Plugin().EndPool(0, kPool);
    EXPECT_THROW(Allocate(2 * kBlock, 0, nullptr), OutOfMemory);
    Free(foreign);
}

TEST_P(TorchAllocator, ListenersAndFiltersMayAllocate) {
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

TEST_P(TorchAllocator, ASuspendedPoolIsNotCountedAndTakesNothingOfAnotherModelWithIt) {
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

TEST_P(TorchAllocator, ACaptureReusesThePinnedBlocksThatNoCopyHasUsed) {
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

TEST_P(TorchAllocator, ReusesABlockAfterEachRecordedStream) {
    Manager(0).SetBudget(kBlock);
    void* const own = NewStream();
    const std::vector<void*> others = {NewStream(), NewStream(), nullptr};
    for (void* const busy : others) {
        void* const old = Allocate(kBlock, 0, own);
        for (void* const other : others) RecordStream(old, other);
        Write(old, 1, busy);
        Free(old);
        void* const block = Allocate(kBlock, 0, own);
        ExpectSafeToUse(block, own);
        Free(block);
    }
}

TEST_P(TorchAllocator, StillFollowsABlocksOwnStreamWhenAnotherIsRecorded) {
    Manager(0).SetBudget(kBlock);
    void* const own = NewStream();
    void* const other = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    RecordStream(old, other);
    Write(old, 1, own);
    Free(old);
    void* const block = Allocate(kBlock, 0, other);
    ExpectSafeToUse(block, other);
    Free(block);
}

TEST_P(TorchAllocator, ReusesABlockAfterARecordedStreamOfAnotherDevice) {
    Manager(0).SetBudget(kBlock);
    const auto done = Manager(1).AllocateBuffer(4, MemoryType::Shared);
    *done->Data<std::uint32_t>() = 0;
    void* const own = NewStream();
    void* const theirs = NewStream(1);
    void* const old = Allocate(kBlock, 0, own);
    RecordStream(old, theirs, 1);
    Write(done->Data(), 1, theirs);
    Free(old);
    void* const block = Allocate(kBlock, 0, own);
    Write(block, 2, own);
    Finish(own);
    EXPECT_EQ(*done->Data<std::uint32_t>(), 1U);
    Free(block);
}

// The double reports any use of a destroyed stream when the test ends.
TEST_P(TorchAllocator, ForgetsARecordedStreamAtTheFreeAndIgnoresMemoryThatIsNotItsOwn) {
    Manager(0).SetBudget(kBlock);
    void* const own = NewStream();
    void* const external = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    RecordStream(old, external);
    Write(old, 1, external);
    Free(old);
    RecordStream(old, external);
    DestroyStream(external);
    void* const block = Allocate(kBlock, 0, own);
    EXPECT_EQ(block, old);
    ExpectSafeToUse(block, own);
    Free(block);
}

TEST_P(TorchAllocator, TrimsEveryDeviceAndKeepsLiveTensors) {
    void* const stream = NewStream();
    void* const live = Allocate(kBlock, 0, stream);
    void* const busy = Allocate(8 * kBlock, 0, stream);
    Write(live, 1, stream);
    Write(busy, 2, stream);
    Free(busy);
    Free(Allocate(kBlock, 1, nullptr));
    ASSERT_GE(Manager(1).GetReservedMemory(), kBlock);
    Plugin().EmptyCache({});
    EXPECT_LT(Manager(0).GetReservedMemory(), 8 * kBlock);
    EXPECT_EQ(Manager(1).GetReservedMemory(), 0U);
    EXPECT_EQ(Read(live), 1U);
    Free(live);
    Plugin().EmptyCache({});
    EXPECT_EQ(Manager(0).GetReservedMemory(), 0U);
}

TEST_P(TorchAllocator, ThrowsAtExhaustionAndGoesOn) {
    void* const stream = NewStream();
    EXPECT_THROW(Allocate(2 * fake::Gpu::kMemory, 0, stream), OutOfMemory);
    Manager(0).SetBudget(kBlock);
    void* const held = Allocate(kBlock, 0, stream);
    EXPECT_THAT(MessageOf<OutOfMemory>([&] { Allocate(kBlock, 0, stream); }),
                HasSubstr("budget 8 MiB"));
    Free(held);
    void* const block = Allocate(kBlock, 0, stream);
    ExpectSafeToUse(block, stream);
    Free(block);
}

TEST_P(TorchAllocator, AnExternalStreamMayGoBeforeItsBlocks) {
    Manager(0).SetBudget(kBlock);
    void* const external = NewStream();
    void* const own = NewStream();
    void* const old = Allocate(kBlock, 0, external, /*lasting=*/false);
    Free(old);
    EXPECT_EQ(Allocate(kBlock, 0, external, /*lasting=*/false), old);
    Write(old, 1, external);
    DestroyStream(external);
    Free(old);
    void* const block = Allocate(kBlock, 0, own);
    ExpectSafeToUse(block, own);
    Free(block);
}

TEST_P(TorchAllocator, BlocksAreAlignedBesideOthersAndCountedAsPyTorchCounts) {
    const auto other = Manager(0).AllocateBuffer(1);
    void* const small = Allocate(513, 0, nullptr);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(small) % 512, 0U);
    Free(Allocate(kBlock + 1, 0, nullptr));
    pytorch::Statistics counts = Plugin().GetStatistics(0);
    EXPECT_EQ(counts.bytes[0].peak, kBlock + 1536);
    EXPECT_EQ(counts.bytes[1].current, 1024);
    EXPECT_EQ(counts.requested[2].removed, kBlock + 1);
    EXPECT_EQ(counts.reserved[0].current, Manager(0).GetReservedMemory());
    EXPECT_EQ(counts.segments[0].current, 2);

    Plugin().EmptyCache({});
    Plugin().ResetStatistics(0, pytorch::Reset::Peaks);
    counts = Plugin().GetStatistics(0);
    EXPECT_EQ(counts.reserved[0].peak, counts.reserved[1].current);
    EXPECT_EQ(counts.unmaps, 1);
    const std::vector<pytorch::Segment> segments = Plugin().ListSegments();
    ASSERT_EQ(segments.size(), 1U);
    EXPECT_EQ(segments[0].blocks.at(0).requested, 513U);
    Free(small);
}

TEST_P(TorchAllocator, AGraphsPoolReusesItsBlocksAndKeepsThemFromEveryoneElse) {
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

TEST_P(TorchAllocator, APrivateBlockWaitsForItsRecordedStreams) {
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

TEST_P(TorchAllocator, ACheckpointPutsBlocksBackWhereTheyWere) {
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

TEST_P(TorchAllocator, APrivatePoolFillsItsInnerHolesBeforeTheOneAtItsEnd) {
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

TEST_P(TorchAllocator, TheListenerHearsOfAForeignSlabsEndBeforeItIsFreed) {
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

TEST_P(TorchAllocator, AWorkspaceThatIsClearedOutlivesTheGraphsThatMayUseIt) {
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

TEST_P(TorchAllocator, PinnedMemoryWaitsForItsCopiesAndForGraphs) {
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
