#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "DrvGPU/core/memory_kinds.hpp"

namespace drv_gpu_lib::detail {

/// Writes an allocation trace (docs/trace-format.md). Thread-safe.
class TraceWriter {
public:
    struct Row {
        std::size_t bytes = 0;
        /// Any number that tells streams apart; the file gets small ones.
        std::uint64_t stream = 0;
        MemoryType type = MemoryType::Device;
        std::string_view tag;
    };

    /// The process's one writer for `path`, so that several managers fill one file. "%p" in it
    /// becomes the process id. Throws InvalidArgument if the file cannot be written.
    [[nodiscard]] static std::shared_ptr<TraceWriter> Open(const std::string& path);

    virtual ~TraceWriter() = default;

    /// Returns the id for WriteFree. A failure to write is reported once, and ends the trace.
    [[nodiscard]] virtual std::uint64_t WriteAllocation(const Row& row) noexcept = 0;
    virtual void WriteFree(std::uint64_t id, const Row& row) noexcept = 0;
};

}  // namespace drv_gpu_lib::detail
