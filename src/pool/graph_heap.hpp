#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "src/order/capture_order.hpp"
#include "src/pool/small_graph_blocks.hpp"

namespace drv_gpu_lib::detail {

/// A stream, and where it stands in a capture.
struct CapturingStream {
    Timeline& stream;
    CapturePoint point;
};

/// The Device memory of one graph, or of all the graphs that share memory. Thread-safe.
///
/// Note [Graph memory]
/// A replay uses every block that its capture was given, so nothing else may have these addresses
/// while a graph lives. Within the capture a freed block carries the graph's nodes that came before
/// its free, and serves a stream that has all of those behind it. Graphs that share a heap never
/// run at once, so the next capture may use every free block, and all marks are dropped. The heap
/// never serves an earlier capture again, since that one's marks are gone.
class GraphHeap {
public:
    /// With a `capture`, it serves only that one.
    GraphHeap(const PoolContext& context, SmallGraphBlocks& small,
              std::optional<std::uint64_t> capture)
        : context_(context),
          small_(small),
          shared_(!capture),
          source_(context, kMinAlignment),
          capture_(capture) {}

    /// Keeps the pages until RemoveGraph. False if it does so already.
    [[nodiscard]] bool AddGraph(std::uint64_t capture);
    void RemoveGraph(std::uint64_t capture) noexcept;
    /// The capture that it serves.
    [[nodiscard]] std::optional<std::uint64_t> GetCapture();

    /// Nothing if it serves another capture.
    [[nodiscard]] std::optional<Range> Take(const CapturingStream& user,
                                            const PoolRequest& request);
    /// For a block whose last uses are captured on these streams. False, with nothing changed,
    /// unless they are all in the capture that it serves.
    [[nodiscard]] bool Return(const Range& range, const std::vector<CapturingStream>& users);
    /// The pages stay until `fences` are reached, even if no graph is left.
    void KeepUntil(const FenceSet& fences);
    /// For a block whose uses outside graphs are over. The capture `freed_in` must not get it.
    void ReturnForLater(const Range& range, std::optional<std::uint64_t> freed_in);

    /// Gives back the free chunks that were added after every live graph. Returns their bytes.
    std::size_t Release();
    [[nodiscard]] bool IsEmpty();
    void ForEachChunk(const ChunkVisitor& visit);
    void MeasureIdle(IdleMemory& idle);

private:
    /// Free bytes that the capture has used. With no `work`, no stream of it may use them again.
    struct Mark {
        std::uintptr_t end = 0;
        std::shared_ptr<const CaptureOrder::Work> work;
    };
    using Marks = std::map<std::uintptr_t, Mark>;
    struct Found {
        NodeId hole = 0;
        std::uintptr_t address = 0;
    };
    class UsableHoles;

    // These need the mutex.
    /// Whether the capture that it serves, or the graph of that, still lives.
    [[nodiscard]] bool IsServing() const noexcept;
    [[nodiscard]] const CaptureOrder::Branch& Locate(const CapturingStream& user);
    [[nodiscard]] Found Grow(const UsableHoles& holes, Zone zone, std::size_t bytes);
    [[nodiscard]] Range TakeSmallRoom(std::size_t bytes);
    [[nodiscard]] Range TakeLargeRoom(const UsableHoles& holes, std::size_t bytes);
    [[nodiscard]] bool IsBoundary(std::uintptr_t address) const;
    NodeId AddFree(const Range& range);
    void AddMarked(const Range& range, std::shared_ptr<const CaptureOrder::Work> work);
    [[nodiscard]] Marks::iterator SplitMark(std::uintptr_t address);

    const PoolContext& context_;
    SmallGraphBlocks& small_;
    const bool shared_;

    std::mutex mutex_;
    ChunkSource source_;
    Heap free_{Fit::Best};
    std::size_t held_bytes_ = 0;
    std::size_t small_bytes_ = 0;
    std::size_t large_runs_ = 0;
    /// For each live graph, how often the heap had grown when it was last used in that capture.
    std::map<std::uint64_t, std::size_t> graphs_;
    FenceSet other_uses_;
    std::optional<std::uint64_t> capture_;
    CaptureOrder order_;
    Marks marks_;
};

}  // namespace drv_gpu_lib::detail
