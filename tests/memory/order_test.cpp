#include <algorithm>
#include <optional>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr std::size_t kWords = 256;
constexpr std::size_t kWordBytes = kWords * sizeof(std::uint32_t);

class Order : public DeviceTest {
protected:
    /// Writes to a new buffer while an older kernel may still run, and checks that it keeps that.
    void ExpectNewContentsSurvive(IMemoryBuffer& buffer) {
        const Words fresh(kWords, 2);
        ASSERT_TRUE(buffer.CopyFromHost(fresh.data(), kWordBytes));
        Backend().Synchronize();
        Words now(kWords);
        ASSERT_TRUE(buffer.CopyToHost(now.data(), kWordBytes));
        EXPECT_EQ(now, fresh);
    }
};
DRVGPU_RUN_ON_ALL(Order);

TEST_P(Order, ABlockDroppedDuringAKernelIsSafeOnAnotherStream) {
    // With room for one block only, the second allocation has to take the busy one.
    for (const std::size_t budget : {kUnlimited, 2 * kMiB}) {
        SetBudget(budget);
        const Stream first(Backend());
        const Stream second(Backend());
        SetSlowly(*Memory().AllocateBuffer(2 * kMiB, first), kWords, 1, first.GetNative());
        ExpectNewContentsSurvive(*Memory().AllocateBuffer(2 * kMiB, second));
    }
}

TEST_P(Order, ABlockIsReusedOnItsOwnStreamAtOnce) {
    const Stream stream(Backend());
    void* const block = Memory().Allocate(kWordBytes, stream);
    SetSlowly(tools::KernelArgument::Memory(block), kWords, 1, stream.GetNative());
    Memory().Free(block, stream);
    const auto buffer = Memory().AllocateBuffer(kWordBytes, stream);
    EXPECT_EQ(buffer->Data(), block);
    ExpectNewContentsSurvive(*buffer);
}

TEST_P(Order, AFreeOnAnotherStreamWaitsForThatStream) {
    SetBudget(2 * kMiB);
    const Stream producer(Backend());
    const Stream consumer(Backend());
    for (const StreamRef freeing :
         {StreamRef(consumer), StreamRef::FromNative(consumer.GetNative())}) {
        void* const block = Memory().Allocate(2 * kMiB, producer);
        SetSlowly(tools::KernelArgument::Memory(block), kWords, 1, consumer.GetNative());
        Memory().Free(block, freeing);
        ExpectNewContentsSurvive(*Memory().AllocateBuffer(2 * kMiB, producer));
    }
}

TEST_P(Order, ABlockThatWasNeverUsedStillFollowsItsLastOwner) {
    const Stream first(Backend());
    const Stream second(Backend());
    SetSlowly(*Memory().AllocateBuffer(40 * kMiB, first), kWords, 1, first.GetNative());
    Memory().Free(Memory().Allocate(40 * kMiB, first), second);
    ExpectNewContentsSurvive(*Memory().AllocateBuffer(40 * kMiB, second));
}

TEST_P(Order, ARecycledBlockTakenForAnotherStreamDoesNotRaceItsLastKernel) {
    const Stream other(Backend());
    SetSlowly(*Memory().AllocateBuffer(kWordBytes), kWords, 1);
    const auto buffer = Memory().AllocateBuffer(kWordBytes);
    static_cast<void>(buffer->Data(other));
    SetSlowly(*buffer, kWords, 2, other.GetNative(), 0);
    EXPECT_EQ(ReadWords(*buffer), Words(kWords, 2));
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(*buffer), Words(kWords, 2));
}

TEST_P(Order, ABufferTakenForAStreamIsFreedAfterIt) {
    const Stream other(Backend());
    auto buffer = Memory().AllocateBuffer(kWordBytes);
    static_cast<void>(buffer->Data(other));
    SetSlowly(*buffer, kWords, 1, other.GetNative());
    buffer.reset();
    ExpectNewContentsSurvive(*Memory().AllocateBuffer(kWordBytes));
}

TEST_P(Order, WaitCoversAKernelThatWasLaunchedWithNoStream) {
    for (const MemoryType type : KernelTypes()) {
        const auto buffer = Memory().AllocateBuffer(kWordBytes, type);
        const bool coherent =
            type != MemoryType::Device && Backend().GetDeviceInfo().sharing.fine_grain;
        if (!coherent) buffer->Unmap();
        SetSlowly(*buffer, kWords, 9);
        buffer->Wait();
        if (coherent) {
            EXPECT_EQ(buffer->Data<std::uint32_t>()[kWords - 1], 9U) << ToString(type);
        }
        EXPECT_EQ(ReadWords(*buffer), Words(kWords, 9));
    }
}

TEST_P(Order, PollingAloneEndsAndSeesLaterKernels) {
    const auto buffer = Memory().AllocateBuffer(kWordBytes, MemoryType::Shared);
    buffer->Unmap();
    for (const std::uint32_t value : {3U, 4U}) {
        SetSlowly(*buffer, kWords, value, nullptr, 3);
        ExpectEarlyPoll(buffer->IsReady());
        if (value == 3) Backend().Synchronize();  // leaves a stale answer behind
    }
    while (!buffer->IsReady()) {
    }
    EXPECT_EQ(ReadWords(*buffer), Words(kWords, 4));
}

TEST_P(Order, TheSourceMayBeOverwrittenAsSoonAsACopyReturns) {
    const auto buffer = Memory().AllocateBuffer(kWordBytes);
    const auto pinned = Memory().AllocateBuffer(kWordBytes, MemoryType::Shared);
    Words pageable(kWords);
    for (std::uint32_t* const source : {pageable.data(), pinned->Data<std::uint32_t>()}) {
        std::fill_n(source, kWords, 5);
        SetSlowly(*buffer, kWords, 1);
        ASSERT_TRUE(buffer->CopyFromHost(source, kWordBytes));
        std::fill_n(source, kWords, 6);
        EXPECT_EQ(ReadWords(*buffer), Words(kWords, 5));
    }
}

TEST_P(Order, HostMemoryIsNotReusedWhileAKernelHasIt) {
    for (const MemoryType type : KernelTypes()) {
        if (type == MemoryType::Device) continue;
        for (const bool pooled : {true, false}) {
            const auto make = [&] {
                return pooled ? Memory().AllocateBuffer(kWordBytes, type)
                              : std::make_shared<GPUBuffer>(&Backend(), kWordBytes, type);
            };
            auto buffer = make();
            buffer->Unmap();
            SetSlowly(*buffer, kWords, 1);
            buffer.reset();
            buffer = make();
            std::fill_n(buffer->Data<std::uint32_t>(), kWords, 2);
            Backend().Synchronize();
            EXPECT_EQ(ReadWords(*buffer), Words(kWords, 2)) << ToString(type);
        }
    }
}

TEST_P(Order, TrimAndTheManagersEndWaitForTheLastKernel) {
    const Stream stream(Backend());
    SetSlowly(*Memory().AllocateBuffer(4 * kMiB, stream), kWords, 1, stream.GetNative());
    EXPECT_GE(Memory().Trim(), 4 * kMiB);
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
    SetSlowly(*Memory().AllocateBuffer(4 * kMiB, stream), kWords, 1, stream.GetNative());
    Configure({});
    EXPECT_NO_THROW(stream.Synchronize());
}

TEST_P(Order, ABufferOutlivesItsStream) {
    const Stream native(Backend());
    for (const bool borrowed : {false, true}) {
        std::shared_ptr<IMemoryBuffer> buffer;
        {
            const Stream stream =
                borrowed ? Stream::Borrow(Backend(), native.GetNative()) : Stream(Backend());
            buffer = Memory().AllocateBuffer(kWordBytes, stream);
            SetSlowly(*buffer, kWords, 8, stream.GetNative());
        }
        EXPECT_EQ(ReadWords(*buffer), Words(kWords, 8));
    }
}

TEST_P(Order, ABufferWhoseStreamHasGoneIsFreedAfterTheDefaultOne) {
    std::shared_ptr<IMemoryBuffer> buffer;
    {
        const Stream first(Backend());
        buffer = Memory().AllocateBuffer(2 * kMiB, first);
    }
    Backend().Synchronize();
    SetSlowly(*buffer, kWords, 1);
    buffer.reset();
    const Stream second(Backend());
    ExpectNewContentsSurvive(*Memory().AllocateBuffer(2 * kMiB, second));
}

TEST_P(Order, NoMemoryIsStrandedOnIdleOrDeadStreams) {
    const Stream idle(Backend());
    // With no stream ids, a handle whose value recurs is one lasting stream, which may keep 16 MiB.
    const bool has_ids = Backend().IdentifyStream(idle.GetNative()).reliable;
    const std::size_t bytes = has_ids ? 8 * kMiB : 24 * kMiB;
    Memory().Free(Memory().Allocate(bytes, idle));
    const std::size_t reserved = Memory().GetReservedMemory();
    for (int i = 0; i < 20; ++i) {
        Backend().Synchronize();
        const Stream stream(Backend());
        Memory().Free(Memory().Allocate(
            bytes, i % 2 == 0 ? stream : StreamRef::FromNative(stream.GetNative())));
    }
    EXPECT_EQ(Memory().GetReservedMemory(), reserved);
}

TEST_P(Order, AHostThatRunsAheadOfTheDeviceWaitsInsteadOfPinningMore) {
    MemoryOptions options;
    options.max_pending = 4 * kMiB;
    Configure(options);
    for (int i = 0; i < 120; ++i) {
        const auto buffer = Memory().AllocateBuffer(kMiB, MemoryType::Shared);
        buffer->Unmap();
        SetSlowly(*buffer, 1, 1, nullptr, 0.03);
    }
    EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 16 * kMiB);
}

TEST_P(Order, AHostThatRunsAheadOnANewStreamEachTimeWaitsToo) {
    MemoryOptions options;
    options.max_pending = 4 * kMiB;
    Configure(options);
    const auto behind = Memory().AllocateBuffer(kWordBytes);
    SetSlowly(*behind, 1, 1, nullptr, 5);
    for (int i = 0; i < 40; ++i) {
        const Stream stream(Backend());
        static_cast<void>(behind->Data(stream));
        static_cast<void>(Memory().AllocateBuffer(kMiB, {MemoryType::Shared, stream}));
    }
    EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 16 * kMiB);
}

TEST_P(Order, CopiesOfTheSameBytesRunInTheOrderOfTheirCallsOnAnyStreams) {
    const Stream own(Backend());
    const Stream side(Backend());
    const Stream third(Backend());
    const Buffer<std::uint32_t> ones(Memory(), Words(kWords, 1));
    for (const Stream* const later : {&own, &third}) {
        const auto buffer = Memory().AllocateBuffer(kWordBytes, own);
        const Buffer<std::uint32_t> seen(Memory(), kWords);
        Fill(*buffer, kWordBytes, 0U);

        Stall(side.GetNative());
        CopyAsync(*buffer, ones, kWordBytes, side);
        CopyAsync(seen, *buffer, kWordBytes, *later).Wait();
        EXPECT_EQ(seen.ToVector(), Words(kWords, 1)) << "a read after a write";

        Stall(side.GetNative());
        CopyBatchAsync({{seen, *buffer, 4}, {seen.View(1), {*buffer, 4}, kWordBytes - 4}}, side);
        FillAsync(*buffer, kWordBytes, 2U, *later).Wait();
        EXPECT_EQ(seen.ToVector(), Words(kWords, 1)) << "a write after a read";

        Stall(side.GetNative());
        FillAsync(*buffer, kWordBytes, 3U, side);
        CopyAsync({*buffer, {}, ones, {}, {kWordBytes / 2, 2}}, *later).Wait();
        EXPECT_EQ(ReadWords(*buffer), Words(kWords, 1)) << "a write after a write";
    }
}

TEST_P(Order, CopiesThatCannotRaceDoNotWaitForEachOther) {
    if (!CanStall() || IsOpenCl()) GTEST_SKIP() << "it needs streams that run side by side";
    const Stream slow(Backend());
    const Stream quick(Backend());
    const Buffer<std::uint32_t> source(Memory(), Words(kWords, 1));
    const Buffer<std::uint32_t> target(Memory(), 2 * kWords);
    Stall(slow.GetNative(), 10);
    const Event first = CopyAsync(target.View(0, kWords), source, kWordBytes, slow);
    CopyAsync(target.View(kWords), source, kWordBytes, quick).Wait();
    EXPECT_FALSE(first.IsReady());
    EXPECT_EQ(target.ToVector(), Words(2 * kWords, 1));
}

TEST_P(Order, ABlockFreedOnABareHandleWithNoEventIsSafeOnAnotherStream) {
    SetBudget(2 * kMiB);
    const Stream second(Backend());
    std::optional<Stream> first(Backend());
    const StreamRef handle = StreamRef::FromNative(first->GetNative());
    for (int i = 0; i < 20; ++i) Memory().Free(Memory().Allocate(2 * kMiB, handle), handle);
    void* const block = Memory().Allocate(2 * kMiB, handle);
    SetSlowly(tools::KernelArgument::Memory(block), kWords, 1, first->GetNative());
    Memory().Free(block, handle);
    first.reset();
    ExpectNewContentsSurvive(*Memory().AllocateBuffer(2 * kMiB, second));
}

}  // namespace
}  // namespace drv_gpu_lib::test
