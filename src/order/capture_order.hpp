#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/order/device_context.hpp"

namespace drv_gpu_lib::detail {

/// Whether the backend tells enough of its captures to allocate in them.
[[nodiscard]] bool FollowsGraphs(IBackend& backend) noexcept;
/// Empty unless the stream is open, and in a capture that has not failed. A transient handle must
/// be alive.
[[nodiscard]] std::optional<CapturePoint> FindCapturePoint(IBackend& backend, Timeline& stream);
/// Makes `later` wait for `earlier` by edges of their graph. False unless both are capturing it.
[[nodiscard]] bool AddEdges(IBackend& backend, Timeline& earlier, Timeline& later);

/// Which work comes before which in one graph that is being captured. It reads the graph's own
/// edges, so it sees forks and joins that the application makes with its own events. The driver is
/// asked once about each node. Not thread-safe.
class CaptureOrder {
public:
    /// Nodes, by our own numbers. It stands for them and for all that they depend on.
    using Work = std::vector<std::uint32_t>;

    /// The work that one stream has behind it.
    class Branch {
    public:
        [[nodiscard]] const Work& GetWork() const noexcept { return tips_; }
        [[nodiscard]] bool Follows(const Work& work) const noexcept;

    private:
        friend class CaptureOrder;
        [[nodiscard]] bool Has(std::uint32_t node) const noexcept {
            return node < behind_.size() && behind_[node];
        }

        Work tips_;  // sorted
        std::vector<bool> behind_;
    };

    /// The branch of `stream`, brought up to `point`.
    [[nodiscard]] const Branch& Advance(IGraphOrder& graph, const Timeline& stream,
                                        const CapturePoint& point);

private:
    struct GraphNode {
        void* handle = nullptr;
        std::optional<Work> dependencies;
    };

    [[nodiscard]] Work Number(const std::vector<void*>& handles);
    [[nodiscard]] bool Extend(IGraphOrder& graph, Branch& branch, const Work& ends);

    std::vector<GraphNode> nodes_;
    std::unordered_map<void*, std::uint32_t> numbers_;
    std::unordered_map<std::uint64_t, Branch> branches_;  // by the serial of the stream
};

}  // namespace drv_gpu_lib::detail
