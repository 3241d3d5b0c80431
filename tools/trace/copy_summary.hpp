#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::tools {

struct CopyTally {
    std::size_t count = 0;
    std::size_t bytes = 0;
    /// Of the copies that have a time.
    double timed_bytes = 0;
    double seconds = 0;
    /// Of those that have the link's speed too: their time, and what the link would need.
    double compared_seconds = 0;
    double link_seconds = 0;

    void Add(const TraceCopy& copy) noexcept;
};

/// The copies of one kind.
struct CopyGroup {
    detail::CopyKind kind;
    CopyTally all;
    /// By the greatest power of two in their size.
    std::map<std::size_t, CopyTally> by_size;
    /// The highest among them, or 0.
    std::uint64_t link_bytes_per_s = 0;
};

/// By falling bytes.
[[nodiscard]] std::vector<CopyGroup> GroupCopies(const Trace& trace);

}  // namespace drv_gpu_lib::tools
