#include "src/transfer/staging.hpp"

#include <algorithm>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib {
namespace detail {
namespace {

// One copy takes half of the slots at most, so that another can run beside it.
constexpr std::size_t kSlots = 16;
constexpr std::size_t kSlotsPerCopy = 8;

}  // namespace

Staging& Staging::Of(IBackend& backend) {
    return static_cast<Staging&>(DeviceContext::Of(backend).GetStaging(
        [](DeviceContext& device) -> std::unique_ptr<IStaging> {
            return std::make_unique<Staging>(device);
        }));
}

std::size_t Staging::GetSlotBytes() {
    return std::clamp(FloorPowerOfTwo(GetTransferOptions().staging_limit / kSlots), 64 * kKiB,
                      4 * kMiB);
}

Staging::~Staging() {
    if (!IsProcessHalted()) Release();
}

void Staging::Release(Stock& stock) noexcept {
    std::list<Slot> slots;
    std::unique_lock lock(mutex_);
    slots.swap(stock.idle);
    lock.unlock();
    for (Slot& slot : slots) {
        stock.bytes -= slot.memory.size;
        FenceSet fences;
        fences.Add(slot.fence);
        device_.GetShared()->GetDeferred().ReleaseAfter(std::move(fences),
                                                        std::move(slot.memory.owner));
    }
}

void Staging::Release() noexcept {
    Release(pinned_);
    Release(on_device_);
}

TransferStatistics Staging::GetStatistics() {
    TransferStatistics statistics;
    std::copy(copied_.begin(), copied_.end(), statistics.bytes_by_route.begin());
    statistics.staging_bytes = pinned_.bytes + on_device_.bytes;
    statistics.kernel_bytes = kernel_bytes_;
    return statistics;
}

Staging::Lease::Lease(const Channel& channel, std::size_t bytes, MemoryType type)
    : channel_(channel),
      staging_(Of(*channel.backend)),
      type_(type),
      stock_(type == MemoryType::Device ? staging_.on_device_ : staging_.pinned_) {
    regions_.reserve(kSlotsPerCopy);
    // Whatever goes wrong here, the copy can do with fewer slots or none. A lost device will
    // report itself again at the copy's next call.
    Succeeds([&] { Gather(bytes); });
}

void Staging::Lease::Gather(std::size_t bytes) {
    const std::size_t limit =
        GetTransferOptions().staging_limit / (type_ == MemoryType::Device ? 4 : 1);
    const std::size_t wanted = std::min(kSlotsPerCopy, (bytes + slot_bytes_ - 1) / slot_bytes_);
    const std::size_t share = std::min(slot_bytes_, AlignUp(bytes, kMinAlignment));
    const auto take = [&](std::list<Slot>& from, std::list<Slot>::iterator slot, std::size_t at) {
        slot->used = at + share;
        regions_.push_back({type_ == MemoryType::Device ? Space::Device : Space::Pinned,
                            slot->memory.block.pointer, at});
        slots_.splice(slots_.end(), from, slot);
    };

    std::unique_lock lock(staging_.mutex_);
    std::list<Slot>& idle = stock_.idle;
    const bool stale =
        stock_.bytes > limit || std::any_of(idle.begin(), idle.end(), [&](const Slot& slot) {
            return slot.memory.size != slot_bytes_;
        });
    if (stale) {  // The options have changed.
        lock.unlock();
        staging_.Release(stock_);
        lock.lock();
    }
    for (auto next = idle.begin(); next != idle.end() && slots_.size() < wanted;) {
        const auto slot = next++;
        if (slot->memory.size != slot_bytes_) continue;
        // Small copies on one stream share a slot: the later fence covers the earlier one.
        // Device memory is written only in the stream's order, so there they share its bytes too.
        if (type_ == MemoryType::Device) slot->used = 0;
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
        const bool allocated =
            stock_.bytes.fetch_add(slot_bytes_) + slot_bytes_ <= limit && Succeeds([&] {
                fresh.front().memory =
                    staging_.device_.AllocateOnce({slot_bytes_, type_, MemoryFlags::Default,
                                                   kMinAlignment, /*pinned_in_children=*/false});
            });
        if (!allocated) {
            stock_.bytes -= slot_bytes_;
            return;
        }
        take(fresh, fresh.begin(), 0);
    }
}

Staging::Lease::~Lease() {
    if (slots_.empty()) return;
    const Fence fence = finished_ ? Fence() : Fence::After(channel_.stream);
    for (Slot& slot : slots_) slot.fence = fence;
    const std::lock_guard lock(staging_.mutex_);
    stock_.idle.splice(stock_.idle.begin(), slots_);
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
