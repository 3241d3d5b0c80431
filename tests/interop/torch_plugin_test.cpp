#include "python/torch/plugin.hpp"
#include "tests/support/framework_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class TorchAllocator : public FrameworkTest {
protected:
    void TearDown() override {
        plugin_.reset();
        FrameworkTest::TearDown();
    }

    [[nodiscard]] TorchPlugin& Plugin() { return *plugin_; }
    [[nodiscard]] std::size_t CountOpened() const { return opened_.size(); }

private:
    /// Kept for the streams, which outlive the plug-in.
    std::vector<std::shared_ptr<IBackend>> opened_;
    std::unique_ptr<TorchPlugin> plugin_ = std::make_unique<TorchPlugin>(
        [this](int device) { return opened_.emplace_back(Driver().open(device, nullptr)); });
};
DRVGPU_RUN_ON(TorchAllocator, "FakeCUDA");

TEST_P(TorchAllocator, OpensEachDeviceOnceAndGivesEmptyTensorsTheirOwnAddresses) {
    EXPECT_EQ(CountOpened(), 0U);
    void* const first = Plugin().Allocate(0, 1, nullptr);
    void* const second = Plugin().Allocate(0, 1, nullptr);
    EXPECT_NE(first, second);
    EXPECT_EQ(Plugin().GetManager(1).GetBackend().GetDeviceInfo().index, 1);
    EXPECT_EQ(Plugin().GetManager(1).GetAllocationCount(), 2U);
    EXPECT_EQ(CountOpened(), 1U);
    Plugin().Free(first, 1, nullptr);
    Plugin().Free(second, 1, nullptr);
    EXPECT_EQ(Plugin().GetManager(1).GetAllocationCount(), 0U);
}

TEST_P(TorchAllocator, ReusesABlockOnAnotherStreamAfterItsLastKernel) {
    Plugin().GetManager(0).SetBudget(kBlock);
    void* const first = NewStream();
    void* const second = NewStream();
    void* const old = Plugin().Allocate(kBlock, 0, first);
    Write(old, 1, first);
    Plugin().Free(old, 0, first);
    void* const block = Plugin().Allocate(kBlock, 0, second);
    ExpectSafeToUse(block, second);
    Plugin().Free(block, 0, second);
}

TEST_P(TorchAllocator, ReusesABlockAfterEachRecordedStream) {
    Plugin().GetManager(0).SetBudget(kBlock);
    void* const own = NewStream();
    const std::vector<void*> others = {NewStream(), NewStream(), nullptr};
    for (void* const busy : others) {
        void* const old = Plugin().Allocate(kBlock, 0, own);
        for (void* const other : others) Plugin().RecordStream(old, other);
        Write(old, 1, busy);
        Plugin().Free(old, 0, own);
        void* const block = Plugin().Allocate(kBlock, 0, own);
        ExpectSafeToUse(block, own);
        Plugin().Free(block, 0, own);
    }
}

TEST_P(TorchAllocator, StillFollowsABlocksOwnStreamWhenAnotherIsRecorded) {
    Plugin().GetManager(0).SetBudget(kBlock);
    void* const own = NewStream();
    void* const other = NewStream();
    void* const old = Plugin().Allocate(kBlock, 0, own);
    Plugin().RecordStream(old, other);
    Write(old, 1, own);
    Plugin().Free(old, 0, own);
    void* const block = Plugin().Allocate(kBlock, 0, other);
    ExpectSafeToUse(block, other);
    Plugin().Free(block, 0, other);
}

TEST_P(TorchAllocator, ReusesABlockAfterARecordedStreamOfAnotherDevice) {
    Plugin().GetManager(0).SetBudget(kBlock);
    const auto done = Plugin().GetManager(1).AllocateBuffer(4, MemoryType::Shared);
    *done->Data<std::uint32_t>() = 0;
    void* const own = NewStream();
    void* const theirs = NewStream(1);
    void* const old = Plugin().Allocate(kBlock, 0, own);
    Plugin().RecordStream(old, theirs);
    Write(done->Data(), 1, theirs);
    Plugin().Free(old, 0, own);
    void* const block = Plugin().Allocate(kBlock, 0, own);
    Write(block, 2, own);
    Finish(own);
    EXPECT_EQ(*done->Data<std::uint32_t>(), 1U);
    Plugin().Free(block, 0, own);
}

// The double reports any use of a destroyed stream when the test ends.
TEST_P(TorchAllocator, ForgetsARecordedStreamAtTheFreeAndIgnoresMemoryThatIsNotItsOwn) {
    Plugin().GetManager(0).SetBudget(kBlock);
    void* const own = NewStream();
    void* const external = NewStream();
    void* const old = Plugin().Allocate(kBlock, 0, own);
    Plugin().RecordStream(old, external);
    Write(old, 1, external);
    Plugin().Free(old, 0, own);
    Plugin().RecordStream(old, external);
    DestroyStream(external);
    void* const block = Plugin().Allocate(kBlock, 0, own);
    EXPECT_EQ(block, old);
    ExpectSafeToUse(block, own);
    Plugin().Free(block, 0, own);
}

TEST_P(TorchAllocator, TrimsEveryDeviceAndKeepsLiveTensors) {
    void* const stream = NewStream();
    void* const live = Plugin().Allocate(kBlock, 0, stream);
    void* const busy = Plugin().Allocate(8 * kBlock, 0, stream);
    Write(live, 1, stream);
    Write(busy, 2, stream);
    Plugin().Free(busy, 0, stream);
    Plugin().Free(Plugin().Allocate(kBlock, 1, nullptr), 1, nullptr);
    ASSERT_GE(Plugin().GetManager(1).GetReservedMemory(), kBlock);
    Plugin().Trim();
    EXPECT_LT(Plugin().GetManager(0).GetReservedMemory(), 8 * kBlock);
    EXPECT_EQ(Plugin().GetManager(1).GetReservedMemory(), 0U);
    EXPECT_EQ(Read(live), 1U);
    Plugin().Free(live, 0, stream);
    Plugin().Trim();
    EXPECT_EQ(Plugin().GetManager(0).GetReservedMemory(), 0U);
}

TEST_P(TorchAllocator, ThrowsAtExhaustionAndGoesOn) {
    void* const stream = NewStream();
    EXPECT_THROW(Plugin().Allocate(2 * fake::Gpu::kMemory, 0, stream), OutOfMemory);
    Plugin().GetManager(0).SetBudget(kBlock);
    void* const held = Plugin().Allocate(kBlock, 0, stream);
    EXPECT_THAT(MessageOf<OutOfMemory>([&] { Plugin().Allocate(kBlock, 0, stream); }),
                HasSubstr("budget 8 MiB"));
    Plugin().Free(held, 0, stream);
    void* const block = Plugin().Allocate(kBlock, 0, stream);
    ExpectSafeToUse(block, stream);
    Plugin().Free(block, 0, stream);
}

}  // namespace
}  // namespace drv_gpu_lib::test
