// What the pool gives back unasked, and what it asks of the driver.

#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"

namespace drv_gpu_lib::test {
namespace {

class IdleDeviceMemory : public DeviceTest {
protected:
    void UseAndSynchronize() {
        Memory().Free(Memory().Allocate(Backend().GetDeviceInfo().total_memory / 10 * 7));
        Memory().Synchronize();
    }
};
INSTANTIATE_TEST_SUITE_P(, IdleDeviceMemory, ::testing::Values("CUDA", "FakeCUDA"),
                         [](const auto& target) { return target.param; });

TEST_P(IdleDeviceMemory, IsThereForOtherLibrariesAfterSynchronize) {
    for (int round = 0; round < 4; ++round) UseAndSynchronize();
    Memory().Trim();  // which ends what was learnt of that loop
    Memory().Reserve(kMiB);
    UseAndSynchronize();
    EXPECT_NO_THROW(Backend().Free(Backend().Allocate(Backend().GetDeviceInfo().total_memory / 2)));
}

TEST_P(IdleDeviceMemory, ThatWasReservedStays) {
    const std::size_t quarter = Backend().GetDeviceInfo().total_memory / 4;
    Memory().Reserve(quarter);
    UseAndSynchronize();
    EXPECT_GE(Memory().GetReservedMemory(), quarter);
    EXPECT_LT(Memory().GetReservedMemory(), 2 * quarter);
}

TEST_P(IdleDeviceMemory, StaysWithALoopThatComesStraightBackForIt) {
    // The scheduler may hold the thread up between two rounds, but not between all of them.
    for (int round = 0; round < 8; ++round) UseAndSynchronize();
    const std::size_t hits = Memory().GetSnapshot().total.cache_hits;
    for (int round = 0; round < 20; ++round) UseAndSynchronize();
    EXPECT_EQ(Memory().GetSnapshot().total.cache_hits, hits + 20);
}

class CudaPages : public DeviceTest {
protected:
    void TearDown() override {
        if (!IsSkipped()) Gpu().Configure({});
        DeviceTest::TearDown();
    }
    [[nodiscard]] static fake::Gpu& Gpu() { return fake::FindCuda()->gpu; }
};
DRVGPU_RUN_ON(CudaPages, "FakeCUDA");

TEST_P(CudaPages, CanServeRdmaUnlessTheDriverRefusesThat) {
    for (const bool refuses : {false, true}) {
        fake::Settings settings;
        settings.refuses_rdma_pages = refuses;
        Gpu().Configure(settings);
        Configure({});
        const std::size_t before = Gpu().GetRdmaCount();
        EXPECT_NO_THROW(Memory().Free(Memory().Allocate(kMiB)));
        EXPECT_EQ(Gpu().GetRdmaCount() > before, !refuses);
    }
}

TEST_P(CudaPages, OfAnIntegratedGpuAreAskedForWhateverItSaysIsFree) {
    fake::Settings settings;
    settings.integrated = true;
    settings.claimed_free = 100 * kMiB;
    Gpu().Configure(settings);
    const DrvGPU gpu(fake::FindCuda()->open(0, nullptr));
    MemoryPool pool(gpu.GetMemoryManager());
    const auto buffer = pool.AllocateBuffer(kGiB);
    pool.Suspend(SuspendMode::Discard);
    EXPECT_NO_THROW(pool.Resume());
}

}  // namespace
}  // namespace drv_gpu_lib::test
