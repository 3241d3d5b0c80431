#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "DrvGPU/memory/storage.hpp"

namespace drv_gpu_lib::detail {

/// Memory that no pool manages: straight from a driver, or someone else's.
class UnpooledStorage final : public Storage {
public:
    using Storage::Storage;

    [[nodiscard]] static std::shared_ptr<Storage> Allocate(IBackend* backend,
                                                           const AllocationRequest& request) {
        const std::shared_ptr<IBackend> alive = KeepAlive(backend);
        if ((request.flags & MemoryFlags::HostFallback) != 0) {
            throw InvalidArgument("MemoryFlags::HostFallback needs a MemoryManager");
        }
        auto storage = std::make_shared<UnpooledStorage>(alive, BackendStreams::Default(*alive));
        Allocation allocation = AllocateUnpooled(*alive, request);
        storage->Assign(allocation.block, request.size, request.type, request.flags);
        storage->Hold(std::move(allocation.owner));
        return storage;
    }

    ~UnpooledStorage() override {
        if (IsProcessHalted() || !owner_ || (IsOpaque() && !awaited_)) return;
        std::optional<FenceSet> fences = Retire();
        if (fences && !(awaited_ && IsIdleUnseen(*fences)))
            ReleaseAfter(*std::move(fences), std::move(owner_));
    }

    /// `owner` is released after the last use of the memory. `awaited` says that the application
    /// hears of that, so it is neither early for a handle nor later than it has to be.
    void Hold(std::shared_ptr<void> owner, bool awaited = false) noexcept {
        owner_ = std::move(owner);
        awaited_ = awaited;
    }

protected:
    LateRelease MakeLateRelease() override {
        return [owner = owner_](FenceSet fences) mutable {
            ReleaseAfter(std::move(fences), std::move(owner));
        };
    }

private:
    /// Whether the streams are idle, where a poll of a new fence would not show that.
    [[nodiscard]] static bool IsIdleUnseen(const FenceSet& fences) noexcept {
        const auto is_idle = [](const Fence& fence) {
            return !fence.timeline->GetQueue().HasQuickIdleQuery() && fence.timeline->IsIdle();
        };
        bool idle = false;
        Succeeds([&] {
            idle = std::all_of(fences.GetFences().begin(), fences.GetFences().end(), is_idle);
        });
        return idle;
    }

    std::shared_ptr<void> owner_;
    bool awaited_ = false;
};

}  // namespace drv_gpu_lib::detail
