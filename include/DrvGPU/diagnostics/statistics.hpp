#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

/// A value for each memory type.
template <typename T>
struct ByType {
    std::array<T, kMemoryTypes.size()> values{};

    [[nodiscard]] T& operator[](MemoryType type) { return values.at(detail::IndexOf(type)); }
    [[nodiscard]] const T& operator[](MemoryType type) const {
        return values.at(detail::IndexOf(type));
    }
};

/// Bytes as callers asked for them. Totals and peaks run from the last reset.
struct UsageStatistics {
    std::size_t live_bytes = 0;
    std::size_t live_count = 0;
    std::size_t peak_bytes = 0;
    std::size_t total_bytes = 0;
    std::size_t total_count = 0;
};

struct PoolStatistics : UsageStatistics {
    /// Held from the driver, in use or not.
    std::size_t reserved_bytes = 0;
    std::size_t peak_reserved_bytes = 0;
    std::size_t budget = kUnlimited;
    /// Reserved and ready for reuse.
    std::size_t free_bytes = 0;
    std::size_t largest_free_block = 0;
    /// Freed, and waiting for work on a stream.
    std::size_t pending_bytes = 0;
    /// Allocations that needed no memory from the driver.
    std::size_t cache_hits = 0;
    /// Reserved and not live, but kept for the replays of graphs.
    std::size_t graph_bytes = 0;

    /// The share of the free bytes that is not in the largest free block, from 0 to 1.
    [[nodiscard]] double GetFragmentation() const noexcept {
        if (free_bytes == 0) return 0;
        return 1 - (static_cast<double>(largest_free_block) / static_cast<double>(free_bytes));
    }
};

struct TagStatistics : UsageStatistics {
    std::string tag;
    /// What the pipelines of this tag have uploaded and downloaded.
    std::size_t copied_bytes = 0;
};

/// One MemoryPool. The manager's own figures include it.
struct PrivatePoolStatistics : UsageStatistics {
    std::string name;
    /// Device memory that is held from the driver.
    std::size_t reserved_bytes = 0;
    std::size_t peak_reserved_bytes = 0;
    /// Memory of the other types that is held, with what Suspend keeps on the host.
    std::size_t host_bytes = 0;
    /// The Device memory that Resume needs.
    std::size_t suspended_bytes = 0;
    std::optional<SuspendMode> suspended{};
};

struct CopiedBytes {
    std::string route;
    std::size_t bytes = 0;
};

/// A snapshot of a MemoryManager.
struct MemoryStatistics {
    std::string device;
    PoolStatistics total;
    ByType<PoolStatistics> types;
    /// Tagged allocations, the most live bytes first.
    std::vector<TagStatistics> tags;
    /// What was copied on the backend since it was opened, by any manager or buffer.
    std::vector<CopiedBytes> copies;
    std::size_t staging_bytes = 0;
    /// Each MemoryPool, for as long as it or any of its memory lives.
    std::vector<PrivatePoolStatistics> pools{};
};

/// A table for people.
[[nodiscard]] DRVGPU_API std::string ToString(const MemoryStatistics& statistics);
/// One JSON object, with the fields named as above. An unlimited budget is null.
[[nodiscard]] DRVGPU_API std::string ToJson(const MemoryStatistics& statistics);

namespace detail {

/// Writes to std::cout, which spares every user of the headers <iostream>.
DRVGPU_API void PrintText(const std::string& text);

}  // namespace detail
}  // namespace drv_gpu_lib
