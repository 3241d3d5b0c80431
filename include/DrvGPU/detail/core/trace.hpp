#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/route.hpp"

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

/// What a copy reads or writes: each Space, in its order, or a file.
enum class CopySpace : std::uint8_t { Pageable, Pinned, Device, Managed, File };
inline constexpr std::array<CopySpace, 5> kCopySpaces = {
    CopySpace::Pageable, CopySpace::Pinned, CopySpace::Device, CopySpace::Managed, CopySpace::File};

[[nodiscard]] constexpr std::string_view ToString(CopySpace end) noexcept {
    constexpr std::array<std::string_view, 5> kNames = {"pageable", "pinned", "device", "managed",
                                                        "file"};
    return kNames[static_cast<std::size_t>(end)];
}

struct CopyKind {
    Route route = Route::Direct;
    CopySpace from = CopySpace::Device;
    CopySpace to = CopySpace::Device;

    /// Whether it crosses the link between host and device, in that direction.
    [[nodiscard]] bool IsUpload() const noexcept { return IsOnHost(from) && !IsOnHost(to); }
    [[nodiscard]] bool IsDownload() const noexcept { return !IsOnHost(from) && IsOnHost(to); }
    [[nodiscard]] bool operator==(const CopyKind& other) const noexcept {
        return route == other.route && from == other.from && to == other.to;
    }

private:
    [[nodiscard]] static bool IsOnHost(CopySpace end) noexcept {
        return end != CopySpace::Device && end != CopySpace::Managed;
    }
};

/// A number that is 0 is not known.
struct CopyRow {
    CopyKind kind;
    std::size_t bytes = 0;
    std::uint64_t stream = 0;
    std::string_view tag;
    /// For a copy whose time comes later.
    std::uint64_t id = 0;
    std::uint64_t duration_ns = 0;
    std::uint64_t link_bytes_per_s = 0;
};

/// Where allocations, frees and copies are reported. Thread-safe.
class ITrace {
public:
    virtual ~ITrace() = default;

    /// These only note the row, so the caller may hold a lock. It then calls Write.
    [[nodiscard]] virtual TraceMark NoteAllocation(const TraceRow& row) noexcept = 0;
    virtual void NoteFree(const TraceMark& allocation, const TraceRow& row) noexcept = 0;
    virtual void NoteCopy(const CopyRow& row) noexcept = 0;
    /// Gives the duration of the copy with the row's id.
    virtual void NoteCopied(const CopyRow& row) noexcept = 0;

    /// Writes the rows that are due. It may call the error handler.
    virtual void Write() noexcept = 0;
    /// Writes all rows.
    virtual void Flush() noexcept = 0;
};

}  // namespace drv_gpu_lib::detail
