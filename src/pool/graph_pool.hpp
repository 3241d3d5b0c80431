#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "src/pool/graph_heap.hpp"
#include "src/pool/own_blocks.hpp"

namespace drv_gpu_lib::detail {

/// The heaps that a pool has for graphs: one for each, or one for all if they are to share memory.
/// See Note [Graph memory]. Thread-safe.
class GraphPool {
public:
    explicit GraphPool(const PoolContext& context) : context_(context), small_(context) {}

    /// A block for `user`, with no stream.
    [[nodiscard]] OwnBlocks::Source Allocate(const CapturingStream& user,
                                             const PoolRequest& request);
    /// Gives back what graphs that have gone left free. Returns the bytes.
    std::size_t Release();

    [[nodiscard]] bool IsEmpty() const noexcept { return count_ == 0; }
    void ForEachChunk(const ChunkVisitor& visit);
    void MeasureIdle(IdleMemory& idle);

private:
    using HeapPtr = std::shared_ptr<GraphHeap>;

    /// With no capture, the shared one.
    [[nodiscard]] HeapPtr GetHeap(std::optional<std::uint64_t> capture);
    [[nodiscard]] std::vector<HeapPtr> ListHeaps();

    const PoolContext& context_;
    SmallGraphBlocks small_;
    std::atomic<std::size_t> count_{0};
    std::mutex mutex_;
    std::map<std::optional<std::uint64_t>, HeapPtr> heaps_;
};

}  // namespace drv_gpu_lib::detail
