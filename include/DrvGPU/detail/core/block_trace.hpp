#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "DrvGPU/core/memory_kinds.hpp"

namespace drv_gpu_lib::detail {

struct TraceRow {
    std::size_t bytes = 0;
    /// Any number that tells streams apart.
    std::uint64_t stream = 0;
    MemoryType type = MemoryType::Device;
    std::string_view tag;
    std::string_view pool;
};

/// What the row of a free must know about that of its allocation.
struct TraceMark {
    std::uint64_t id = 0;
    std::uint64_t time_ns = 0;
};

/// Where a pool reports its allocations and frees. Thread-safe.
class IBlockTrace {
public:
    virtual ~IBlockTrace() = default;

    /// These two only note the row, so the caller may hold a lock. It then calls Write.
    [[nodiscard]] virtual TraceMark NoteAllocation(const TraceRow& row) noexcept = 0;
    virtual void NoteFree(const TraceMark& allocation, const TraceRow& row) noexcept = 0;

    /// Writes the rows that are due. It may call the error handler.
    virtual void Write() noexcept = 0;
    /// Writes all rows.
    virtual void Flush() noexcept = 0;
};

}  // namespace drv_gpu_lib::detail
