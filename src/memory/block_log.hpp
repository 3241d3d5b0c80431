#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "DrvGPU/diagnostics/statistics.hpp"
#include "DrvGPU/diagnostics/trace_writer.hpp"
#include "DrvGPU/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// A live block, as messages name it.
struct BlockFacts {
    const void* pointer = nullptr;
    std::size_t size = 0;
    MemoryType type = MemoryType::Device;
    BlockState owner = BlockState::Raw;
    std::string tag;

    /// "1 KiB of Device memory at 0x7f..., tagged 'weights'".
    [[nodiscard]] std::string Describe() const;
};

/// Follows the blocks that have a tag, or all of them while tracing.
class BlockLog {
public:
    /// `followed` is raised for each block in the log. An empty `trace_path` means no trace.
    BlockLog(const std::string& trace_path, std::atomic<std::size_t>& followed);

    [[nodiscard]] bool IsTracing() const noexcept { return trace_ != nullptr; }

    void Add(const BlockFacts& block, std::uint64_t stream);
    /// Call before the block can be handed out again. Without `stream`, that of the allocation.
    /// Does nothing for a block that is not in the log, or is not `owner`'s to free.
    void Remove(const void* pointer, BlockState owner, const Timeline* stream) noexcept;

    [[nodiscard]] std::string FindTag(const void* pointer);
    /// The most live bytes first.
    [[nodiscard]] std::vector<TagStatistics> GetTags();
    void Reset();

private:
    using Tags = std::map<std::string, UsageStatistics>;

    struct Entry {
        TraceWriter::Row row;
        BlockState owner;
        Tags::iterator tag;
        std::uint64_t trace_id;
    };

    std::shared_ptr<TraceWriter> trace_;
    std::atomic<std::size_t>& followed_;
    std::mutex mutex_;
    std::unordered_map<const void*, Entry> entries_;
    Tags tags_;
};

}  // namespace drv_gpu_lib::detail
