#include "tools/workloads/kernels.hpp"

#include "tests/support/device_test.hpp"
#include "tests/support/test_kernels.hpp"
#include "tools/workloads/copy_workloads.hpp"

namespace drv_gpu_lib::test {
namespace {

class Launcher : public DeviceTest {};

TEST_P(Launcher, LeavesTheHandleOfASharedBufferToBeRecycled) {
    const auto kernels = CompileTestKernels(Backend());
    const Stream own(Backend());
    for (std::size_t round = 0; round < 3; ++round) {
        Memory().Synchronize();  // A block is not reused while its release is pending.
        const auto words = Memory().AllocateBuffer(64, {MemoryType::Shared, own});
        EXPECT_EQ(Memory().GetSnapshot().total.cache_hits, round);
        Fill(*words, 64, std::uint32_t{1});
        {
            const DeviceAccess access(*words);
            kernels->Run("add", {16, own.GetNative()}, {*words, std::size_t{16}, 2U});
        }
        EXPECT_EQ(ReadWords(*words), Words(16, 3));
    }
}

TEST_P(Launcher, DoesNotTakeABufferForTheStreamOfALaunch) {
    if (!CanStall()) GTEST_SKIP() << "no work stays pending here";
    const auto kernels = CompileTestKernels(Backend());
    for (const MemoryType type : KernelTypes()) {
        const Stream stream(Backend());
        const Stream own(Backend());
        const auto words = Memory().AllocateBuffer(64, {type, own});
        words->Unmap();
        kernels->Run("add", {16, stream.GetNative()}, {*words, std::size_t{16}, 2U});
        Stall(stream.GetNative(), 5);
        words->Wait();
        EXPECT_FALSE(stream.IsIdle()) << ToString(type);
        stream.Synchronize();
    }
}

TEST_P(Launcher, GivesTheCompilersLog) {
    EXPECT_THAT(MessageOf<DeviceError>([&] {
                    return tools::Kernels::Compile(Backend(),
                                                   "KERNEL void k() { unheard_of = 1; }");
                }),
                HasSubstr("unheard_of"));
}

INSTANTIATE_TEST_SUITE_P(, Launcher, ::testing::Values("OpenCL", "OpenCLNoSvm", "CUDA", "HIP"),
                         [](const auto& target) { return target.param; });

TEST(Pattern, IsCheckedToTheLastByteByEveryThread) {
    Bytes bytes = MakeBytes((17 * kMiB) + 3);
    auto* const data = reinterpret_cast<std::byte*>(bytes.data());
    tools::WritePattern(data, bytes.size(), 9);
    EXPECT_NO_THROW(tools::CheckPattern(data, bytes.size(), 9));
    for (const std::size_t at : {17 * kMiB, 9 * kMiB, std::size_t{0}}) {
        data[at + 2] ^= std::byte{1};
        EXPECT_THAT(MessageOf<DeviceError>([&] { tools::CheckPattern(data, bytes.size(), 9); }),
                    HasSubstr("at byte " + std::to_string(at) + " "));
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
