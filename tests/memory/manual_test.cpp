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

TEST(Manual, Frames) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    const std::vector<std::vector<float>> frames = {{1, 2}, {3}};
    std::vector<std::vector<float>> results;
    const auto kernel = [](const PipelineChunk& /*chunk*/) {};
    const auto sink = [&](const void* data, std::size_t bytes) {
        const auto* const first = static_cast<const float*>(data);
        results.emplace_back(first, first + (bytes / sizeof(float)));
    };

    PipelineOptions options;
    options.record_bytes = sizeof(float);
    options.chunk_bytes = kMiB;  // the largest frame
    FramePipeline pipeline(memory, kernel, sink, options);
    for (const std::vector<float>& frame : frames) {
        pipeline.PushFrame(frame.data(), frame.size() * sizeof(float));
        while (pipeline.GetChunksInFlight() != 0)
            pipeline.Poll();  // or do other work between polls
    }
    const double seconds = pipeline.GetStatistics().latency.p99;

    EXPECT_EQ(results, frames);
    EXPECT_GT(seconds, 0);
}

TEST(Manual, Slices) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    const std::array<Stream, 2> streams = {Stream(gpu.GetBackend()), Stream(gpu.GetBackend())};

    const auto ring = memory.AllocateBuffer(streams.size() * kMiB);
    std::vector<std::shared_ptr<IMemoryBuffer>> slots(streams.size());
    for (std::size_t i = 0; i < streams.size(); ++i) {
        slots[i] = MakeSlice(*ring, {i * kMiB, kMiB}, streams[i]);
    }

    EXPECT_EQ(slots.at(1)->Data(), ring->Data<std::byte>() + kMiB);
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
