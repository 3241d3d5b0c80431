// Many streams, bare handles and many holes, on the simulated device.

#include <deque>
#include <random>

#include "tests/support/device_test.hpp"
#include "tests/support/simulated_device.hpp"

namespace drv_gpu_lib::test {
namespace {

class SimulatedStreams : public ::testing::Test {
protected:
    /// A stream of the application's, named by a bare handle or by a Stream.
    [[nodiscard]] StreamRef Open(bool bare) {
        void* const handle = &handles_.emplace_back();
        world->OpenStream(handle);
        if (bare) return StreamRef::FromNative(handle);
        return borrowed_.emplace_back(Stream::Borrow(backend, handle, kLasting));
    }
    [[nodiscard]] void* GetLastHandle() { return &handles_.back(); }

    /// Allocates `count` blocks, uses them, and frees all but one in `keep`.
    void UseAndThin(StreamRef stream, std::size_t count, std::size_t bytes, std::size_t keep) {
        std::vector<void*> blocks(count);
        for (void*& block : blocks) block = memory.Allocate(bytes, stream);
        for (std::size_t i = 0; i < count; ++i) {
            i % keep == 0 ? kept_.push_back(blocks[i]) : memory.Free(blocks[i], stream);
        }
    }

    void FreeKept() {
        for (void* const block : std::exchange(kept_, {})) memory.Free(block);
    }

    void TearDown() override {
        FreeKept();
        memory.Trim();
        EXPECT_EQ(world->backed_bytes, 0U);
        EXPECT_THAT(world->violations, ::testing::IsEmpty());
    }

    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the tests work on these.
    std::shared_ptr<SimulatedWorld> world = std::make_shared<SimulatedWorld>(1);
    SimulatedBackend backend{world, SimulatedMemory::Virtual};
    MemoryManager memory{&backend};
    // NOLINTEND(misc-non-private-member-variables-in-classes)

private:
    ErrorLog errors_;
    std::deque<char> handles_;
    std::deque<Stream> borrowed_;
    std::vector<void*> kept_;
};

TEST_F(SimulatedStreams, HolesOfIdleStreamsServeTheNextOne) {
    for (const bool bare : {false, true}) {
        for (const std::size_t bytes : {4 * kKiB, 64 * kKiB, 1100 * kKiB}) {
            const std::size_t count = std::min<std::size_t>(2048, 128 * kMiB / bytes);
            for (int i = 0; i < 8; ++i) {
                UseAndThin(Open(bare), count, bytes, 16);
                world->FinishAll();
            }
            const std::size_t tails = bare ? 8 * std::min(64 * bytes, 64 * kMiB) / 2 : 0;
            EXPECT_LE(memory.GetReservedMemory(),
                      (memory.GetPeakMemoryUsage() * 9 / 8) + (4 * kMiB) + tails)
                << bytes << (bare ? " on bare handles" : "");
            FreeKept();
            memory.Trim();
            memory.ResetStatistics();
        }
    }
}

TEST_F(SimulatedStreams, MemoryThatPassesAmongThemForLongDoesNotEndInScraps) {
    std::vector<StreamRef> streams;
    while (streams.size() < 4) streams.push_back(Open(/*bare=*/false));
    for (const MemoryType type : {MemoryType::Device, MemoryType::Shared}) {
        std::mt19937 random(1);
        std::array<void*, 4> slots{};
        for (int i = 0; i < 30'000; ++i) {
            const std::size_t bytes = 1 + ((random() % (3 * kMiB)) >> (random() % 10));
            void* const block = memory.Allocate(bytes, {type, streams[random() % streams.size()]});
            memory.Free(std::exchange(slots.at(random() % slots.size()), block));
            world->FinishAll();
        }
        // About 10 MiB are live at most, and each stream may keep 3 more.
        EXPECT_LE(memory.GetSnapshot().types[type].peak_reserved_bytes, 64 * kMiB)
            << ToString(type);
        for (void* const block : slots) memory.Free(block);
    }
}

TEST_F(SimulatedStreams, AThousandWithOneBlockEachReserveLittleMoreThanThose) {
    for (const std::size_t bytes : {kKiB, 100 * kKiB, 1100 * kKiB}) {
        const std::size_t streams = std::min<std::size_t>(1000, 256 * kMiB / bytes);
        for (std::size_t i = 0; i < streams; ++i) UseAndThin(Open(i % 2 == 0), 1, bytes, 1);
        EXPECT_LE(memory.GetReservedMemory(), (streams * bytes * 33 / 32) + (2 * kMiB)) << bytes;
        FreeKept();
        memory.Trim();
    }
}

TEST_F(SimulatedStreams, TakenInTurnTheyEachComeToKeepABlockAndTheExactPeak) {
    for (const bool bare : {false, true}) {
        std::vector<StreamRef> streams(100);
        for (StreamRef& stream : streams) stream = Open(bare);
        const auto take_turns = [&] {
            for (int round = 0; round < 12; ++round) {
                for (const StreamRef stream : streams)
                    memory.Free(memory.Allocate(16 * kKiB, stream), stream);
                world->FinishAll();
            }
        };
        take_turns();
        const std::size_t calls = world->stream_calls;
        take_turns();
        EXPECT_EQ(world->stream_calls, calls);
        EXPECT_EQ(memory.GetPeakMemoryUsage(), 16 * kKiB);
    }
}

TEST_F(SimulatedStreams, ABareHandleGetsAnEventOnlyNowAndThen) {
    const StreamRef stream = Open(/*bare=*/true);
    UseAndThin(stream, 6400, kKiB, 6400);
    EXPECT_GE(world->stream_calls, 6400U / 65);
    EXPECT_LE(world->stream_calls, 6400U / 50);
    const std::size_t calls = world->stream_calls;
    for (int i = 0; i < 1000; ++i) static_cast<void>(memory.AllocateBuffer(kKiB, stream));
    EXPECT_LE(world->stream_calls, calls + 1);
}

TEST_F(SimulatedStreams, TheUncoveredFreesOfAHandleThatHasGoneAreBoundedAndComeBackAtExhaustion) {
    memory.SetBudget(300 * kMiB);
    const StreamRef gone = Open(/*bare=*/true);
    for (int i = 0; i < 10; ++i) memory.Free(memory.Allocate(kKiB, gone), gone);
    memory.Free(memory.Allocate(256 * kMiB, gone), gone);
    // This is carved from the large free block, and merges with it again.
    void* const last = memory.Allocate(8 * kMiB, gone);
    world->Launch(GetLastHandle(), last, 8 * kMiB);
    memory.Free(last, gone);
    world->CloseStream(GetLastHandle());

    void* const handle = nullptr;
    for (const auto& [bytes, waits] : {std::pair(240 * kMiB, 0U), std::pair(296 * kMiB, 1U)}) {
        void* const block = memory.Allocate(bytes);
        world->CheckNewBlock(&handle, block, bytes);
        EXPECT_EQ(world->device_waits, waits);
        memory.Free(block);
    }
}

TEST_F(SimulatedStreams, ShortLivedHandlesDoNotPileUpUncoveredFrees) {
    for (const int frees : {9, 100}) {
        for (int i = 0; i < 400; ++i) {
            const StreamRef stream = Open(/*bare=*/true);
            for (int j = 0; j < frees; ++j) memory.Free(memory.Allocate(kMiB, stream), stream);
            world->CloseStream(GetLastHandle());
            world->FinishAll();
        }
        EXPECT_LE(memory.GetReservedMemory(), 40 * kMiB) << frees;
    }
    EXPECT_EQ(world->device_waits, 0U);

    const StreamRef lasting = Open(/*bare=*/true);
    const std::size_t calls = world->stream_calls;
    for (int i = 0; i < 10'000; ++i) memory.Free(memory.Allocate(kMiB, lasting), lasting);
    EXPECT_LE(world->stream_calls, calls + 500);
}

TEST_F(SimulatedStreams, AnUncoveredFreeHoldsBackOnlyItsOwnBytesFromANewLargeBlock) {
    memory.SetBudget(300 * kMiB);
    const StreamRef gone = Open(/*bare=*/true);
    for (int i = 0; i < 10; ++i) memory.Free(memory.Allocate(200 * kMiB, gone), gone);
    memory.Free(memory.Allocate(2 * kMiB, gone), gone);
    world->CloseStream(GetLastHandle());
    // It fits only if the covered part of the hole is joined by new pages.
    memory.Free(memory.Allocate(280 * kMiB));
    EXPECT_EQ(world->device_waits, 0U);
}

TEST_F(SimulatedStreams, FreeingABlockOfAClosedStreamUsesNoOtherHandle) {
    void* block = nullptr;
    {
        const Stream closed(backend);
        block = memory.Allocate(kKiB, closed);
    }
    world->FinishAll();
    const StreamRef gone = Open(/*bare=*/true);
    memory.Free(memory.Allocate(kKiB, gone), gone);
    world->CloseStream(GetLastHandle());
    const std::size_t calls = world->stream_calls;
    memory.Free(block);
    EXPECT_EQ(world->stream_calls, calls);
}

TEST_F(SimulatedStreams, BlocksThatWaitForAnotherStreamAreReplacedInLargerAndLargerSteps) {
    const StreamRef idle = Open(/*bare=*/false);
    memory.Free(memory.Allocate(512 * kKiB, idle), idle);
    world->FinishAll();
    const StreamRef producer = Open(/*bare=*/false);
    const StreamRef consumer = Open(/*bare=*/false);
    const std::size_t calls = world->stream_calls;
    for (int i = 0; i < 4000; ++i) {
        void* const block = memory.Allocate(256, producer);
        world->Launch(GetLastHandle(), block, 256);
        memory.Free(block, consumer);
    }
    EXPECT_LE(world->stream_calls, calls + 200);
}

TEST_F(SimulatedStreams, ANewStreamUnderAnOldHandleDoesNotGetItsUncoveredFrees) {
    const StreamRef stream = Open(/*bare=*/true);
    void* const handle = GetLastHandle();
    for (int generation = 0; generation < 3; ++generation) {
        for (int i = 0; i < 20; ++i) {
            void* const block = memory.Allocate(kMiB, stream);
            world->CheckNewBlock(&handle, block, kMiB);
            world->Launch(handle, block, kMiB);
            memory.Free(block, stream);
        }
        world->CloseStream(handle);
        world->OpenStream(handle);
    }
    EXPECT_EQ(world->device_waits, 0U);
    EXPECT_EQ(memory.GetAllocationCount(), 0U);
}

TEST_F(SimulatedStreams, TrimGivesBackTheChunksAmongManyHolesAndLeavesTheRestUsable) {
    const StreamRef stream = Open(/*bare=*/false);
    UseAndThin(stream, 20'000, kKiB, 2);
    UseAndThin(stream, 1024, 64 * kKiB, 256);
    const std::size_t available = memory.GetAvailableMemory();
    EXPECT_GE(memory.Trim(), 52 * kMiB);
    EXPECT_EQ(memory.GetAvailableMemory(), available);
    const std::size_t reserved = memory.GetReservedMemory();
    UseAndThin(Open(/*bare=*/false), 10'000, kKiB, 1);
    EXPECT_EQ(memory.GetReservedMemory(), reserved);
}

}  // namespace
}  // namespace drv_gpu_lib::test
