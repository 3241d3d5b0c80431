#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class RawBackend : public DeviceTest {};
DRVGPU_RUN_ON_ALL(RawBackend);

TEST_P(RawBackend, DescribesItsDevice) {
    const DeviceInfo& info = Backend().GetDeviceInfo();
    EXPECT_NE(info.name, "");
    EXPECT_GE(info.total_memory, info.max_allocation);
    EXPECT_GT(info.max_allocation, 0U);
    EXPECT_GT(info.compute_units, 0U);
    EXPECT_TRUE(Has(MemoryType::Device) && Has(MemoryType::Host) && Has(MemoryType::Shared));
    EXPECT_LE(Backend().GetFreeMemory().value_or(0), info.total_memory);
    EXPECT_NE(Backend().GetNativeContext(), nullptr);
}

TEST_P(RawBackend, CopiesUpAcrossAndDown) {
    const Bytes data = MakeBytes(10'001);
    void* const first = Backend().Allocate(data.size());
    void* const second = Backend().Allocate(data.size(), MemoryFlags::Zeroed);
    Bytes back(data.size(), 1);
    Backend().MemcpyDeviceToHost(back.data(), second, back.size());
    EXPECT_TRUE(SameBytes(back, Bytes(data.size())));
    Backend().MemcpyHostToDevice(first, data.data(), data.size());
    Backend().MemcpyDeviceToDevice(second, first, data.size());
    Backend().MemcpyDeviceToDevice(second, second, data.size());
    Backend().MemcpyDeviceToHost(back.data(), second, back.size());
    EXPECT_TRUE(SameBytes(back, data));
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    Backend().Free(first);
    Backend().Free(second);
}

TEST_P(RawBackend, TakesNothingAsNothingAndRefusesNonsense) {
    EXPECT_EQ(Backend().Allocate(0), nullptr);
    Backend().Free(nullptr);
    Backend().MemcpyHostToDevice(nullptr, nullptr, 0);
    int value = 0;
    EXPECT_THROW(Backend().MemcpyHostToDevice(nullptr, &value, sizeof value), InvalidArgument);
    EXPECT_THROW(Backend().MemcpyDeviceToHost(&value, nullptr, sizeof value), InvalidArgument);
    EXPECT_THROW(static_cast<void>(Backend().Allocate(8, 1U << 30U)), InvalidArgument);
    EXPECT_THROW(static_cast<void>(Backend().Allocate(SIZE_MAX - 3)), OutOfMemory);
    EXPECT_THROW(static_cast<void>(Backend().Allocate(std::size_t{1} << 50U)), OutOfMemory);
}

TEST_P(RawBackend, FreeRefusesWhatIsNotItsOwn) {
    void* const pooled = Memory().Allocate(1024);
    GPUBuffer buffer(&Backend(), 1024);
    for (void* const pointer : {pooled, buffer.Data()}) {
        Backend().Free(pointer);
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("belongs to a MemoryManager, a buffer"));
    }
    int local = 0;
    Backend().Free(&local);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("not the start of a live allocation"));
    Backend().MemcpyHostToDevice(pooled, &local, sizeof local);
    Memory().Free(pooled);
}

TEST_P(RawBackend, StreamsWaitForEachOthersEvents) {
    const Stream first(Backend(), {/*timing=*/true});
    const Stream second(Backend());
    GPUBuffer words(&Backend(), 64);
    const Event start = first.Record();
    SetSlowly(words, 16, 5, first.GetNative());
    const Event done = first.Record();
    second.WaitFor(done);
    Add(words, 16, 2, second.GetNative());
    while (!second.IsIdle()) {
    }
    EXPECT_TRUE(done.IsReady());
    EXPECT_EQ(ReadWords(words), Words(16, 7));
    EXPECT_GE(done.GetSecondsSince(start), CanStall() ? 1e-3 : 0.0);
    if (!IsOpenCl()) {
        EXPECT_GT(done.GetSecondsSince(start), 0.0);
    }
    EXPECT_THROW(static_cast<void>(second.Record().GetSecondsSince(start)), InvalidArgument);
    EXPECT_TRUE(Event().IsReady());
}

TEST_P(RawBackend, SynchronizeCoversEveryStream) {
    const Stream stream(Backend());
    GPUBuffer words(&Backend(), 64);
    SetSlowly(words, 16, 5, stream.GetNative());
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(words), Words(16, 5));
}

TEST_P(RawBackend, SynchronizeCoversAStreamThatHasGone) {
    GPUBuffer words(&Backend(), 64);
    {
        const Stream stream(Backend());
        SetSlowly(words, 16, 5, stream.GetNative());
    }
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(words), Words(16, 5));
}

}  // namespace
}  // namespace drv_gpu_lib::test
