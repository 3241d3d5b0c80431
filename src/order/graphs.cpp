#include "src/order/graphs.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {
namespace {

const char* Explain(Uncapturable operation) noexcept {
    switch (operation) {
        case Uncapturable::Allocation:
            return "this memory cannot be allocated on a stream that is capturing a graph: use a "
                   "MemoryManager on CUDA or HIP, or allocate before the capture";
        case Uncapturable::Zeroing:
            return "zeroing memory on the default stream would break a graph capture";
        case Uncapturable::Wait:
            return "waiting for this stream would break a graph capture";
        case Uncapturable::DeviceWait:
            return "waiting for the whole device would break a graph capture";
        case Uncapturable::BlockingCopy:
            return "a blocking copy would break a graph capture";
        case Uncapturable::PageableCopy:
            return "only asynchronous copies of device and pinned memory can run in a graph "
                   "capture";
        case Uncapturable::OverlappingCopy:
            return "a copy between overlapping ranges cannot be captured in a graph";
        case Uncapturable::OwnStream:
            return "a stream that is capturing a graph cannot become a buffer's own";
        case Uncapturable::SharedEvent:
            return "a SharedEvent cannot be recorded or waited for in a graph capture";
        case Uncapturable::WaitForOwnStream:
            break;
    }
    return "the buffer's own stream is in a graph capture, so another stream cannot wait for it";
}

}  // namespace

std::atomic<bool> graph_has_ended{false};

void ThrowInCapture(Uncapturable operation) {
    throw InvalidArgument(Explain(operation));
}

bool IsAnyCapturing(const std::vector<Fence>& streams) {
    return std::any_of(streams.begin(), streams.end(), [](const Fence& fence) {
        if (fence.timeline->IsTransient() || fence.timeline->KeepsFrees()) return false;
        const Timeline::Hold hold = fence.timeline->TryHold();
        return hold && IsCapturing(*fence.timeline);
    });
}

bool MayAnyCaptureUnseen(const std::vector<Fence>& streams) {
    return std::any_of(streams.begin(), streams.end(), [](const Fence& fence) {
        const Timeline& stream = *fence.timeline;
        return stream.OwesSeal() ||
               (stream.GetKind() == Timeline::Kind::Borrowed && !stream.IsClosed());
    });
}

GraphHolds::Graph GetEndlessGraph() noexcept {
    static const std::atomic<bool> never{false};
    return {GraphHolds::Graph(), &never};
}

bool GraphHolds::Add(const Graph& graph, std::shared_ptr<void> object) {
    const std::lock_guard lock(mutex_);
    holds_[graph].insert(std::move(object));
    count_ = holds_.size();
    return holds_.size() > 2 * count_after_sweep_;
}

GraphHolds::Holds GraphHolds::TakeEnded() noexcept {
    Holds ended;
    const std::lock_guard lock(mutex_);
    for (auto next = holds_.begin(); next != holds_.end();) {
        const auto entry = next++;
        if (entry->first->load(std::memory_order_acquire)) ended.insert(holds_.extract(entry));
    }
    count_ = count_after_sweep_ = holds_.size();
    return ended;
}

}  // namespace drv_gpu_lib::detail
