#include "src/pool/graph_pool.hpp"
#include "src/pool/pool_group.hpp"

#include <utility>

namespace drv_gpu_lib::detail {
namespace {

/// Makes the graph that `user` is capturing keep the pages of `heap`.
void HoldForGraph(const PoolContext& context, const std::shared_ptr<GraphHeap>& heap,
                  const CapturingStream& user) {
    const std::uint64_t capture = user.point.capture;
    if (!heap->AddGraph(capture)) return;
    context.home.keep_for_graph(user.stream, {nullptr, [heap, capture](void* /*nothing*/) {
                                                  if (!IsProcessHalted())
                                                      heap->RemoveGraph(capture);
                                              }});
}

class GraphBlock final : public Backing {
public:
    GraphBlock(const PoolContext& context, std::shared_ptr<GraphHeap> heap) noexcept
        : context_(context), heap_(std::move(heap)) {}
    GraphBlock(const GraphBlock&) = delete;
    GraphBlock& operator=(const GraphBlock&) = delete;
    ~GraphBlock() override {
        if (!range_ || IsProcessHalted()) return;
        // With no host memory to note it in, the block stays until its pool goes.
        Succeeds(
            [&] { heap_->ReturnForLater(*range_, freed_in_ ? freed_in_ : heap_->GetCapture()); });
    }

    /// The address, or null.
    [[nodiscard]] void* Take(const CapturingStream& user, const PoolRequest& request) {
        allocated_in_ = user.point.capture;
        range_ = heap_->Take(user, request);
        return range_ ? reinterpret_cast<void*>(range_->begin) : nullptr;
    }

    bool TakeBack(const FenceSet& fences) override {
        std::vector<CapturingStream> users;
        bool all_capturing = true;
        for (const Fence& fence : fences) {
            // Its graphs hold the heap, and within one capture it was used nowhere else.
            const Timeline::Kind kind = fence.timeline->GetKind();
            if (kind == Timeline::Kind::Graph || kind == Timeline::Kind::Device) continue;
            std::optional<CapturePoint> point =
                FindCapturePoint(context_.GetBackend(), *fence.timeline);
            all_capturing = all_capturing && point;
            if (!point) continue;
            // That graph may not be the one that the block was allocated in.
            HoldForGraph(context_, heap_,
                         users.emplace_back(CapturingStream{*fence.timeline, *std::move(point)}));
        }
        freed_in_ = heap_->GetCapture();
        if (!range_ || !all_capturing || users.empty()) return false;
        // Between two captures its streams may have used it outside any graph.
        if (freed_in_ != allocated_in_) heap_->KeepUntil(fences);
        if (heap_->Return(*range_, users)) range_.reset();
        return !range_;
    }

private:
    const PoolContext& context_;
    std::shared_ptr<GraphHeap> heap_;
    std::optional<Range> range_;
    std::uint64_t allocated_in_ = 0;
    std::optional<std::uint64_t> freed_in_;
};

}  // namespace

OwnBlocks::Source GraphPool::Allocate(const CapturingStream& user, const PoolRequest& request) {
    const std::uint64_t capture = user.point.capture;
    // A capture that has lost the shared heap to a later one goes on in a heap of its own.
    for (bool shared = context_.group.graphs_share_memory;; shared = false) {
        const HeapPtr heap = GetHeap(shared ? std::nullopt : std::optional(capture));
        HoldForGraph(context_, heap, user);
        auto block = std::make_shared<GraphBlock>(context_, heap);
        if (void* const pointer = block->Take(user, request))
            return {pointer, std::move(block), nullptr, capture};
    }
}

GraphPool::HeapPtr GraphPool::GetHeap(std::optional<std::uint64_t> capture) {
    const std::lock_guard lock(mutex_);
    auto known = heaps_.find(capture);
    if (known == heaps_.end()) {
        known =
            heaps_.emplace(capture, std::make_shared<GraphHeap>(context_, small_, capture)).first;
        count_ = heaps_.size();
    }
    return known->second;
}

std::vector<GraphPool::HeapPtr> GraphPool::ListHeaps() {
    std::vector<HeapPtr> heaps;
    const std::lock_guard lock(mutex_);
    heaps.reserve(heaps_.size());
    for (const auto& entry : heaps_) heaps.push_back(entry.second);
    return heaps;
}

std::size_t GraphPool::Release() {
    if (IsEmpty()) return 0;
    std::size_t released = 0;
    for (const HeapPtr& heap : ListHeaps()) released += heap->Release();

    released += small_.Release();
    const std::size_t small_count = small_.IsEmpty() ? 0 : 1;
    decltype(heaps_) leaving;
    const std::lock_guard lock(mutex_);
    for (auto next = heaps_.begin(); next != heaps_.end();) {
        const auto entry = next++;
        if (entry->second.use_count() == 1 && entry->second->IsEmpty())
            leaving.insert(heaps_.extract(entry));
    }
    count_ = heaps_.size() + small_count;
    return released;
}

void GraphPool::ForEachChunk(const ChunkVisitor& visit) {
    for (const HeapPtr& heap : ListHeaps()) heap->ForEachChunk(visit);
    small_.ForEachChunk(visit);
}

void GraphPool::MeasureIdle(IdleMemory& idle) {
    const std::lock_guard lock(mutex_);
    for (const auto& entry : heaps_) entry.second->MeasureIdle(idle);
    idle.graph_bytes += small_.GetFreeBytes();
}

}  // namespace drv_gpu_lib::detail
