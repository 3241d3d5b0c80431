// PyTorch's allocator: when a freed block serves again.

#include <thread>

#include "tests/support/test_graphs.hpp"
#include "tests/support/torch_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class TorchStreams : public TorchTest {};
DRVGPU_RUN_ON(TorchStreams, "FakeCUDA");

TEST_P(TorchStreams, ReusesABlockOnAnotherStreamAfterItsLastKernel) {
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

TEST_P(TorchStreams, GrowsRatherThanMoveABlockThatASideStreamMayStillUse) {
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

TEST_P(TorchStreams, MovesSuchABlockAfterTheWholeDeviceWhenMemoryIsShort) {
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

TEST_P(TorchStreams, ItsFreedMemoryServesOtherAllocationsAfterTheWholeDevice) {
    void* const own = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    Write(old, 1, NewStream());
    Free(old);
    void* const block = Manager(0).Allocate(kBlock);
    EXPECT_EQ(block, old);
    ExpectSafeToUse(block, own);
    Manager(0).Free(block);
}

TEST_P(TorchStreams, AnotherLibraryOnTheSameStreamDoesNotGetItsBlockAtOnce) {
    void* const own = NewStream();
    void* const old = Allocate(kBlock, 0, own);
    Write(old, 1, NewStream());
    Free(old);
    const Stream cupy = BorrowForCuPy(own);
    void* const block = Manager(0).Allocate(kBlock, cupy);
    ExpectSafeToUse(block, own);
    Manager(0).Free(block);
}

TEST_P(TorchStreams, TheMemoryOfGraphsAndThreadsThatHaveGoneComesBack) {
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

TEST_P(TorchStreams, WithSlabsAStreamFindsItsOwnBlockAmongThoseOfOthers) {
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

TEST_P(TorchStreams, NoStreamIsMadeToWaitForARecordedOneWhileThereIsRoom) {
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

TEST_P(TorchStreams, EachStreamGrowsInPlace) {
    const std::vector<void*> streams = {nullptr, NewStream(), NewStream(), NewStream()};
    for (std::size_t size = kBlock; size <= 8 * kBlock; size += kBlock) {
        for (void* const stream : streams) Free(Allocate(size, 0, stream));
    }
    EXPECT_EQ(Manager(0).GetReservedMemory(), streams.size() * 8 * kBlock);
}

TEST_P(TorchStreams, ReusesABlockAfterEachRecordedStream) {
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

TEST_P(TorchStreams, StillFollowsABlocksOwnStreamWhenAnotherIsRecorded) {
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

TEST_P(TorchStreams, ReusesABlockAfterARecordedStreamOfAnotherDevice) {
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
TEST_P(TorchStreams, ForgetsARecordedStreamAtTheFreeAndIgnoresMemoryThatIsNotItsOwn) {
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

TEST_P(TorchStreams, AnExternalStreamMayGoBeforeItsBlocks) {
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

}  // namespace
}  // namespace drv_gpu_lib::test
