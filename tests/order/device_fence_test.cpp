// Memory for which no stream was named, on streams that the library was not told it is on.

#include <future>
#include <optional>

#include "tests/support/fake_drivers.hpp"
#include "tests/support/graph_test.hpp"

namespace drv_gpu_lib::test {
namespace {

using tools::KernelArgument;

class UnnamedMemory : public DeviceTest {
protected:
    static constexpr std::size_t kCount = 1024;
    static constexpr std::size_t kSize = kCount * sizeof(std::uint32_t);

    /// A late write to memory that has just been freed must not land on the next owners.
    void ExpectNextOwnersUntouched(const Stream& late, MemoryType type = MemoryType::Device) {
        const Stream other(Backend());
        const std::array next = {Memory().AllocateBuffer(kSize, type),
                                 Memory().AllocateBuffer(kSize, {type, other})};
        for (const auto& buffer : next) Fill(*buffer, kSize, 2U);
        late.Synchronize();
        for (const auto& buffer : next) EXPECT_EQ(ReadWords(*buffer), Words(kCount, 2));
    }
};
DRVGPU_RUN_ON_ALL(UnnamedMemory);

TEST_P(UnnamedMemory, ABufferIsNotReusedUnderAKernelOnAnotherStream) {
    for (const MemoryType type : KernelTypes()) {
        SCOPED_TRACE(ToString(type));
        const Stream late(Backend());
        auto buffer = Memory().AllocateBuffer(kSize, type);
        buffer->Unmap();
        static_cast<void>(buffer->GetDevicePointer());
        SetSlowly(*buffer, kCount, 1, late.GetNative());
        buffer.reset();
        ExpectNextOwnersUntouched(late, type);
    }
}

TEST_P(UnnamedMemory, ARawBlockIsNotReusedUnderAKernelOnAnotherStream) {
    for (const bool by_zero : {false, !IsOpenCl()}) {
        const Stream late(Backend());
        void* const block =
            by_zero ? Memory().Allocate(kSize, StreamRef(nullptr)) : Memory().Allocate(kSize);
        SetSlowly(KernelArgument::Memory(block), kCount, 1, late.GetNative());
        by_zero ? Memory().Free(block, StreamRef(nullptr)) : Memory().Free(block);
        ExpectNextOwnersUntouched(late);
    }
}

TEST_P(UnnamedMemory, ThePointerOfASliceExposesTheWhole) {
    const Stream own(Backend());
    const Stream late(Backend());
    auto whole = Memory().AllocateBuffer(kSize, own);
    auto slice = MakeSlice(*whole, {}, {});
    SetSlowly(KernelArgument::Memory(slice->Data()), kCount, 1, late.GetNative());
    slice.reset();
    whole.reset();
    const auto next = Memory().AllocateBuffer(kSize, own);
    Fill(*next, kSize, 2U);
    late.Synchronize();
    EXPECT_EQ(ReadWords(*next), Words(kCount, 2));
}

TEST_P(UnnamedMemory, ASliceWaitsForAKernelThatHasThePointerOfTheWhole) {
    const Stream late(Backend());
    const auto whole = Memory().AllocateBuffer(kSize);
    SetSlowly(KernelArgument::Memory(whole->Data()), kCount, 1, late.GetNative());
    MakeSlice(*whole, {}, {})->Wait();
    EXPECT_TRUE(late.IsIdle());
}

TEST_P(UnnamedMemory, ADeleterRunsAfterTheOwnersKernelOnTheDefaultStream) {
    if (IsOpenCl()) GTEST_SKIP() << "its Device memory has no address";
    const auto owner = Memory().AllocateBuffer(kSize, MemoryType::Shared);
    auto* const word = owner->Data<volatile std::uint32_t>();
    *word = 0;
    std::uint32_t seen = 0;
    ExternalOptions options;
    options.deleter = [&](void* /*pointer*/) { seen = *word; };
    {
        const ExternalPointerAdapter adapter(&Backend(), owner->Data(), kSize, options);
        SetSlowly(*owner, 1, 7);
    }
    Backend().Synchronize();
    EXPECT_EQ(seen, 7U);
}

TEST_P(UnnamedMemory, WaitAndIsReadyCoverAKernelOnAnotherStream) {
    const Stream late(Backend());
    GPUBuffer unpooled(&Backend(), kSize);
    const auto pooled = Memory().AllocateBuffer(kSize);
    for (IMemoryBuffer* const buffer : {pooled.get(), static_cast<IMemoryBuffer*>(&unpooled)}) {
        SetSlowly(KernelArgument::Memory(buffer->Data()), kCount, 1, late.GetNative());
        buffer->Wait();
        EXPECT_TRUE(late.IsIdle());
        SetSlowly(KernelArgument::Memory(buffer->Data()), kCount, 2, late.GetNative(), 3);
        ExpectEarlyPoll(buffer->IsReady());
        while (!buffer->IsReady()) std::this_thread::yield();
        EXPECT_EQ(ReadWords(*buffer), Words(kCount, 2));
    }
}

TEST_P(UnnamedMemory, ABufferWhosePointerNobodyTookWaitsForNothing) {
    if (IsOpenCl()) GTEST_SKIP() << "some drivers run the kernels of all queues in turn";
    const Stream busy(Backend());
    static_cast<void>(Memory().AllocateBuffer(kSize));
    Stall(busy.GetNative(), 5);
    for (int i = 0; i < 2000; ++i) Memory().AllocateBuffer(kSize)->Wait();
    ExpectEarlyPoll(busy.IsIdle());
}

TEST_P(UnnamedMemory, ALoopStaysWithinABoundOfMemory) {
    if (IsOpenCl()) GTEST_SKIP() << "its cache has a bound of its own";
    for (int i = 0; i < 5000; ++i) Memory().Free(Memory().Allocate(kMiB));
    EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 300 * kMiB);
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

class DeviceFence : public GraphTest {};
DRVGPU_RUN_ON_GRAPHS(DeviceFence);

TEST_P(DeviceFence, WaitsForAStreamThatHasBeenDestroyed) {
    const auto word = Memory().AllocateBuffer(4, MemoryType::Shared);
    auto* const value = static_cast<volatile std::uint32_t*>(word->GetMappedPointer());
    *value = 0;
    const Stream stream(Backend());
    SetSlowly(*word, 1, 7, stream.GetNative(), 3);
    {
        const Stream gone(Backend());
        gone.WaitFor(stream.Record());
        Add(*word, 1, 1, gone.GetNative());
    }
    if (*value != 0) GTEST_SKIP() << "the kernels are over already, as under compute-sanitizer";
    detail::DeviceContext::Of(Backend()).FenceDevice();
    EXPECT_EQ(*value, 8U);
}

TEST_P(DeviceFence, LeavesTheCaptureOfAnotherThreadValid) {
    const Stream stream(Backend());
    GPUBuffer word(&Backend(), 4);
    Fill(word, 4, 0U);
    const auto graph = Capture(stream, [&] {
        Add(word, 1, 1, stream.GetNative());
        std::async(std::launch::async, [&] {
            MemoryManager own(&Backend());
            for (int i = 0; i < 600; ++i) own.Free(own.Allocate(kMiB));
            EXPECT_GT(own.Trim(), 0U);
            own.Free(own.Allocate(kMiB));
        }).get();
        Add(word, 1, 1, stream.GetNative());
    });
    Replay(*graph, stream);
    EXPECT_EQ(ReadWords(word), Words{2});
}

TEST_P(DeviceFence, AGraphKeepsAnEarlierBlockThatIsFreedInItsCapture) {
    const Stream stream(Backend());
    const StreamRef handle = StreamRef::FromNative(stream.GetNative());
    for (const auto& entry : {std::pair(StreamRef(stream), "a Stream"),
                              {handle, "a handle"},
                              {StreamRef(), "no stream"}}) {
        const StreamRef named = entry.first;
        for (const bool raw : {false, true}) {
            if (!raw && std::string(entry.second) == "a handle")
                continue;  // A buffer's release does not name it.
            SCOPED_TRACE(std::string(raw ? "raw, on " : "a buffer, on ") + entry.second);
            auto buffer = raw ? nullptr : Memory().AllocateBuffer(kMiB, named);
            void* const block = raw ? Memory().Allocate(kMiB, named) : buffer->Data();
            void* const first = Memory().Allocate(kMiB, named);
            auto graph = Capture(stream, [&] {
                Add(KernelArgument::Memory(first), 1, 1, stream.GetNative());
                Memory().Free(first, named);
                Add(KernelArgument::Memory(block), 1, 1, stream.GetNative());
                raw ? Memory().Free(block, named) : buffer.reset();
            });
            Memory().Synchronize();
            auto next = Memory().AllocateBuffer(kMiB, named);
            Fill(*next, kMiB, 0U);
            Replay(*graph, stream);
            EXPECT_EQ(ReadWords(*next).front(), 0U);
            next.reset();
            graph.reset();
            ExpectAllGivenBack();
        }
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
