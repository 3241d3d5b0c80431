#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/trace/pool_history.hpp"

namespace drv_gpu_lib::tools {

inline constexpr std::size_t kMostBands = 8;

/// A block that no MemoryPool holds is in the manager's pool for its type.
enum class StackBy : std::uint8_t { Tag, Pool };

/// A layer of the chart: its live bytes in each slice, at the moment when the slice has the most.
struct Band {
    /// Empty for the last band of a full stack, which is all the others.
    std::optional<std::string> name;
    std::vector<std::size_t> by_event;
    std::vector<std::size_t> by_time;
};

/// Divides the live bytes of a side. The bands come by falling peak.
[[nodiscard]] std::vector<Band> StackLiveBytes(const Trace& trace, Side side,
                                               const SideHistory& history, StackBy by);

}  // namespace drv_gpu_lib::tools
