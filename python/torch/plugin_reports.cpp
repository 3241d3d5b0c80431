// Plugin: statistics and snapshots.

#include <algorithm>
#include <iterator>
#include <utility>

#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {

void Plugin::UnlockAndNotify() noexcept {
    const Notices taken{notices_.listener, std::exchange(notices_.due, {})};
    mutex_.unlock();
    for (const Notices::Notice& notice : taken.due) {
        detail::Attempt("telling PyTorch's listener", [&] {
            (*taken.listener)(notice.action, notice.device, notice.block, notice.pool);
        });
    }
}

bool Plugin::IsStale(const Device& device) noexcept {
    return device.ledger.IsStale() ||
           std::any_of(device.homes.begin(), device.homes.end(), [](const auto& home) {
               return home.first->IsSuspended() != home.second.suspended;
           });
}

void Plugin::Update(Device& device) {
    for (auto& [home, residents] : device.homes) {
        if (home->IsSuspended() == residents.suspended) continue;
        residents.suspended = !residents.suspended;
        for (const auto& [pointer, block] : blocks_) {
            if (block.home.get() == home)
                device.ledger.Count(block.info, block.GetPool(), residents.suspended ? -1 : 1);
        }
    }
    std::vector<HeapPtr> heaps = device.retired;
    for (const auto& [id, pool] : device.pools) {
        for (const auto& entry : pool.heaps) heaps.push_back(entry.second);
    }
    device.ledger.Update(heaps);
}

std::optional<BlockInfo> Plugin::FindBlock(const void* pointer) {
    const Guard guard(*this);
    const auto entry = blocks_.find(pointer);
    return entry == blocks_.end() ? std::nullopt : std::optional(entry->second.info);
}

std::vector<Segment> Plugin::ListSegments() {
    std::map<std::uintptr_t, Segment> by_address;
    const Guard guard(*this);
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

Ledger* Plugin::FindLedger(int index) {
    const auto known = by_index_.find(index);
    if (known == by_index_.end()) return nullptr;
    if (IsStale(known->second)) Update(known->second);
    return &known->second.ledger;
}

Statistics Plugin::GetStatistics(int device) {
    const Guard guard(*this);
    Ledger* const ledger = FindLedger(device);
    return ledger != nullptr ? ledger->GetStatistics() : Statistics();
}

std::map<PoolId, Counts> Plugin::GetPrivateReserved(int device) {
    const Guard guard(*this);
    const Ledger* const ledger = FindLedger(device);
    return ledger != nullptr ? ledger->GetPrivateReserved() : std::map<PoolId, Counts>();
}

void Plugin::ResetStatistics(int device, Reset what) {
    const Guard guard(*this);
    if (Ledger* const ledger = FindLedger(device)) ledger->Clear(what);
}

void Plugin::SetListener(Listener listener) {
    auto other = std::make_shared<const Listener>(std::move(listener));
    const Guard guard(*this);
    notices_.listener.swap(other);
}

}  // namespace drv_gpu_lib::pytorch
