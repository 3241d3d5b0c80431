#include "src/pool/graph_heap.hpp"

#include <algorithm>
#include <utility>

namespace drv_gpu_lib::detail {

/// The free memory that one stream of the capture may use.
class GraphHeap::UsableHoles {
public:
    UsableHoles(const GraphHeap& heap, const CaptureOrder::Branch& branch) noexcept
        : heap_(heap), branch_(branch) {}

    /// The search is bounded, so among very many blocks of other branches it may miss one.
    [[nodiscard]] Found Find(Zone zone, std::size_t bytes) const {
        constexpr std::size_t kMostSteps = 4096;
        Found found;
        std::size_t steps = 0;
        const auto fits = [&](NodeId id) {
            const Range hole = heap_.free_[id].GetRange();
            std::uintptr_t begin = hole.begin;
            for (auto mark = heap_.marks_.lower_bound(begin);
                 mark != heap_.marks_.end() && mark->first < std::min(begin + bytes, hole.End());
                 ++mark, ++steps) {
                if (IsUsable(mark->second)) continue;
                if (steps > kMostSteps) return false;
                begin = mark->second.end;
            }
            found = {id, begin};
            return begin + bytes <= hole.End();
        };
        const NodeId best = heap_.free_.Find(zone, bytes);
        if (best != 0 && fits(best)) return found;
        return heap_.free_.FindIf(zone, bytes, kMostSteps, fits) != 0 ? found : Found();
    }

    /// The usable bytes that end a run at `address`.
    [[nodiscard]] std::size_t GetFreeBefore(std::uintptr_t address) const noexcept {
        const std::size_t free = heap_.free_.GetFreeBefore(address);
        for (auto mark = std::make_reverse_iterator(heap_.marks_.lower_bound(address));
             mark != heap_.marks_.rend() && mark->first >= address - free; ++mark) {
            if (!IsUsable(mark->second)) return address - mark->second.end;
        }
        return free;
    }
    [[nodiscard]] static std::size_t GetFreeAfter(std::uintptr_t /*address*/) noexcept { return 0; }

private:
    [[nodiscard]] bool IsUsable(const Mark& mark) const noexcept {
        return mark.work && branch_.Follows(*mark.work);
    }

    const GraphHeap& heap_;
    const CaptureOrder::Branch& branch_;
};

bool GraphHeap::AddGraph(std::uint64_t capture) {
    const std::lock_guard lock(mutex_);
    if (!graphs_.insert_or_assign(capture, source_.CountGrowths()).second) return false;
    if (shared_ && capture_ != capture) {
        capture_ = capture;
        order_ = {};
        marks_.clear();
    }
    return true;
}

void GraphHeap::RemoveGraph(std::uint64_t capture) noexcept {
    const std::lock_guard lock(mutex_);
    graphs_.erase(capture);
    context_.home.untidy = true;
}

bool GraphHeap::IsServing() const noexcept {
    return capture_ && graphs_.count(*capture_) != 0;
}

std::optional<std::uint64_t> GraphHeap::GetCapture() {
    const std::lock_guard lock(mutex_);
    return capture_;
}

const CaptureOrder::Branch& GraphHeap::Locate(const CapturingStream& user) {
    return order_.Advance(*context_.GetBackend().Find<IGraphOrder>(), user.stream, user.point);
}

std::optional<Range> GraphHeap::Take(const CapturingStream& user, const PoolRequest& request) {
    const std::size_t bytes = AlignUp(request.size, kMinAlignment);
    const std::size_t padded = bytes + (request.alignment - kMinAlignment);
    const Zone zone = GetZone(padded);

    const std::lock_guard lock(mutex_);
    if (capture_ != user.point.capture) return std::nullopt;
    const UsableHoles holes(*this, Locate(user));
    Found found = holes.Find(zone, padded);
    if (found.hole == 0) found = Grow(holes, zone, padded);
    if (const auto graph = graphs_.find(user.point.capture); graph != graphs_.end())
        graph->second = source_.CountGrowths();
    const Range range{AlignUp(found.address, request.alignment), bytes, zone};
    const auto last = SplitMark(range.End());
    const auto first = SplitMark(range.begin);
    free_.Remove(found.hole, range.begin, range.size);
    marks_.erase(first, last);
    return range;
}

/// Returns the start of a usable run of at least `bytes`.
GraphHeap::Found GraphHeap::Grow(const UsableHoles& holes, Zone zone, std::size_t bytes) {
    const Range range = zone == Zone::Small ? TakeSmallRoom(bytes) : TakeLargeRoom(holes, bytes);
    const std::size_t before = IsBoundary(range.begin) ? 0 : holes.GetFreeBefore(range.begin);
    return {AddFree(range), range.begin - before};
}

Range GraphHeap::TakeSmallRoom(std::size_t bytes) {
    const Range range = small_.Take(bytes);
    small_bytes_ += range.size;
    return range;
}

bool GraphHeap::IsBoundary(std::uintptr_t address) const {
    return small_.IsBoundary(address) || source_.IsBoundary(address);
}

/// In a chain each result is made while the last one lives. Side by side, the hole that the older
/// one leaves is often too small, and the heap grows by a third block. So the first few large
/// blocks each start a run of addresses, where their holes can grow in place.
Range GraphHeap::TakeLargeRoom(const UsableHoles& holes, std::size_t bytes) {
    constexpr std::size_t kMostRuns = 4;
    ChunkSource::Plan plan{0, AlignUp(bytes, 2 * kMiB), Zone::Large};
    if (!source_.HasSlabs()) {
        const std::size_t page = source_.GetLeastChunk();
        const std::size_t whole = AlignUp(bytes, page);
        const std::optional<ChunkSource::Plan> in_place =
            source_.MakePlan(holes, Zone::Large, bytes, /*exact=*/true);
        const bool apart = in_place && large_runs_ < kMostRuns && bytes >= held_bytes_ / 4 &&
                           bytes >= 2 * page && holes.GetFreeBefore(in_place->begin) < page;
        if (in_place && !apart) {
            plan = *in_place;
        } else {
            RequireRoom(context_, in_place ? in_place->size : whole);
            plan = {source_.Extend(Zone::Large, bytes, held_bytes_), whole, Zone::Large};
            ++large_runs_;
        }
    }
    const Range range = source_.Grow(plan);
    held_bytes_ += range.size;
    return range;
}

NodeId GraphHeap::AddFree(const Range& range) {
    return free_.Add(range, !IsBoundary(range.begin), !IsBoundary(range.End()), 0);
}

void GraphHeap::AddMarked(const Range& range, std::shared_ptr<const CaptureOrder::Work> work) {
    const auto mark = marks_.emplace(range.begin, Mark{range.End(), std::move(work)}).first;
    try {
        AddFree(range);
    } catch (...) {
        marks_.erase(mark);
        throw;
    }
}

/// The first mark from `address` on. One that spans it is cut in two.
GraphHeap::Marks::iterator GraphHeap::SplitMark(std::uintptr_t address) {
    const auto after = marks_.lower_bound(address);
    if (after == marks_.begin() || std::prev(after)->second.end <= address) return after;
    Mark& before = std::prev(after)->second;
    const auto rest = marks_.emplace_hint(after, address, before);
    before.end = address;
    return rest;
}

bool GraphHeap::Return(const Range& range, const std::vector<CapturingStream>& users) {
    const std::lock_guard lock(mutex_);
    CaptureOrder::Work work;
    for (const CapturingStream& user : users) {
        if (capture_ != user.point.capture) return false;
        const CaptureOrder::Work& behind = Locate(user).GetWork();
        work.insert(work.end(), behind.begin(), behind.end());
    }
    AddMarked(range, std::make_shared<const CaptureOrder::Work>(std::move(work)));
    return true;
}

void GraphHeap::KeepUntil(const FenceSet& fences) {
    const std::lock_guard lock(mutex_);
    other_uses_.Add(fences);
}

void GraphHeap::ReturnForLater(const Range& range, std::optional<std::uint64_t> freed_in) {
    const std::lock_guard lock(mutex_);
    if (!IsServing()) context_.home.untidy = true;
    if (!IsServing() || capture_ != freed_in) {
        AddFree(range);
    } else {
        AddMarked(range, nullptr);
    }
}

std::size_t GraphHeap::Release() {
    std::unique_lock lock(mutex_);
    if (IsServing()) return 0;
    std::size_t needed = 0;
    for (const auto& entry : graphs_) needed = std::max(needed, entry.second);
    const bool small_may_go = graphs_.empty() && small_bytes_ != 0;
    if (needed == source_.CountGrowths() && !small_may_go) return 0;
    if (!other_uses_.Poll()) {
        context_.home.untidy = true;
        return 0;
    }
    order_ = {};
    marks_.clear();
    for (const NodeId id : small_may_go ? free_.ListFree() : std::vector<NodeId>()) {
        const Range range = free_[id].GetRange();
        if (range.zone != Zone::Small) continue;
        free_.Remove(id, range.begin, range.size);
        small_bytes_ -= range.size;
        small_.Return(range);
    }
    const std::size_t released = source_.Release(free_, lock, kUnlimited, Zone::Large, needed);
    held_bytes_ -= released;
    return released;
}

bool GraphHeap::IsEmpty() {
    const std::lock_guard lock(mutex_);
    return graphs_.empty() && source_.IsEmpty() && small_bytes_ == 0;
}

void GraphHeap::ForEachChunk(const ChunkVisitor& visit) {
    const std::lock_guard lock(mutex_);
    source_.ForEachChunk(visit);
}

void GraphHeap::MeasureIdle(IdleMemory& idle) {
    const std::lock_guard lock(mutex_);
    idle.graph_bytes += free_.GetFreeBytes();
}

}  // namespace drv_gpu_lib::detail
