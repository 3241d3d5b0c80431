// Plugin: statistics and snapshots.

#include <algorithm>
#include <iterator>
#include <utility>

#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {

void Plugin::Update(Device& device) {
    std::vector<HeapPtr> heaps = device.retired;
    for (const auto& [id, pool] : device.pools) {
        for (const auto& entry : pool.heaps) heaps.push_back(entry.second);
    }
    device.ledger.Update(heaps);
}

std::optional<BlockInfo> Plugin::FindBlock(const void* pointer) {
    const std::unique_lock lock = Lock();
    const auto entry = blocks_.find(pointer);
    return entry == blocks_.end() ? std::nullopt : std::optional(entry->second.info);
}

std::vector<Segment> Plugin::ListSegments() {
    std::map<std::uintptr_t, Segment> by_address;
    const std::unique_lock lock = Lock();
    for (auto& [index, device] : by_index_) {
        Update(device);
        for (Segment& segment : device.ledger.ListSegments())
            by_address[segment.address] = std::move(segment);
    }
    for (const auto& [pointer, block] : blocks_) {
        const BlockInfo& info = block.info;
        const auto after = by_address.upper_bound(info.address);
        Segment* segment = after == by_address.begin() ? nullptr : &std::prev(after)->second;
        if (segment == nullptr || info.address + info.size > segment->address + segment->size) {
            // It is an allocation of its own, or its pool is suspended.
            segment =
                &(by_address[info.address] = {block.device, info.address, info.size,
                                              info.size <= kMiB, block.GetPool(), info.stream});
        }
        segment->blocks.push_back(info);
    }
    std::vector<Segment> segments;
    for (auto& [address, segment] : by_address) {
        std::sort(segment.blocks.begin(), segment.blocks.end(),
                  [](const BlockInfo& a, const BlockInfo& b) { return a.address < b.address; });
        segments.push_back(std::move(segment));
    }
    return segments;
}

Statistics Plugin::GetStatistics(int device) {
    const std::unique_lock lock = Lock();
    const auto known = by_index_.find(device);
    if (known == by_index_.end()) return {};  // Opening it would make a context there.
    if (known->second.ledger.IsStale()) Update(known->second);
    return known->second.ledger.GetStatistics();
}

void Plugin::ResetStatistics(int device, Reset what) {
    const std::unique_lock lock = Lock();
    const auto known = by_index_.find(device);
    if (known == by_index_.end()) return;
    if (known->second.ledger.IsStale()) Update(known->second);
    known->second.ledger.Clear(what);
}

void Plugin::SetListener(Listener listener) {
    const std::unique_lock lock = Lock();
    listener_ = std::move(listener);
}

}  // namespace drv_gpu_lib::pytorch
