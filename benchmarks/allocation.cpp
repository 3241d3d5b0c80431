#include <filesystem>
#include <set>
#include <vector>

#include "DrvGPU/core/system.hpp"
#include "benchmarks/harness.hpp"
#include "benchmarks/peers.hpp"
#include "tools/workloads/allocation_workloads.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

using BackendPtr = std::shared_ptr<IBackend>;

struct Contender {
    std::string name;
    std::function<AllocatorPtr()> make;
    /// It calls the driver for every request, so the long workloads would take minutes.
    bool slow = false;
    /// It takes the stream of a free into account.
    bool frees_on_streams = true;
};

/// Ours, told of streams only by their native handles.
class BareHandlePool final : public tools::PoolAllocator {
public:
    using PoolAllocator::PoolAllocator;

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return GetManager().Allocate(bytes, StreamRef::FromNative(stream.GetNative()));
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& stream) override {
        GetManager().Free(pointer, StreamRef::FromNative(stream.GetNative()));
    }
};

std::vector<Contender> ListContenders(const BackendPtr& backend) {
    std::vector<Contender> all = {
        {"DrvGPU", [=] { return std::make_unique<tools::PoolAllocator>(*backend); }}};
    if (backend->GetType() != BackendType::CUDA) return all;
#ifdef DRVGPU_CUDA_PEERS
    all.push_back({"cudaMalloc", MakeCudaMalloc, true, false});
    all.push_back({"cudaMallocAsync", MakeCudaMallocAsync});
    all.push_back({"CUB", MakeCub, false, false});
#endif
#ifdef DRVGPU_RMM_PEER
    all.push_back({"RMM-pool", MakeRmmPool});
    all.push_back({"RMM-arena", MakeRmmArena, false, false});
#endif
#ifdef DRVGPU_TORCH_PEER
    all.push_back({"PyTorch", [] { return MakeTorch(false); }, false, false});
    all.push_back({"PyTorch-expandable", [] { return MakeTorch(true); }, false, false});
#endif
    return all;
}

double Ratio(std::size_t a, std::size_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
}

/// The time is for a warm event. The cold time and the footprint come from the same allocators.
Result Replay(IBackend& backend, const Contender& contender, const tools::Trace& trace) {
    tools::Replayer replayer(trace, backend);
    AllocatorPtr allocator;
    const bool once = contender.slow || !backend.IsDivisible(MemoryType::Device);
    const double cold = tools::MedianOf(once ? 1 : 3, [&] {
        allocator.reset();
        double seconds = tools::TimeOnce([&] { allocator = contender.make(); });
        seconds += replayer.Run(*allocator);
        return seconds;
    });
    const auto events = static_cast<double>(trace.events.size());
    if (contender.slow) return {cold / events, {{"cold_ms", cold * 1e3}}};
    const std::size_t runs = once ? 1 : 5;
    const std::size_t cold_hits = allocator->GetCacheHits();
    const double warm = tools::MedianOf(runs, [&] { return replayer.Run(*allocator); });
    Result result{warm / events, {{"cold_ms", cold * 1e3}}};
    if (const std::size_t reserved = allocator->GetPeakReserved(); reserved != 0) {
        result.counters["footprint"] = Ratio(reserved, trace.peak_live_bytes);
    }
    if (cold_hits != 0) {
        result.counters["hit_rate"] =
            Ratio(allocator->GetCacheHits() - cold_hits, runs * trace.blocks.size());
    }
    replayer.Verify(*allocator);
    return result;
}

Result ReplayUnderBudget(IBackend& backend, const tools::Trace& trace, std::size_t percent) {
    MemoryOptions options;
    options.budget[MemoryType::Device] = trace.peak_live_bytes / 100 * percent;
    tools::PoolAllocator pool(backend, options);
    tools::Replayer replayer(trace, backend);
    try {
        const double seconds = replayer.Run(pool);
        return {seconds / static_cast<double>(trace.events.size()),
                {{"completed", 1},
                 {"footprint", Ratio(pool.GetPeakReserved(), trace.peak_live_bytes)}}};
    } catch (const OutOfMemory&) {
        return {0, {{"completed", 0}}};
    }
}

void RegisterTraces(const BackendPtr& backend, const std::vector<Contender>& contenders) {
    std::set<std::filesystem::path> paths;
    const std::string folder =
        detail::GetEnvironment("DRVGPU_TRACE_DIR").value_or(DRVGPU_TRACE_DIR);
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
        if (entry.path().extension() == ".csv") paths.insert(entry.path());
    }
    for (const std::filesystem::path& path : paths) {
        const auto trace = std::make_shared<tools::Trace>(tools::ReadTrace(path.string()));
        if (trace->peak_live_bytes > backend->GetDeviceInfo().total_memory / 4 * 3) continue;
        const std::string name = path.stem().string();
        for (const Contender& contender : contenders) {
            Register(backend, "replay/" + name + "/" + contender.name,
                     [=] { return Replay(*backend, contender, *trace); });
        }
        if (backend->Find<IVirtualMemory>() == nullptr) continue;
        for (const std::size_t percent : {110U, 103U}) {
            Register(backend, "budget/" + name + "/" + std::to_string(percent) + "%/DrvGPU",
                     [=] { return ReplayUnderBudget(*backend, *trace, percent); });
        }
    }
}

/// An OpenCL buffer gets its memory at its first use, so that is a part of the cost.
Result TimeFirstUse(IBackend& backend, tools::Allocator& allocator, std::size_t bytes) {
    const Stream stream(backend);
    IQueue& queue = StreamRef(stream).Resolve(backend)->GetQueue();
    std::uint32_t value = 0;
    const auto use = [&](void* buffer) {
        queue.Fill({Space::Device, buffer, 0}, sizeof value, ++value, sizeof value);
        queue.Finish();
    };
    const double seconds = tools::TimeSteps(kDuration, [&] {
        void* const buffer = allocator.Allocate(bytes, stream);
        use(buffer);
        allocator.Free(buffer, bytes, stream);
    });
    void* const buffer = allocator.Allocate(bytes, stream);
    use(buffer);
    std::uint32_t stored = 0;
    backend.MemcpyDeviceToHost(&stored, buffer, sizeof stored);
    allocator.Free(buffer, bytes, stream);
    if (stored != value) throw DeviceError("the buffer does not hold what was written to it");
    return {seconds};
}

}  // namespace

void RegisterAllocation(const BackendPtr& backend) {
    std::vector<Contender> contenders = ListContenders(backend);
    const auto add = [&](const std::string& workload, const Contender& contender,
                         const auto& time) {
        Register(backend, workload + "/" + contender.name,
                 [=] { return Result{time(*contender.make())}; });
    };
    const bool carved = backend->IsDivisible(MemoryType::Device);
    const Contender bare{"DrvGPU-bare-handle",
                         [=] { return std::make_unique<BareHandlePool>(*backend); }};
    for (const std::size_t bytes : {std::size_t{256}, kMiB, 64 * kMiB}) {
        const auto pair = [=](tools::Allocator& allocator) {
            return tools::TimePair(allocator, *backend, bytes, kDuration);
        };
        for (const Contender& contender : contenders)
            add("pair/" + NameSize(bytes), contender, pair);
        add("pair/" + NameSize(bytes), bare, pair);
#ifdef DRVGPU_HAS_OPENCL
        if (backend->GetType() != BackendType::OPENCL) continue;
        for (const Contender& contender :
             {contenders[0],
              Contender{"clCreateBuffer", [=] { return MakeClCreateBuffer(*backend); }}}) {
            add("first-use/" + NameSize(bytes), contender, [=](tools::Allocator& allocator) {
                return TimeFirstUse(*backend, allocator, bytes).seconds;
            });
        }
#endif
    }
    for (const std::size_t live : {1'000U, 20'000U, 200'000U}) {
        for (const Contender& contender : contenders) {
            // Blocks average 128 KiB. The largest heap only shows how our own cost grows.
            if (live > 1'000 && (contender.slow || !carved)) continue;
            if (live > 20'000 && &contender != contenders.data()) continue;
            if (live * 160 * kKiB > backend->GetDeviceInfo().total_memory) continue;
            add("churn/" + std::to_string(live), contender, [=](tools::Allocator& allocator) {
                return tools::TimeChurn(allocator, *backend, live, kDuration);
            });
        }
    }
    for (const Contender& contender : contenders) {
        add("threads/8", contender, [=](tools::Allocator& allocator) {
            return tools::TimeThreads(allocator, *backend, 8, 2 * kDuration);
        });
    }
    for (const Contender& contender : contenders) {
        if (!contender.frees_on_streams) continue;
        add("producer-consumer", contender, [=](tools::Allocator& allocator) {
            return tools::TimeHandOver(allocator, *backend, kDuration);
        });
    }
    RegisterTraces(backend, contenders);
}

}  // namespace drv_gpu_lib::benchmarks
