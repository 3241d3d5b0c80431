#include "DrvGPU/detail/memory/pooled_storage.hpp"

namespace drv_gpu_lib::detail {

StoragePtr PooledStorage::MakeAlone(ManagerState& manager, std::size_t size,
                                    const AllocationOptions& options) {
    PooledStorage* const storage = Create(manager, size, options, /*occupants=*/1);
    manager.KeepForPin(storage->lane_);
    return StoragePtr::Adopt(storage);
}

void PooledStorage::NoteEarlierUses() noexcept {
    earlier_uses_ = Fence::After(lane_.GetStream()).ticket;
}

void PooledStorage::Destroy() noexcept {
    const bool plain = IsPlain();
    if (!plain || node_ == 0 || IsProcessHalted() ||
        !lane_.FreeBufferInOrder({GetBlock().pointer, node_})) {
        if (IsForkedChild()) return;
        if (GetBlock().pointer == nullptr) {
            DropParts();
        } else if (const std::optional<FenceSet> fences = Retire()) {
            manager_.FreeBuffer(GetBlock().pointer, GetSize(), *fences, !HasEscaped(),
                                node_ != 0 ? &lane_ : nullptr);
        }
        lane_.Unpin();
    }
    // A plain storage ends in its buffer's destructor, so the control block cannot be ending too.
    if (plain && occupants_.load(std::memory_order_relaxed) == 2) {
        occupants_.store(1, std::memory_order_release);
    } else {
        LeaveRecord();
    }
}

}  // namespace drv_gpu_lib::detail
