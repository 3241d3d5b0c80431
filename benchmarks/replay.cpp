// Recorded programs' allocations, played into each door and each peer.

#include <cstdlib>
#include <filesystem>
#include <set>

#include "benchmarks/contenders.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/allocation_replay.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

double Ratio(std::size_t a, std::size_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
}

/// The time is for a warm event. The cold time and the footprint come from the same allocators.
template <typename Interface>
Result Replay(const Contender<Interface>& contender, const tools::Trace& trace) {
    tools::BasicReplayer<Interface> replayer(trace, contender.streams);
    std::unique_ptr<Interface> allocator;
    const bool unpooled = contender.role == Role::Unpooled;
    const bool once = unpooled || !contender.streams.backend.IsDivisible(MemoryType::Device);
    // When cold, the other doors wait for the same driver calls as the raw one.
    const bool times_cold =
        contender.role != Role::BareHandleDoor && contender.role != Role::OtherDoor;
    const double cold = tools::MedianOf(once || !times_cold ? 1 : 3, [&] {
        allocator.reset();
        const double making = tools::TimeOnce([&] { allocator = contender.make(); });
        return making + replayer.Run(*allocator);
    });
    const auto events = static_cast<double>(trace.events.size());
    Result result{cold / events};
    if (times_cold) result.counters["cold_ms"] = cold * 1e3;
    if (unpooled) return result;

    const std::size_t cold_hits = allocator->GetCacheHits();
    // A fast allocator plays a trace in a millisecond, which is too short to time only five times.
    const tools::Deadline enough(kDuration / 2);
    std::vector<double> warm;
    while (warm.size() < (once ? 1U : 5U) || !enough.HasPassed()) {
        warm.push_back(replayer.Run(*allocator));
    }
    result.seconds = tools::GetMedian(warm) / events;
    if (const std::size_t reserved = allocator->GetPeakReserved(); reserved != 0) {
        result.counters["footprint"] = Ratio(reserved, trace.peak_live_bytes);
    }
    if (cold_hits != 0) {
        result.counters["hit_rate"] =
            Ratio(allocator->GetCacheHits() - cold_hits, warm.size() * trace.blocks.size());
    }
    replayer.Verify(*allocator);
    return result;
}

/// The raw door as it is on a backend without virtual memory.
Contender<tools::Allocator> MakeSlabContender(IBackend& backend) {
    const auto make = [&backend] {
        MemoryOptions options;
        options.virtual_memory = false;
        return std::make_unique<tools::PoolAllocator>(backend, options);
    };
    return {"DrvGPU-slabs", Role::RawDoor, make, backend};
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

std::set<std::filesystem::path> ListTraces() {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment.
    const char* const chosen = std::getenv("DRVGPU_TRACE_DIR");
    const char* const folder = chosen != nullptr && *chosen != '\0' ? chosen : DRVGPU_TRACE_DIR;
    std::set<std::filesystem::path> paths;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
        if (entry.path().extension() == ".csv") paths.insert(entry.path());
    }
    return paths;
}

}  // namespace

void RegisterReplay(const std::shared_ptr<IBackend>& backend, const Contenders& contenders) {
    for (const std::filesystem::path& path : ListTraces()) {
        const auto trace = std::make_shared<tools::Trace>(tools::ReadTrace(path.string()));
        if (trace->peak_live_bytes > backend->GetDeviceInfo().total_memory / 4 * 3) continue;
        const std::string name = path.stem().string();
        contenders.ForEach([&](const auto& one) {
            Register(backend, "replay/" + name + "/" + one.name,
                     [=] { return Replay(one, *trace); });
        });
        if (backend->Find<IVirtualMemory>() == nullptr) continue;
        Register(backend, "replay/" + name + "/DrvGPU-slabs",
                 [=] { return Replay(MakeSlabContender(*backend), *trace); });
        for (const std::size_t percent : {110U, 103U}) {
            Register(backend, "budget/" + name + "/" + std::to_string(percent) + "%/DrvGPU",
                     [=] { return ReplayUnderBudget(*backend, *trace, percent); });
        }
    }
}

}  // namespace drv_gpu_lib::benchmarks
