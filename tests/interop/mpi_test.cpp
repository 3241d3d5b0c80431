// MpiLoan with a GPU-aware MPI: the stand-in of tests/support/gpu_aware_mpi.

#include "DrvGPU/interop/mpi.hpp"

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class GpuAwareMpi : public DeviceTest {
protected:
    static constexpr std::size_t kWords = 16;
    static constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);

    void ExpectStaged(IMemoryBuffer& buffer) {
        SetSlowly(buffer, kWords, 1);
        {
            const MpiLoan loan(Memory(), buffer, MpiUse::SendAndReceive);
            ASSERT_TRUE(loan.IsStaged());
            auto* const words = static_cast<std::uint32_t*>(loan.Data());
            EXPECT_EQ(Words(words, words + kWords), Words(kWords, 1));
            std::fill_n(words, kWords, 2);
        }
        EXPECT_EQ(ReadWords(buffer), Words(kWords, 2));
    }

    void ExpectLentDirectly(IMemoryBuffer& buffer) {
        SetSlowly(buffer, kWords, 1);
        const MpiLoan loan(Memory(), buffer, MpiUse::Send, {8, 4});
        EXPECT_FALSE(loan.IsStaged());
        EXPECT_EQ(loan.Data(), buffer.Data<char>() + 8);
        EXPECT_TRUE(buffer.IsReady());
    }
};
DRVGPU_RUN_ON(GpuAwareMpi, "FakeCUDA");

TEST_P(GpuAwareMpi, GetsStagingForAPooledBuffer) {
    ASSERT_TRUE(IsGpuAwareMpi(Backend()));
    ExpectStaged(*Memory().AllocateBuffer(kBytes));
}

TEST_P(GpuAwareMpi, GetsStagingForAPooledBufferOfAnotherManager) {
    MemoryManager other(&Backend());
    ExpectStaged(*other.AllocateBuffer(kBytes));
}

TEST_P(GpuAwareMpi, GetsADedicatedBufferOfAnyManagerItself) {
    MemoryManager other(&Backend());
    const AllocationOptions dedicated{MemoryType::Device, {}, MemoryFlags::Dedicated};
    ExpectLentDirectly(*Memory().AllocateBuffer(kBytes, dedicated));
    ExpectLentDirectly(*other.AllocateBuffer(kBytes, dedicated));
}

TEST_P(GpuAwareMpi, MaySendAReadOnlyBufferAndNotReceiveIntoIt) {
    GPUBuffer buffer(&Backend(), kBytes);
    detail::GetStorage(buffer)->MarkReadOnly();
    for (const MpiUse use : {MpiUse::Receive, MpiUse::SendAndReceive}) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { const MpiLoan loan(Memory(), buffer, use); }),
                    HasSubstr("read-only"));
    }
    EXPECT_EQ(MpiLoan(Memory(), buffer, MpiUse::Send).Data(), buffer.Data<char>());
}

TEST_P(GpuAwareMpi, GetsAnUnpooledBufferItself) {
    GPUBuffer buffer(&Backend(), kBytes);
    ExpectLentDirectly(buffer);
}

}  // namespace
}  // namespace drv_gpu_lib::test
