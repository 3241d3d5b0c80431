// A captured chain of temporaries: each kernel reads the last one and writes a new one.

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "benchmarks/cuda_graph.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/kernels.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

constexpr std::uint32_t kTemporaries = 1000;

/// Sizes are uniform from `least` to `most`.
Result TimeChain(IBackend& backend, std::size_t least, std::size_t most) {
    std::mt19937_64 random(1);
    std::vector<std::size_t> sizes(kTemporaries);
    std::size_t live_peak = 0;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
        sizes[i] = (least + (random() % (most - least + 1))) / 4 * 4;
        live_peak = std::max(live_peak, sizes[i] + (i == 0 ? 0 : sizes[i - 1]));
    }
    const auto kernels = tools::Kernels::Compile(backend, R"(
        KERNEL void step(GLOBAL u32* out, u64 count, GLOBAL u32* in, u64 in_count) {
            if (GLOBAL_ID < count) out[GLOBAL_ID] = in[GLOBAL_ID < in_count ? GLOBAL_ID : in_count - 1] + 1;
        })");
    const Stream stream(backend);
    auto* const native = stream.GetNative<cudaStream_t>();
    GPUBuffer ends(&backend, 8);
    Fill(ends, 8, std::uint32_t{0});
    auto* const words = ends.Data<std::uint32_t>();
    const auto step = [&](void* out, std::size_t bytes, void* in, std::size_t in_bytes) {
        kernels->Run("step", {bytes / 4, native, 256},
                     {tools::KernelArgument::Memory(out), bytes / 4,
                      tools::KernelArgument::Memory(in), in_bytes / 4});
    };
    const auto chain = [&](auto allocate, auto free) {
        void* last = words;
        std::size_t last_bytes = 4;
        for (const std::size_t bytes : sizes) {
            void* const next = allocate(bytes);
            step(next, bytes, last, last_bytes);
            if (last != words) free(last);
            last = next;
            last_bytes = bytes;
        }
        step(words + 1, 4, static_cast<std::byte*>(last) + last_bytes - 4, 4);
        free(last);
    };

    MemoryManager memory(&backend);
    std::unique_ptr<CudaGraph> ours;
    std::unique_ptr<CudaGraph> theirs;
    const double our_capture = tools::TimeOnce([&] {
        ours = std::make_unique<CudaGraph>(stream, [&] {
            chain([&](std::size_t bytes) { return memory.Allocate(bytes, stream); },
                  [&](void* block) { memory.Free(block, stream); });
        });
        ours->Replay();
    });
    const int device = backend.GetDeviceInfo().index;
    CheckRuntime(cudaDeviceGraphMemTrim(device));
    const double their_capture = tools::TimeOnce([&] {
        theirs = std::make_unique<CudaGraph>(stream, [&] {
            chain(
                [&](std::size_t bytes) {
                    void* block = nullptr;
                    CheckRuntime(cudaMallocAsync(&block, bytes, native));
                    return block;
                },
                [&](void* block) { CheckRuntime(cudaFreeAsync(block, native)); });
        });
        theirs->Replay();
    });
    const std::vector<double> seconds =
        tools::TimeInTurns(4 * kDuration, {[&] { ours->Replay(); }, [&] { theirs->Replay(); }});
    for (const CudaGraph* const graph : {ours.get(), theirs.get()}) {
        Fill(ends, 8, std::uint32_t{0});
        graph->Replay();
        std::uint32_t result = 0;
        Copy(&result, {ends, 4}, 4);
        if (result != kTemporaries + 1) throw DeviceError("the chain gave a wrong result");
    }
    std::uint64_t their_bytes = 0;
    CheckRuntime(
        cudaDeviceGetGraphMemAttribute(device, cudaGraphMemAttrReservedMemCurrent, &their_bytes));
    const auto footprint = [&](std::size_t bytes) {
        return static_cast<double>(bytes) / static_cast<double>(live_peak);
    };
    Result result{seconds[0],
                  {{"footprint", footprint(memory.GetSnapshot().total.peak_reserved_bytes)},
                   {"cold_ms", our_capture * 1e3}}};
    result.AddPeer(
        "cudaMallocAsync",
        {seconds[1], {{"footprint", footprint(their_bytes)}, {"cold_ms", their_capture * 1e3}}});
    return result;
}

}  // namespace

void RegisterGraphs(const std::shared_ptr<IBackend>& backend) {
    for (const auto& sizes :
         {std::pair(kMiB, kMiB), {16 * kMiB, 16 * kMiB}, {4 * kKiB, 8 * kMiB}, {kMiB, 64 * kMiB}}) {
        Register(backend,
                 "graph/chain/" + NameSize(sizes.first) + "-" + NameSize(sizes.second) + "/DrvGPU",
                 [=] { return TimeChain(*backend, sizes.first, sizes.second); });
    }
}

}  // namespace drv_gpu_lib::benchmarks
