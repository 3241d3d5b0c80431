#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <new>

#include "DrvGPU/detail/memory/manager_state.hpp"

namespace drv_gpu_lib::detail {

/// The storage of a buffer from a MemoryManager.
///
/// Note [Buffer records]
/// A buffer is one recycled record: the control block of its shared_ptr with the buffer object in
/// it, and this. The two may die in either order, and the later one returns the record.
class DRVGPU_API PooledStorage final : public Storage {
public:
    /// `Buffer` is a class that is made from a StoragePtr.
    template <typename Buffer>
    [[nodiscard]] static std::shared_ptr<Buffer> MakeBuffer(ManagerState& manager, PoolFront& front,
                                                            std::size_t size,
                                                            const AllocationOptions& options) {
        PooledStorage* const storage = Create(manager, front, size, options, /*occupants=*/2);
        auto buffer = std::allocate_shared<Buffer>(ControlBlockRoom<Buffer>(storage),
                                                   StoragePtr::Adopt(storage));
        // In place of Device memory, it must be ready for kernels.
        if (storage->GetType() != options.type) storage->Unmap();
        return buffer;
    }

    /// With no buffer object, for an arena. That may have outlived its MemoryManager.
    [[nodiscard]] static StoragePtr MakeAlone(ManagerState& manager, PoolFront& front,
                                              std::size_t size, const AllocationOptions& options);
    /// The same for ManagerState::AllocateGrowable.
    [[nodiscard]] static StoragePtr MakeGrowable(ManagerState& manager, PoolFront& front,
                                                 std::size_t max_bytes, StreamRef stream,
                                                 GrowablePages*& pages);

    [[nodiscard]] DeviceContext& GetDevice() const noexcept override {
        return manager_.GetDevice();
    }
    [[nodiscard]] bool IsDriverAllocation() const override {
        return (GetFlags() & MemoryFlags::Dedicated) != 0;
    }

private:
    /// The allocator that gives allocate_shared the rest of the record.
    template <typename T>
    struct ControlBlockRoom {
        // NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): the standard's
        // terms.
        using value_type = T;

        explicit ControlBlockRoom(PooledStorage* beside) noexcept : storage(beside) {}
        template <typename Other>
        ControlBlockRoom(const ControlBlockRoom<Other>& other) noexcept : storage(other.storage) {}

        [[nodiscard]] T* allocate(std::size_t /*count*/) const noexcept {
            static_assert(sizeof(PooledStorage) + sizeof(T) <= kRecordBytes);
            return reinterpret_cast<T*>(storage + 1);
        }
        void deallocate(T* /*room*/, std::size_t /*count*/) const noexcept {
            storage->LeaveRecord();
        }
        /// The record's first cache line is asked for before the second, which points to it, is in.
        template <typename Buffer>
        void destroy(Buffer* buffer) const noexcept {
            __builtin_prefetch(reinterpret_cast<const char*>(buffer) - (kRecordBytes / 2));
            buffer->~Buffer();
        }
        // NOLINTEND(readability-identifier-naming,google-explicit-constructor)

        bool operator==(const ControlBlockRoom& other) const noexcept {
            return storage == other.storage;
        }
        bool operator!=(const ControlBlockRoom& other) const noexcept { return !(*this == other); }

        PooledStorage* storage;
    };

    struct GiveBack {
        void operator()(void* record) const noexcept { ReturnRecord(record); }
    };

    [[nodiscard]] static PooledStorage* Create(ManagerState& manager, PoolFront& front,
                                               std::size_t size, const AllocationOptions& options,
                                               std::uint32_t occupants) {
        // A program that only wraps foreign memory and allocates buffers has no other call that
        // would let go of the former.
        manager.GetDevice().ReleaseFinishedIfAny();
        std::unique_ptr<void, GiveBack> record(TakeRecord());
        const ManagerState::Placement placed =
            manager.Allocate(front, size, options, BlockState::Buffer);
        return ::new (record.release())
            PooledStorage(manager, placed, size, options.flags, occupants);
    }

    PooledStorage(ManagerState& manager, const ManagerState::Placement& placed, std::size_t size,
                  unsigned flags, std::uint32_t occupants) noexcept
        : Storage(placed.block, size, placed.type, flags,
                  placed.lane->GetStream()->IsWholeDevice()),
          manager_(manager),
          lane_(*placed.lane),
          occupants_(occupants),
          node_(placed.block.node) {
        if (placed.block.busy && placed.block.handle != nullptr) NoteEarlierUses();
    }
    // It owns nothing once Destroy has run, and the record outlives that.
    ~PooledStorage() override = default;

    void NoteEarlierUses() noexcept;
    void Destroy() noexcept override;
    [[nodiscard]] const TimelinePtr& GetFirstStream() const noexcept override {
        return lane_.GetStream()->IsWholeDevice() ? GetDevice().GetDefaultStream()
                                                  : lane_.GetStream();
    }
    [[nodiscard]] Fence GetEarlierUses() const noexcept override {
        return {lane_.GetStream(), earlier_uses_};
    }
    LateRelease MakeLateRelease() override {
        return manager_.MakeLateFree(GetBlock(), GetSize(), lane_);
    }
    [[nodiscard]] bool IsFromCapture(Timeline& stream) const override {
        return node_ == 0 && manager_.IsFromCapture(GetBlock().pointer, lane_, stream);
    }

    void LeaveRecord() noexcept {
        const bool alone = occupants_.load(std::memory_order_acquire) == 1;
        if (alone || occupants_.fetch_sub(1) == 1) ReturnRecord(this);
    }

    ManagerState& manager_;
    Lane& lane_;
    Ticket earlier_uses_ = 0;
    std::atomic<std::uint32_t> occupants_;
    const NodeId node_;
};

}  // namespace drv_gpu_lib::detail
