#pragma once

#include <string>
#include <vector>

#include "tools/trace/pool_history.hpp"

namespace drv_gpu_lib::tools {

/// Something that the traced program should change.
struct Finding {
    /// "growth", "reserved", "pageable" or "small_copies".
    std::string kind;
    std::string title;
    std::string evidence;
    std::string fix;
};

/// Those about memory come first, and then those about copies, by the time that is at stake.
/// docs/diagnostics.md gives the thresholds.
[[nodiscard]] std::vector<Finding> ListFindings(const Trace& trace, const PoolHistory& history);

}  // namespace drv_gpu_lib::tools
