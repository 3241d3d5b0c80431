// PyTorch's allocator: devices, limits and statistics.

#include "tests/support/torch_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class TorchAllocator : public TorchTest {};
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

}  // namespace
}  // namespace drv_gpu_lib::test
