#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/core/trace.hpp"

namespace drv_gpu_lib::tools {

inline constexpr std::size_t kLargestTraceFile = 4 * kGiB;
inline constexpr std::size_t kMostTraceEvents = 100'000'000;
/// In use at once: a stream is so from its first event until it only frees blocks of its own.
inline constexpr std::size_t kMostTraceStreams = 4096;

/// Every pickle of protocol 2 or later starts with this byte, and no text does.
inline constexpr int kPickleMark = 0x80;

struct TraceBlock {
    std::size_t bytes = 0;
    std::uint32_t tag = 0;  ///< An index into Trace::tags.
    MemoryType type = MemoryType::Device;
    std::uint32_t pool = 0;  ///< An index into Trace::pools.
};

/// Whose memory a type takes up. SVM and Unified memory count as the device's.
enum class Side : std::uint8_t { Device, Host };
inline constexpr std::array<Side, 2> kSides = {Side::Device, Side::Host};

[[nodiscard]] constexpr Side GetSide(MemoryType type) noexcept {
    return type == MemoryType::Host || type == MemoryType::Shared ? Side::Host : Side::Device;
}
[[nodiscard]] constexpr const char* ToString(Side side) noexcept {
    return side == Side::Host ? "host" : "device";
}

template <typename Value>
struct BySide {
    Value device{};
    Value host{};

    [[nodiscard]] Value& operator[](Side side) noexcept {
        return side == Side::Host ? host : device;
    }
    [[nodiscard]] const Value& operator[](Side side) const noexcept {
        return side == Side::Host ? host : device;
    }
};

/// A duration or a speed that is 0 is not known.
struct TraceCopy {
    std::size_t bytes = 0;
    /// When its call returned.
    std::uint64_t time_ns = 0;
    std::uint64_t duration_ns = 0;
    std::uint64_t link_bytes_per_s = 0;
    std::uint32_t tag = 0;
    detail::CopyKind kind;
};

struct TraceEvent {
    std::uint32_t block = 0;
    /// Numbered from 0 in order of appearance. After the first 64, a stream takes the number of
    /// one that is no longer in use, if there is one.
    std::uint16_t stream = 0;
    bool is_free = false;
};

/// The free of a block from before the recording began, which is no event.
struct EarlierFree {
    std::size_t blocks_before = 0;
    std::size_t bytes = 0;  ///< 0 if its row does not say.
    MemoryType type = MemoryType::Device;
};

/// A checked trace: each block is allocated once, and freed at most once after that.
struct Trace {
    std::vector<TraceBlock> blocks;
    std::vector<TraceEvent> events;
    std::vector<TraceCopy> copies;
    std::vector<EarlierFree> earlier_frees;
    /// For each event, from the first row; empty unless every event has a time.
    std::vector<std::uint64_t> times_ns;
    /// To the last event or copy.
    std::uint64_t duration_ns = 0;
    /// The allocator that made the recording, if the file names it, and the device memory that it
    /// held at each event, if every event says.
    std::string allocator;
    std::vector<std::size_t> reserved_bytes;
    std::vector<std::string> tags{""};
    std::vector<std::string> pools{""};
    /// How many numbers the events have, and how many streams the file names.
    std::size_t streams = 0;
    std::size_t named_streams = 0;
    std::size_t peak_live_bytes = 0;
    /// The event that first reaches the peak.
    std::size_t peak_event = 0;
    std::vector<std::string> warnings;

    [[nodiscard]] std::optional<std::size_t> FindPeakReserved() const {
        if (reserved_bytes.empty()) return std::nullopt;
        return *std::max_element(reserved_bytes.begin(), reserved_bytes.end());
    }
};

/// Reads our trace format or RMM's log (docs/trace-format.md). Anything else, or anything that
/// could mean two things, throws InvalidArgument with "name:line: cause".
[[nodiscard]] Trace ReadTrace(std::istream& input, const std::string& name);
[[nodiscard]] Trace ReadTrace(const std::string& path);

}  // namespace drv_gpu_lib::tools
