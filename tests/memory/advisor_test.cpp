#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/test_kernels.hpp"

namespace drv_gpu_lib::test {
namespace {

DeviceConditions DiscreteGpu() {
    DeviceConditions conditions;
    conditions.device.memory_types.assign(kMemoryTypes.begin(), kMemoryTypes.end());
    conditions.device.sharing.fine_grain = true;
    conditions.device.portable_pinned = true;
    conditions.free_bytes = 8 * kGiB;
    return conditions;
}

std::pair<MemoryType, Delivery> Choice(const UsageProfile& usage,
                                       const DeviceConditions& conditions = DiscreteGpu()) {
    const Recommendation choice = RecommendMemory(usage, conditions);
    EXPECT_THAT(choice.reason, ::testing::MatchesRegex("[A-Z][^.]+\\."));
    return {choice.type, choice.delivery};
}

TEST(Advisor, FollowsTheUse) {
    using std::pair;
    constexpr AccessPattern kInOrder = AccessPattern::Sequential;
    EXPECT_EQ(Choice({64, kInOrder, HostAccess::Never}),
              pair(MemoryType::Device, Delivery::InPlace));
    EXPECT_EQ(Choice({64}), pair(MemoryType::Unified, Delivery::KeepOnHost));
    EXPECT_EQ(Choice({64, kInOrder, HostAccess::Reads, 1, true}),
              pair(MemoryType::Device, Delivery::PinnedCopies));
    EXPECT_EQ(Choice({kGiB}), pair(MemoryType::Device, Delivery::PinnedCopies));
    EXPECT_EQ(Choice({kGiB, AccessPattern::Sparse}), pair(MemoryType::Shared, Delivery::InPlace));
    EXPECT_EQ(Choice({kGiB, AccessPattern::Sparse, HostAccess::Reads, 100}).first,
              MemoryType::Device);
    EXPECT_EQ(RecommendMemory({9 * kGiB}, DiscreteGpu()).flags, MemoryFlags::Mapped);
    EXPECT_EQ(Choice({9 * kGiB, AccessPattern::Random, HostAccess::Never, 5}).first,
              MemoryType::Unified);
    EXPECT_EQ(
        RecommendMemory({kGiB, kInOrder, HostAccess::Reads, 1, false, 2}, DiscreteGpu()).host_flags,
        MemoryFlags::Portable);
    EXPECT_THROW(Choice({64, kInOrder, HostAccess::Reads, 0}), InvalidArgument);
}

TEST(Advisor, FollowsTheDevice) {
    DeviceConditions conditions = DiscreteGpu();
    const UsageProfile uploads{kGiB, AccessPattern::Sequential, HostAccess::WritesOnly};
    EXPECT_EQ(RecommendMemory(uploads, conditions).host_flags, 0U);
    conditions.write_combined_is_faster = true;
    EXPECT_EQ(RecommendMemory(uploads, conditions).host_flags, MemoryFlags::WriteCombined);
    EXPECT_EQ(RecommendMemory({kGiB}, conditions).host_flags, 0U);
    conditions.device.sharing.fine_grain = false;
    EXPECT_EQ(Choice({64}, conditions), std::pair(MemoryType::Shared, Delivery::InPlace));
    conditions.device.integrated = true;
    EXPECT_EQ(Choice({kGiB}, conditions).first, MemoryType::Unified);
    EXPECT_EQ(Choice({9 * kGiB, AccessPattern::Sequential, HostAccess::Never}, conditions).first,
              MemoryType::Unified);
    conditions.device.memory_types.resize(3);
    EXPECT_EQ(Choice({kGiB}, conditions).first, MemoryType::Shared);
}

class Recommendations : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Recommendations);

TEST_P(Recommendations, CanAlwaysBeFollowed) {
    SetBudget(4 * kMiB);
    for (const std::size_t bytes : {std::size_t{64}, kMiB, 8 * kMiB}) {
        const UsageProfile usage{bytes, AccessPattern::Sequential, HostAccess::WritesOnly, 1, false,
                                 2};
        const Recommendation choice = RecommendMemory(usage, Memory());
        const auto buffer = AllocateRecommended(Memory(), bytes, choice);
        const auto host = Memory().AllocateBuffer(64, {MemoryType::Shared, {}, choice.host_flags});
        Fill(*host, 64, std::uint32_t{1});
        Copy(*buffer, *host, 64);
        {
            const DeviceAccess access(*buffer);
            Add(*buffer, 16, 1);
        }
        EXPECT_EQ(ReadWords(*buffer)[15], 2U);
    }
}

TEST(SeveralDevices, ShareTheirPinnedMemoryAndAreRankedByFreeMemory) {
    const std::size_t count = ProbeBackend(BackendType::OPENCL).devices.size();
    std::vector<DrvGPU> devices;
    if (count != 0) devices = OpenAllDevices(BackendType::OPENCL);
    ASSERT_EQ(devices.size(), count);
    // GPUs come first, so the last two are PoCL's.
    if (count < 2 || devices[count - 1].GetBackend().GetNativeContext() !=
                         devices[count - 2].GetBackend().GetNativeContext()) {
        ASSERT_FALSE(count != 0 && detail::GetEnvironment("POCL_DEVICES") &&
                     detail::GetEnvironment("CI"));
        GTEST_SKIP() << "it needs two devices of one platform: POCL_DEVICES=\"pthread pthread\"";
    }
    devices.erase(devices.begin(), devices.end() - 2);
    const AllocationOptions portable{
        MemoryType::Shared, {}, MemoryFlags::Portable | MemoryFlags::Zeroed};
    const Buffer<std::uint32_t> words(devices[0].GetMemoryManager(), 64, portable);
    for (const DrvGPU& device : devices) {
        const Stream stream(device.GetBackend());
        const auto kernels = CompileTestKernels(device.GetBackend());
        const DeviceAccess access(*words, stream);
        kernels->Run("add", {64, stream.GetNative()}, {*words, std::size_t{64}, 5U});
    }
    EXPECT_EQ(words.ToVector(), Words(64, 10));
    EXPECT_EQ(devices[1].GetMemoryManager().GetAllocationCount(), 0U);

    for (const std::size_t fuller : {0U, 1U}) {
        const auto ballast = devices[fuller].GetMemoryManager().AllocateBuffer(8 * kMiB);
        EXPECT_EQ(&PickMostFreeMemory(devices), &devices[1 - fuller]);
    }
    const auto alone = CreateBackend(BackendType::OPENCL, devices[1].GetDeviceInfo().index);
    EXPECT_THAT(MessageOf<Unsupported>(
                    [&] { return MemoryManager(alone.get()).AllocateBuffer(8, portable); }),
                HasSubstr("OpenAllDevices"));
}

}  // namespace
}  // namespace drv_gpu_lib::test
