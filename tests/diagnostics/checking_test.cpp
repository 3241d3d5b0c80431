#include <atomic>
#include <thread>

#include "src/core/protected_ranges.hpp"
#include "src/order/moves.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

using ::testing::AllOf;

class Checking : public DeviceTest {
protected:
    void SetUp() override {
        const ScopedVariable on("DRVGPU_CHECK", "1");
        DeviceTest::SetUp();
    }
};
DRVGPU_RUN_ON_ALL(Checking);

TEST_P(Checking, NamesAKernelsOverrunByOneByteOnEachSide) {
    const ScopedTag tag("histogram");
    for (const MemoryType type : KernelTypes()) {
        for (const auto& [offset, fault] :
             {std::pair{1001, "past the end"}, {-1, "before the start"}}) {
            auto buffer = Memory().AllocateBuffer(1001, type);
            const std::string block = detail::FormatAddress(buffer->Data());
            buffer->Unmap();
            Poke(*buffer, offset);
            buffer.reset();
            EXPECT_THAT(
                Errors().TakeOne(),
                AllOf(HasSubstr(fault), HasSubstr("1001 bytes of " + std::string(ToString(type))),
                      HasSubstr(block), HasSubstr("'histogram'"),
                      HasSubstr("1 byte changed, the first at offset " + std::to_string(offset))));
        }
    }
}

TEST_P(Checking, FindsAnOverrunInALiveBlockOnce) {
    const auto buffer = Memory().AllocateBuffer(8, MemoryType::Host);
    buffer->Data<char>()[9] = 0;
    EXPECT_EQ(Memory().Check(), 1U);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("offset 9"));
    EXPECT_EQ(Memory().Check(), 0U);
}

TEST_P(Checking, NamesAWriteAfterFree) {
    const ScopedTag tag("scratch");
    const Stream stream(Backend());
    void* const block = Memory().Allocate(500, stream);
    Memory().Free(block);
    const auto later = Memory().AllocateBuffer(500);
    Poke(tools::KernelArgument::Memory(block), 123);
    EXPECT_EQ(Memory().Check(), 1U);
    EXPECT_THAT(Errors().TakeOne(), AllOf(HasSubstr("write after free"), HasSubstr("'scratch'"),
                                          HasSubstr("offset 123")));
    Poke(tools::KernelArgument::Memory(block), 7);
    Memory().Synchronize();
    Memory().Trim();
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("offset 7"));
}

TEST_P(Checking, NamesADoubleFreeAndALeak) {
    const ScopedTag tag("index");
    const Stream stream(Backend());
    void* const block = Memory().Allocate(500, stream);
    Memory().Free(block);
    static_cast<void>(Memory().Allocate(700));
    Memory().Free(block);
    EXPECT_THAT(Errors().TakeOne(),
                AllOf(HasSubstr("double free of 500 bytes"), HasSubstr("'index'")));
    Configure({});
    EXPECT_THAT(Errors().TakeOne(), AllOf(HasSubstr("leak: 1 allocation"), HasSubstr("700 bytes"),
                                          HasSubstr("'index'")));
}

TEST_P(Checking, PoisonsNewBlocksAndIsSilentOnACorrectProgram) {
    Memory().SetBudget(16 * kMiB);
    const Stream stream(Backend());
    for (const MemoryType type : KernelTypes()) {
        for (const std::size_t count : {1U, 1001U, 1'500'000U, 1'400'000U, 1'600'000U}) {
            const auto buffer = Memory().AllocateBuffer(count * 4, {type, stream, 0, 8192});
            EXPECT_EQ(Memory().GetCurrentMemoryUsage(), count * 4);
            EXPECT_EQ(Memory().GetAllocationCount(), 1U);
            EXPECT_TRUE(Memory().Owns(buffer->Data()));
            {
                const DeviceAccess access(*buffer);
                Add(*buffer, count, 1, stream.GetNative());
            }
            EXPECT_EQ(ReadWords(*buffer).back(), 0xCDCDCDCE);
        }
    }
    EXPECT_EQ(Memory().Check(), 0U);
    EXPECT_EQ(Memory().GetPeakMemoryUsage(), 6'400'000U);
}

TEST_P(Checking, LeavesADedicatedBlockAtTheStartOfItsAllocation) {
    auto buffer = Memory().AllocateBuffer(1001, {MemoryType::Device, {}, MemoryFlags::Dedicated});
    if (IsOpenCl()) {
        EXPECT_EQ(detail::Locate(&Backend(), {Space::Device, buffer->Data(), 0}).begin, 0U);
    } else {
        // The whole allocation lies from the block's first byte on.
        const std::size_t whole = Memory().GetReservedMemory();
        EXPECT_EQ(detail::FindProtected(buffer->Data<char>() + whole - 1), MemoryType::Device);
    }
    Poke(*buffer, 1001);
    buffer.reset();
    EXPECT_THAT(Errors().TakeOne(), AllOf(HasSubstr("past the end"), HasSubstr("offset 1001")));
}

TEST_P(Checking, LooksAtABlockThatKernelsHaveWithoutTakingItFromThem) {
    // Oclgrind aborts when two threads wait for one kernel.
    const bool alone = Backend().GetDeviceInfo().name.find("Oclgrind") != std::string::npos;
    for (const MemoryType type : KernelTypes()) {
        const auto buffer = Memory().AllocateBuffer(8, type);
        std::atomic<bool> stop{alone};
        std::thread checks([&] {
            while (!stop) EXPECT_EQ(Memory().Check(), 0U);
        });
        Fill(*buffer, 8, std::uint8_t{0});
        for (int i = 0; i < 50; ++i) {
            const DeviceAccess access(*buffer);
            Add(*buffer, 2, 1);
        }
        stop = true;
        checks.join();
        EXPECT_EQ(ReadWords(*buffer), Words(2, 50));

        const DeviceAccess access(*buffer);
        Poke(*buffer, 8);
        EXPECT_EQ(Memory().Check(), 1U);
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("past the end"));
    }
}

TEST_P(Checking, KeepsItsQuarantineAndGuardsOutOfWhatItTells) {
    std::size_t asked = 0;
    MemoryOptions options;
    options.checking = true;
    options.budget[MemoryType::Device] = 32 * kMiB;
    options.on_out_of_memory = [&](const Shortage& shortage) {
        asked = shortage.bytes;
        return false;
    };
    Configure(options);
    Memory().Free(Memory().Allocate(12 * kMiB));
    EXPECT_GT(Memory().GetAvailableMemory(), 30 * kMiB);
    Memory().SetBudget(8 * kMiB);
    EXPECT_LE(Memory().GetReservedMemory(), 8 * kMiB);
    EXPECT_THAT(MessageOf<OutOfMemory>([&] { return Memory().Allocate(10'000'000); }),
                HasSubstr("10000000 bytes"));
    EXPECT_EQ(asked, 10'000'000U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
