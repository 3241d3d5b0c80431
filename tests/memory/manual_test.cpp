// The code in the manual that no example has.

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

TEST(Manual, OptionsAndTags) {
    MemoryOptions options;
    options.budget[MemoryType::Device] = ParseSize("1.5 GiB");
    DrvGPU gpu(BackendType::AUTO, 0, options);
    gpu.Initialize();
    MemoryManager& memory = gpu.GetMemoryManager();

    const ScopedTag tag("weights");
    const Buffer<float> weights(memory, 1000);
    const std::string json = ToJson(memory.GetSnapshot());

    EXPECT_LE(memory.GetBudget(), 1536 * kMiB);
    EXPECT_THAT(json, HasSubstr(R"("tag":"weights","live_bytes":4000)"));
}

TEST(Manual, Advisor) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();

    UsageProfile usage;
    usage.bytes = 100 * kMiB;
    usage.host = HostAccess::WritesOnly;
    const Recommendation choice = RecommendMemory(usage, memory);  // choice.reason says why
    const auto buffer = AllocateRecommended(memory, usage.bytes, choice);

    EXPECT_EQ(buffer->GetType(), MemoryType::Unified);
}

}  // namespace
}  // namespace drv_gpu_lib::test
