#include "python/torch/ledger.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace drv_gpu_lib::pytorch {
namespace {

constexpr std::size_t kOfAll = 0;
constexpr std::size_t kOfSmall = 1;
constexpr std::size_t kOfLarge = 2;

bool IsBefore(const Segment& a, const Segment& b) noexcept {
    return std::tie(a.address, a.size) < std::tie(b.address, b.size);
}

std::vector<Segment> JoinChunks(const std::vector<Segment>& chunks) {
    std::vector<Segment> segments;
    for (const Segment& chunk : chunks) {
        Segment* const last = segments.empty() ? nullptr : &segments.back();
        if (last != nullptr && last->address + last->size == chunk.address &&
            last->run == chunk.run && last->is_small == chunk.is_small) {
            last->size += chunk.size;
        } else {
            segments.push_back(chunk);
        }
    }
    return segments;
}

void SetCounts(Counts& counts, std::size_t all, std::size_t small) noexcept {
    counts[kOfAll].Set(all);
    counts[kOfSmall].Set(small);
    counts[kOfLarge].Set(all - std::min(all, small));
}

}  // namespace

void Ledger::Clear(Reset what) noexcept {
    Statistics& all = statistics_;
    for (Counts* const counts :
         {&all.blocks, &all.bytes, &all.requested, &all.segments, &all.reserved}) {
        for (pytorch::Count& count : *counts) ResetCount(count, what);
    }
    for (auto& [pool, counts] : private_reserved_) {
        for (pytorch::Count& count : counts) ResetCount(count, what);
    }
    if (what == Reset::Sums) all.syncs = all.retries = all.failures = all.maps = all.unmaps = 0;
}

Ledger::Held Ledger::GetHeld() const noexcept {
    std::int64_t bytes = pooled_bytes_;
    for (const auto& [pool, counts] : private_reserved_) bytes += counts[kOfAll].current;
    return {static_cast<std::size_t>(bytes), foreign_bytes_};
}

void Ledger::Count(const BlockInfo& block, const PoolId& pool, std::int64_t sign) noexcept {
    if (pool == PoolId()) pooled_bytes_ += sign * static_cast<std::int64_t>(block.size);
    for (const std::size_t kind : {kOfAll, block.requested <= kMiB ? kOfSmall : kOfLarge}) {
        statistics_.blocks[kind].Change(sign);
        statistics_.bytes[kind].Change(sign * static_cast<std::int64_t>(block.size));
        statistics_.requested[kind].Change(sign * static_cast<std::int64_t>(block.requested));
    }
}

Change Ledger::Note(Action action, const BlockInfo& block, const PoolId& pool) {
    notices_.Add(action, device_, block, pool);
    return {reinterpret_cast<void*>(block.address), block.size, device_,
            static_cast<std::size_t>(statistics_.bytes[kOfAll].current),
            static_cast<std::size_t>(statistics_.reserved[kOfAll].current)};
}

void Ledger::Update(const std::vector<std::shared_ptr<PrivateHeap>>& heaps) {
    const detail::ManagerState& state = detail::GetState(memory_);
    seen_reserved_ = state.GetReservedBytes(MemoryType::Device);
    std::map<std::uintptr_t, Segment> runs;
    std::vector<detail::Range> ranges;
    for (const std::shared_ptr<PrivateHeap>& heap : heaps) heap->ListRuns(runs, ranges);
    foreign_bytes_ = 0;
    for (const detail::Range& slab : ranges)
        foreign_bytes_ += runs.at(slab.begin).is_foreign ? slab.size : 0;
    for (const detail::Range& chunk : state.ListChunks()) ranges.push_back(chunk);

    std::vector<Segment> chunks;
    chunks.reserve(ranges.size());
    for (const detail::Range& range : ranges) {
        Segment chunk{0, 0, 0, range.zone == detail::Zone::Small};
        if (const auto after = runs.upper_bound(range.begin); after != runs.begin()) {
            const Segment& run = std::prev(after)->second;
            if (range.begin < run.address + run.size) chunk = run;
        }
        chunk.device = device_;
        chunk.address = range.begin;
        chunk.size = range.size;
        chunks.push_back(std::move(chunk));
    }
    std::sort(chunks.begin(), chunks.end(), IsBefore);
    Announce(Action::Unmap, chunks_, chunks);
    Announce(Action::Map, chunks, chunks_);
    chunks_ = std::move(chunks);

    CountSegments();
}

void Ledger::CountSegments() {
    struct Sum {
        std::size_t all = 0;
        std::size_t small = 0;
    };
    Sum count;
    Sum bytes;
    std::map<PoolId, Sum> by_pool;
    for (const Segment& segment : ListSegments()) {
        const auto add = [&](Sum& sum, std::size_t amount) {
            sum.all += amount;
            sum.small += segment.is_small ? amount : 0;
        };
        add(count, 1);
        add(bytes, segment.size);
        if (segment.pool != PoolId()) add(by_pool[segment.pool], segment.size);
    }
    SetCounts(statistics_.segments, count.all, count.small);
    SetCounts(statistics_.reserved, seen_reserved_ + foreign_bytes_, bytes.small);
    for (auto pool = private_reserved_.begin(); pool != private_reserved_.end();)
        pool = by_pool.count(pool->first) != 0 ? std::next(pool) : private_reserved_.erase(pool);
    for (const auto& [pool, sum] : by_pool) SetCounts(private_reserved_[pool], sum.all, sum.small);
}

void Ledger::Announce(Action action, const std::vector<Segment>& in,
                      const std::vector<Segment>& not_in) {
    std::vector<Segment> changed;
    std::set_difference(in.begin(), in.end(), not_in.begin(), not_in.end(),
                        std::back_inserter(changed), IsBefore);
    for (const Segment& part : JoinChunks(changed)) {
        const bool added = action == Action::Map;
        ++(added ? statistics_.maps : statistics_.unmaps);
        const Action of_foreign = added ? Action::AddForeign : Action::RemoveForeign;
        notices_.Add(part.is_foreign ? of_foreign : action, device_,
                     {part.address, part.size, part.size, part.stream}, part.pool);
    }
}

std::vector<Segment> Ledger::ListSegments() const {
    return JoinChunks(chunks_);
}

}  // namespace drv_gpu_lib::pytorch
