#include "src/transfer/staging.hpp"

#include <algorithm>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib {
namespace detail {
namespace {

// One copy takes half of the slots at most, so that another can run beside it.
constexpr std::size_t kSlots = 16;
constexpr std::size_t kSlotsPerCopy = 8;

}  // namespace

Staging& Staging::Of(IBackend& backend) {
    return *static_cast<Staging*>(
        DeviceContext::Of(backend).GetStaging([](DeviceContext& device) -> std::shared_ptr<void> {
            return std::make_shared<Staging>(device);
        }));
}

Staging::~Staging() {
    Drop(idle_);
}

void Staging::Drop(std::list<Slot>& slots) noexcept {
    for (Slot& slot : slots) {
        pinned_bytes_ -= slot.memory.size;
        if (IsProcessHalted()) continue;
        FenceSet fences;
        fences.Add(slot.fence);
        device_.ReleaseAfter(std::move(fences), std::move(slot.memory.owner));
    }
    slots.clear();
}

void Staging::Release() {
    std::list<Slot> slots;
    std::unique_lock lock(mutex_);
    slots.swap(idle_);
    lock.unlock();
    Drop(slots);
}

TransferStatistics Staging::GetStatistics() {
    TransferStatistics statistics;
    std::copy(copied_.begin(), copied_.end(), statistics.bytes_by_route.begin());
    statistics.staging_bytes = pinned_bytes_;
    return statistics;
}

Staging::Lease::Lease(const Channel& channel, std::size_t bytes)
    : channel_(channel),
      staging_(Of(*channel.backend)),
      slot_bytes_(std::clamp(FloorPowerOfTwo(GetTransferOptions().staging_limit / kSlots),
                             64 * kKiB, 4 * kMiB)) {
    regions_.reserve(kSlotsPerCopy);
    // Whatever goes wrong here, the copy can do with fewer slots or none. A lost device will
    // report itself again at the copy's next call.
    Succeeds([&] { Gather(bytes); });
}

void Staging::Lease::Gather(std::size_t bytes) {
    const std::size_t limit = GetTransferOptions().staging_limit;
    const std::size_t wanted = std::min(kSlotsPerCopy, (bytes + slot_bytes_ - 1) / slot_bytes_);
    const std::size_t share = std::min(slot_bytes_, AlignUp(bytes, kMinAlignment));
    const auto take = [&](std::list<Slot>& from, std::list<Slot>::iterator slot, std::size_t at) {
        slot->used = at + share;
        regions_.push_back({Space::Pinned, slot->memory.block.pointer, at});
        slots_.splice(slots_.end(), from, slot);
    };

    std::unique_lock lock(staging_.mutex_);
    std::list<Slot>& idle = staging_.idle_;
    const bool stale = staging_.pinned_bytes_ > limit ||
                       std::any_of(idle.begin(), idle.end(), [&](const Slot& slot) {
                           return slot.memory.size != slot_bytes_;
                       });
    if (stale) {  // The options have changed.
        lock.unlock();
        staging_.Release();
        lock.lock();
    }
    for (auto next = idle.begin(); next != idle.end() && slots_.size() < wanted;) {
        const auto slot = next++;
        if (slot->memory.size != slot_bytes_) continue;
        // Small copies on one stream share a slot: the later fence covers the earlier one.
        const bool has_room =
            slot->fence.timeline == channel_.stream && slot->used + share <= slot_bytes_;
        if (has_room && !slot->fence.Reached()) {
            take(idle, slot, slot->used);
        } else if (slot->fence.Poll()) {
            take(idle, slot, 0);
        }
    }
    lock.unlock();

    while (slots_.size() < wanted) {
        std::list<Slot> fresh(1);
        const bool pinned =
            staging_.pinned_bytes_.fetch_add(slot_bytes_) + slot_bytes_ <= limit && Succeeds([&] {
                fresh.front().memory =
                    staging_.device_.AllocateOnce({slot_bytes_, MemoryType::Shared});
            });
        if (!pinned) {
            staging_.pinned_bytes_ -= slot_bytes_;
            return;
        }
        take(fresh, fresh.begin(), 0);
    }
}

Staging::Lease::~Lease() {
    if (slots_.empty()) return;
    const Fence fence = Fence::After(channel_.stream);
    for (Slot& slot : slots_) slot.fence = fence;
    const std::lock_guard lock(staging_.mutex_);
    staging_.idle_.splice(staging_.idle_.begin(), slots_);
}

}  // namespace detail

TransferStatistics GetTransferStatistics(IBackend& backend) {
    detail::RequireRunningProcess();
    return detail::Staging::Of(backend).GetStatistics();
}

void ReleaseStaging(IBackend& backend) {
    detail::RequireRunningProcess();
    detail::Staging::Of(backend).Release();
}

}  // namespace drv_gpu_lib
