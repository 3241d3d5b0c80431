#include "src/order/capture_order.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace drv_gpu_lib::detail {

bool FollowsGraphs(IBackend& backend) noexcept {
    return backend.Find<IGraphOrder>() != nullptr && backend.Find<IGraphCapture>() != nullptr;
}

std::optional<CapturePoint> FindCapturePoint(IBackend& backend, Timeline& stream) {
    if (!stream.CanCapture() || !FollowsGraphs(backend)) return std::nullopt;
    const Timeline::Hold hold = stream.TryHold();
    if (!hold) return std::nullopt;
    return backend.Find<IGraphOrder>()->FindCapturePoint(stream.GetQueue());
}

/// An event would do the same, but AMD's runtimes crash at the end of a capture in which two forked
/// streams have each waited for one of the other.
bool AddEdges(IBackend& backend, Timeline& earlier, Timeline& later) {
    const std::optional<CapturePoint> from = FindCapturePoint(backend, earlier);
    const std::optional<CapturePoint> to = FindCapturePoint(backend, later);
    if (!from || !to || from->capture != to->capture) return false;
    std::vector<void*> missing;
    std::copy_if(from->nodes.begin(), from->nodes.end(), std::back_inserter(missing),
                 [&](void* node) {
                     return std::find(to->nodes.begin(), to->nodes.end(), node) == to->nodes.end();
                 });
    if (!missing.empty()) backend.Find<IGraphOrder>()->AddDependencies(later.GetQueue(), missing);
    return true;
}

bool CaptureOrder::Branch::Follows(const Work& work) const noexcept {
    return std::all_of(work.begin(), work.end(), [&](std::uint32_t node) { return Has(node); });
}

const CaptureOrder::Branch& CaptureOrder::Advance(IGraphOrder& graph, const Timeline& stream,
                                                  const CapturePoint& point) {
    const Work ends = Number(point.nodes);
    Branch& known = branches_[stream.GetSerial()];
    if (ends == known.tips_) return known;

    Branch branch = std::exchange(known, {});  // so that a failure leaves nothing half done
    if (!Extend(graph, branch, ends)) {
        branch = {};
        static_cast<void>(Extend(graph, branch, ends));
    }
    return known = std::move(branch);
}

CaptureOrder::Work CaptureOrder::Number(const std::vector<void*>& handles) {
    Work work;
    work.reserve(handles.size());
    for (void* const handle : handles) {
        auto known = numbers_.find(handle);
        if (known == numbers_.end()) {
            nodes_.push_back({handle, std::nullopt});
            known = numbers_.emplace(handle, static_cast<std::uint32_t>(nodes_.size() - 1)).first;
        }
        work.push_back(known->second);
    }
    std::sort(work.begin(), work.end());
    return work;
}

/// Adds `ends` and what they depend on. False if the branch had work that they do not follow: the
/// application has replaced the stream's dependencies, or its handle is another stream's by now.
bool CaptureOrder::Extend(IGraphOrder& graph, Branch& branch, const Work& ends) {
    const auto contains = [](const Work& sorted, std::uint32_t node) {
        return std::binary_search(sorted.begin(), sorted.end(), node);
    };
    Work tips;
    std::copy_if(ends.begin(), ends.end(), std::back_inserter(tips), [&](std::uint32_t node) {
        return !branch.Has(node) || contains(branch.tips_, node);
    });

    Work depended_on;
    for (Work open = tips; !open.empty();) {
        const std::uint32_t node = open.back();
        open.pop_back();
        if (branch.Has(node)) continue;
        std::optional<Work> earlier = nodes_[node].dependencies;
        if (!earlier) {
            earlier = Number(graph.ListDependencies(nodes_[node].handle));
            nodes_[node].dependencies = earlier;
        }
        branch.behind_.resize(nodes_.size());
        branch.behind_[node] = true;
        open.insert(open.end(), earlier->begin(), earlier->end());
        depended_on.insert(depended_on.end(), earlier->begin(), earlier->end());
    }
    std::sort(depended_on.begin(), depended_on.end());

    const bool continues = std::all_of(
        branch.tips_.begin(), branch.tips_.end(),
        [&](std::uint32_t node) { return contains(tips, node) || contains(depended_on, node); });
    branch.tips_.clear();
    std::set_difference(tips.begin(), tips.end(), depended_on.begin(), depended_on.end(),
                        std::back_inserter(branch.tips_));
    return continues;
}

}  // namespace drv_gpu_lib::detail
