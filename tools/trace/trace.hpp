#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <string>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::tools {

inline constexpr std::size_t kLargestTraceFile = 4 * kGiB;
inline constexpr std::size_t kMostTraceEvents = 100'000'000;
/// In use at once: a stream is so from its first event to its last.
inline constexpr std::size_t kMostTraceStreams = 4096;

struct TraceBlock {
    std::size_t bytes = 0;
    std::uint32_t tag = 0;  ///< An index into Trace::tags.
    MemoryType type = MemoryType::Device;
};

struct TraceEvent {
    std::uint32_t block = 0;
    /// Numbered from 0 in order of appearance. After the first 64, a stream takes the number of
    /// one that is over, if there is one.
    std::uint16_t stream = 0;
    bool is_free = false;
};

/// A checked trace: each block is allocated once, and freed at most once after that.
struct Trace {
    std::vector<TraceBlock> blocks;
    std::vector<TraceEvent> events;
    /// For each event, from the first; empty unless every row has a time.
    std::vector<std::uint64_t> times_ns;
    std::vector<std::string> tags{""};
    /// How many numbers the events have, and how many streams the file names.
    std::size_t streams = 0;
    std::size_t named_streams = 0;
    std::size_t peak_live_bytes = 0;
    /// The event that first reaches the peak.
    std::size_t peak_event = 0;
    std::vector<std::string> warnings;
};

/// Reads our trace format or RMM's log (docs/trace-format.md). Anything else, or anything that
/// could mean two things, throws InvalidArgument with "name:line: cause".
[[nodiscard]] Trace ReadTrace(std::istream& input, const std::string& name);
[[nodiscard]] Trace ReadTrace(const std::string& path);

}  // namespace drv_gpu_lib::tools
