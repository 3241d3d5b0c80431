#include "DrvGPU/detail/memory/pooled_storage.hpp"

namespace drv_gpu_lib::detail {

StoragePtr PooledStorage::MakeAlone(ManagerState& manager, PoolFront& front, std::size_t size,
                                    const AllocationOptions& options) {
    PooledStorage* const storage = Create(manager, front, size, options, /*occupants=*/1);
    manager.KeepForPin(storage->lane_);
    return StoragePtr::Adopt(storage);
}

StoragePtr PooledStorage::MakeGrowable(ManagerState& manager, PoolFront& front,
                                       std::size_t max_bytes, StreamRef stream,
                                       GrowablePages*& pages) {
    std::unique_ptr<void, GiveBack> record(TakeRecord());
    const ManagerState::Placement placed =
        manager.AllocateGrowable(front, max_bytes, stream, pages);
    StoragePtr storage = StoragePtr::Adopt(::new (record.release()) PooledStorage(
        manager, placed, 0, MemoryFlags::Default, /*occupants=*/1));
    storage->Use(storage->GetOwnStream());  // which, in a capture, keeps it for the graph
    return storage;
}

void PooledStorage::NoteEarlierUses() noexcept {
    earlier_uses_ = Fence::After(lane_.GetStream()).ticket;
}

void PooledStorage::Destroy() noexcept {
    const bool plain = IsPlain();
    if (!plain || node_ == 0 || IsProcessHalted() ||
        !lane_.FreeBufferInOrder({GetBlock().pointer, node_}, WasTaken())) {
        if (IsForkedChild()) return;
        if (GetBlock().pointer == nullptr) {
            DropParts();
        } else if (const std::optional<FenceSet> fences = Retire()) {
            manager_.FreeBuffer({GetBlock().pointer, node_}, GetSize(), *fences, HasEscaped(),
                                lane_);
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
