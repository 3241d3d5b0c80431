#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Growable : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        auto* const memory = Backend().Find<IVirtualMemory>();
        if (memory != nullptr && memory->GetPageSize() != 0) return;
        EXPECT_THROW(static_cast<void>(Memory().AllocateGrowable(kMiB)), Unsupported);
        GTEST_SKIP() << "the backend has no virtual memory";
    }
};
DRVGPU_RUN_ON_ALL(Growable);

TEST_P(Growable, OnlyAResizeWithinItsPagesIsACacheHit) {
    const auto buffer = Memory().AllocateGrowable(kGiB);
    for (const std::size_t size : {kMiB, 2 * kMiB, 3 * kMiB}) buffer->Resize(size);
    EXPECT_EQ(Memory().GetSnapshot().total.cache_hits, 1U);
}

TEST_P(Growable, KeepsItsAddressAndContentsAndIsCountedAtItsSize) {
    for (const bool checking : {false, true}) {
        MemoryOptions options;
        options.checking = checking;
        Configure(options);
        const ScopedTag tag("cache");
        auto buffer = Memory().AllocateGrowable(64 * kGiB);
        EXPECT_EQ(buffer->GetSize(), 0U);
        EXPECT_EQ(buffer->GetMaxSize(), 64 * kGiB);
        EXPECT_EQ(Memory().GetReservedMemory(), 0U);
        void* const address = buffer->Data();

        const Bytes data = MakeBytes(7 * kMiB);
        std::size_t written = 0;
        for (const std::size_t size :
             {std::size_t{1}, 2 * kMiB, (2 * kMiB) + 1, 7 * kMiB, 3 * kMiB, std::size_t{0}, kMiB}) {
            buffer->Resize(size);
            written = std::min(written, size);
            ASSERT_TRUE(buffer->CopyFromHost(data.data() + written, size - written, written));
            written = size;
            EXPECT_EQ(buffer->Data(), address);
            EXPECT_TRUE(SameBytes(ReadBytes(*buffer), Bytes(data.data(), data.data() + size)));
            EXPECT_EQ(Memory().GetReservedMemory(), detail::AlignUp(size, 2 * kMiB));
            EXPECT_EQ(Memory().GetSnapshot().tags.at(0).live_bytes, size);
            EXPECT_EQ(Memory().GetAllocationCount(), 1U);
        }
        EXPECT_FALSE(buffer->CopyFromHost(data.data(), 1, kMiB));
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("CopyFromHost"));
        EXPECT_EQ(Memory().GetPeakMemoryUsage(), 7 * kMiB);
        buffer.reset();
        Memory().Synchronize();
        EXPECT_EQ(Memory().GetReservedMemory(), 0U);
    }
}

TEST_P(Growable, ARefusedResizeChangesNothing) {
    SetBudget(32 * kMiB);
    Memory().Free(Memory().Allocate(30 * kMiB));
    const auto buffer = Memory().AllocateGrowable(40 * kMiB);
    buffer->Resize(8 * kMiB);  // with the room that the idle block had
    Fill(*buffer, 8 * kMiB, std::uint8_t{3});
    EXPECT_THROW(buffer->Resize(34 * kMiB), OutOfMemory);
    EXPECT_THROW(buffer->Resize((40 * kMiB) + 1), InvalidArgument);
    EXPECT_THROW(buffer->Resize(kUnlimited), InvalidArgument);
    {
        const auto slice = MakeSlice(*buffer, {4 * kMiB}, {});
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { buffer->Resize(0); }), HasSubstr("slice"));
    }
    EXPECT_EQ(Memory().GetCurrentMemoryUsage(), 8 * kMiB);
    EXPECT_EQ(Memory().GetReservedMemory(), 8 * kMiB);
    EXPECT_TRUE(SameBytes(ReadBytes(*buffer), Bytes(8 * kMiB, 3)));
    buffer->Resize(32 * kMiB);
    EXPECT_THROW(static_cast<void>(Memory().AllocateGrowable(kUnlimited)), OutOfMemory);
}

TEST_P(Growable, ItsPagesStayWhileAKernelUsesThem) {
    const Stream stream(Backend());
    const auto result = Memory().AllocateBuffer(64, stream);
    for (const bool shrink : {true, false}) {
        auto buffer = Memory().AllocateGrowable(kGiB);
        buffer->Resize(64);
        SetSlowly(tools::KernelArgument::Memory(buffer->Data(stream)), 16, shrink ? 7 : 8,
                  stream.GetNative());
        CopyAsync(*result, *buffer, 64, stream);
        buffer->Resize(8 * kMiB);
        if (shrink) buffer->Resize(0);
        buffer.reset();
        Memory().Trim();
        EXPECT_EQ(ReadWords(*result), Words(16, shrink ? 7 : 8));
    }
}

TEST_P(Growable, OutlivesItsManager) {
    const auto buffer = Memory().AllocateGrowable(kGiB);
    Configure({});
    buffer->Resize(64);
    Fill(*buffer, 64, std::uint8_t{1});
    EXPECT_EQ(ReadBytes(*buffer), Bytes(64, 1));
}

}  // namespace
}  // namespace drv_gpu_lib::test
