#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "DrvGPU/detail/order/capture.hpp"
#include "src/order/stream_list.hpp"

namespace drv_gpu_lib::detail {

/// Whether a wait for the whole context would break a capture that we can see.
[[nodiscard]] bool IsAnyCapturing(const std::vector<Fence>& streams);
/// Whether one that we may not ask could be capturing: it is borrowed, or it was capturing when it
/// was last named.
[[nodiscard]] bool MayAnyCaptureUnseen(const std::vector<Fence>& streams);

/// What graphs keep alive. Thread-safe.
class GraphHolds {
public:
    /// From IGraphCapture::WatchGraph.
    using Graph = std::shared_ptr<const std::atomic<bool>>;
    using Holds = std::map<Graph, std::set<std::shared_ptr<void>>>;

    /// True now and then, when there are so many graphs that the caller should TakeEnded.
    [[nodiscard]] bool Add(const Graph& graph, std::shared_ptr<void> object);
    [[nodiscard]] bool IsEmpty() const noexcept { return count_ == 0; }
    /// The holds of the graphs that have gone.
    [[nodiscard]] Holds TakeEnded() noexcept;

private:
    std::mutex mutex_;
    Holds holds_;
    std::atomic<std::size_t> count_{0};
    std::size_t count_after_sweep_ = 0;
};

/// A driver that cannot say when a graph has gone leaves only one safe answer: never.
[[nodiscard]] GraphHolds::Graph GetEndlessGraph() noexcept;

}  // namespace drv_gpu_lib::detail
