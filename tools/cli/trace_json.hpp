#pragma once

#include "tools/cli/output.hpp"
#include "tools/trace/pool_history.hpp"

namespace drv_gpu_lib::cli {

struct TraceJson {
    /// The figures, which `report --json` prints.
    Json summary;
    /// What only the page shows.
    Json plots;
};

[[nodiscard]] TraceJson DescribeTrace(const tools::Trace& trace, const tools::PoolHistory& history);

}  // namespace drv_gpu_lib::cli
