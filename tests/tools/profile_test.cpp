#include "tools/profile/profile.hpp"

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

using tools::Profiler;
using tools::ProfileScale;

TEST(ProfileScale, FitsTheRoomOrRefusesIt) {
    DeviceInfo device;
    device.is_gpu = true;
    device.max_allocation = 80 * kGiB;
    EXPECT_EQ(ProfileScale::For(device, 40 * kGiB).words, kGiB / 4);
    EXPECT_EQ(ProfileScale::For(device, 200 * kMiB).words, 64 * kMiB / 4);
    EXPECT_THROW(static_cast<void>(ProfileScale::For(device, 31 * kMiB)), Unsupported);
}

TEST(ProfileCheck, NamesTheKernelAndTheWrongResult) {
    const std::string message = MessageOf<DeviceError>(
        [] { Profiler::Check("sweep", {0, 1, 9}, [](std::uint32_t i) { return i; }); });
    EXPECT_EQ(message, "result 2 of the kernel sweep is 9, not 2");
}

class Profile : public DeviceTest {};

// A CPU would otherwise never run the grids that a GPU gets. The units are no power of two, as on
// most GPUs.
TEST_P(Profile, EachCaseIsRightOnTheGridOfAGpu) {
    const ProfileScale scale{1U << 20U, 3, /*is_gpu=*/true};
    std::optional<Profiler> profiler;
    try {
        profiler.emplace(Backend(), scale);
    } catch (const Unsupported& error) {
        GTEST_SKIP() << error.what();
    }
    for (const tools::ProfileGroup& group : tools::ListProfile(scale)) {
        for (const tools::ProfileCase& one : group.cases) {
            SCOPED_TRACE(group.key + " " + one.name);
            EXPECT_GT(group.GetValue(one.run(*profiler)), 0);
        }
    }
}

INSTANTIATE_TEST_SUITE_P(, Profile, ::testing::Values("OpenCL", "CUDA", "HIP"),
                         [](const auto& target) { return target.param; });

}  // namespace
}  // namespace drv_gpu_lib::test
