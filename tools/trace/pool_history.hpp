#pragma once

#include <cstddef>
#include <vector>

#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::tools {

inline constexpr std::size_t kMostHistorySlices = 900;
inline constexpr std::size_t kPoolMapCells = 2048;

/// One of a run of equal slices of a trace. It keeps the extremes, so no spike is lost.
struct HistorySlice {
    std::size_t least_live = 0;
    std::size_t most_live = 0;
    std::size_t most_reserved = 0;
};

/// The pool when the most bytes are live.
struct PoolAtPeak {
    std::size_t reserved_bytes = 0;
    /// The size of each stretch of reserved memory that no live block covers, the largest first.
    std::vector<std::size_t> holes;
    /// All reserved memory by address, in equal cells: the share of each that is in use.
    std::vector<double> map;
};

struct PoolHistory {
    std::vector<HistorySlice> by_event;
    /// Empty unless time passes in the trace.
    std::vector<HistorySlice> by_time;
    std::size_t peak_reserved_bytes = 0;
    /// The memory of the device that was simulated: 80 GiB, or four times the peak if that is more.
    std::size_t device_bytes = 0;
    PoolAtPeak peak;
};

/// Plays a trace through a MemoryManager on an AddressBackend, so it needs neither a device nor the
/// memory that the trace asks for. The environment's settings have no effect on it.
[[nodiscard]] PoolHistory SimulatePool(const Trace& trace);

}  // namespace drv_gpu_lib::tools
