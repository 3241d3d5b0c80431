#include "src/diagnostics/table.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/load_trace.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/survey.hpp"
#include "tools/workloads/allocation_workloads.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::cli {
namespace {

struct ReplayResult {
    std::size_t peak_live = 0;
    std::size_t peak_reserved = 0;
    double cold_ns = 0;
    double warm_ns = 0;
    double hit_rate = 0;
    std::optional<double> driver_ns;
};

ReplayResult Play(const ReplayArguments& arguments, const tools::Trace& trace, IBackend& backend) {
    MemoryOptions options;
    options.virtual_memory = !arguments.slabs;
    if (arguments.budget) {
        options.budget[MemoryType::Device] =
            ParseSize(*arguments.budget, backend.GetDeviceInfo().total_memory);
    }
    const double to_ns = 1e9 / static_cast<double>(std::max<std::size_t>(trace.events.size(), 1));
    tools::Replayer replayer(trace, backend);
    ReplayResult result;
    {
        tools::PoolAllocator pool(backend, options);
        const double cold = replayer.Run(pool);
        result.cold_ns = cold * to_ns;
        const PoolStatistics before = pool.GetManager().GetSnapshot().total;
        result.warm_ns =
            tools::MedianOf(cold < 0.5 ? 3 : 1, [&] { return replayer.Run(pool); }) * to_ns;
        const PoolStatistics after = pool.GetManager().GetSnapshot().total;
        result.peak_live = after.peak_bytes;
        result.peak_reserved = after.peak_reserved_bytes;
        result.hit_rate =
            static_cast<double>(after.cache_hits - before.cache_hits) /
            static_cast<double>(std::max<std::size_t>(after.total_count - before.total_count, 1));
    }
    if (arguments.skip_driver) return result;
    try {
        tools::DriverAllocator driver(backend);
        result.driver_ns = replayer.Run(driver) * to_ns;
    } catch (const OutOfMemory& error) {
        std::cerr << "warning: the raw driver did not finish: " << error.what() << '\n';
    }
    return result;
}

}  // namespace

void RunReplay(const ReplayArguments& arguments) {
    const tools::Trace trace = LoadTrace(arguments.file);
    const std::string cpu_notice = arguments.json ? "" : GetCpuNotice(arguments);
    const std::shared_ptr<IBackend> backend = arguments.OpenBackend();
    const ReplayResult result = Play(arguments, trace, *backend);
    const double footprint = static_cast<double>(result.peak_reserved) /
                             static_cast<double>(std::max<std::size_t>(result.peak_live, 1));
    if (arguments.json) {
        Print({{"file", arguments.file},
               {"backend", ToString(backend->GetType())},
               {"device", backend->GetDeviceInfo().name},
               {"is_gpu", backend->GetDeviceInfo().is_gpu},
               {"events", trace.events.size()},
               {"peak_live_bytes", result.peak_live},
               {"peak_reserved_bytes", result.peak_reserved},
               {"footprint", footprint},
               {"recorded", DescribeRecorded(trace)},
               {"ns_per_event", result.warm_ns},
               {"cold_ns_per_event", result.cold_ns},
               {"warm_cache_hit_rate", result.hit_rate},
               {"driver_ns_per_event", result.driver_ns ? Json(*result.driver_ns) : Json()}});
        return;
    }
    detail::Table table({"", "ns an event"});
    table.Add({"pool, warm", FormatNumber(result.warm_ns)});
    table.Add({"pool, cold", FormatNumber(result.cold_ns)});
    if (result.driver_ns) table.Add({"raw driver", FormatNumber(*result.driver_ns)});
    std::cout << arguments.file << " on " << backend->Describe() << '\n'
              << cpu_notice << trace.events.size() << " events; peak "
              << FormatBytes(result.peak_live) << " live, " << FormatBytes(result.peak_reserved)
              << " reserved (" << FormatNumber(footprint) << "x); "
              << FormatNumber(100 * result.hit_rate) << "% of a warm run served by the pool\n"
              << FormatRecorded(trace) << table.Format();
}

}  // namespace drv_gpu_lib::cli
