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
    /// What the allocator that made the recording had reserved, if the trace says.
    std::size_t most_recorded = 0;
    /// How many events of the trace had passed when the most was live.
    std::size_t events_at_most = 0;
};

/// The pool of one side, or of both, at the event at which the most of its bytes are live.
struct PoolAtPeak {
    std::size_t event = 0;
    std::size_t live_bytes = 0;
    std::size_t reserved_bytes = 0;
    /// The size of each stretch of reserved memory that no live block covers, the largest first.
    std::vector<std::size_t> holes;
    /// All reserved memory by address, in equal cells: the share of each that is in use.
    std::vector<double> map;
};

struct SideHistory {
    /// Both are empty if nothing is ever live, and the second unless time passes in the trace.
    std::vector<HistorySlice> by_event;
    std::vector<HistorySlice> by_time;
    std::size_t peak_reserved_bytes = 0;
    PoolAtPeak peak;
};

struct PoolHistory {
    BySide<SideHistory> sides;
    /// Of both sides together.
    std::size_t peak_reserved_bytes = 0;
    PoolAtPeak peak;
    /// The memory of the device that was simulated: 80 GiB, or four times the peak if that is more.
    std::size_t device_bytes = 0;
};

/// Plays a trace through a MemoryManager on an AddressBackend, so it needs neither a device nor the
/// memory that the trace asks for. The environment's settings have no effect on it.
[[nodiscard]] PoolHistory SimulatePool(const Trace& trace);

}  // namespace drv_gpu_lib::tools
