// Four streams, so that one chunk uploads while another is computed and a third downloads: first by
// hand, and then with RunPipeline.

#include <algorithm>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        constexpr std::size_t kChunk = 1 << 18;
        DrvGPU gpu;
        gpu.Initialize();
        MemoryManager& memory = gpu.GetMemoryManager();
        const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), R"(
            KERNEL void square(GLOBAL float* values, u64 count) {
                if (GLOBAL_ID < count) values[GLOBAL_ID] *= values[GLOBAL_ID];
            })");
        const Buffer<float> values(memory, 16 * kChunk, MemoryType::Shared);
        values.Fill(3);

        std::vector<Stream> streams;
        while (streams.size() < 4) streams.emplace_back(gpu.GetBackend());
        for (std::size_t i = 0; i < 16; ++i) {
            const Stream& stream = streams[i % 4];
            const BufferView<float> part = values.View(i * kChunk, kChunk);
            // Dropped at the end of each turn, and reused by the same stream with no wait.
            const Buffer<float> chunk(memory, kChunk, {MemoryType::Device, stream});
            CopyAsync(chunk, part, part.GetSize(), stream);
            kernels->Run("square", {kChunk, stream.GetNative()}, {*chunk, kChunk});
            CopyAsync(part, chunk, part.GetSize(), stream);
        }

        PipelineOptions options;
        options.record_bytes = sizeof(float);
        const auto square = [&](const PipelineChunk& chunk) {
            kernels->Run("square", {chunk.records, chunk.stream.GetNative()},
                         {chunk.input, chunk.records});
        };
        RunPipeline(memory, values, values, values.GetSize(), square, options);

        const Mapping<float> result = values.Map();
        example::Check(std::count(result.begin(), result.end(), 81.0F) == 16 * kChunk,
                       "every value was squared twice");
        memory.PrintStatistics();
    });
}
