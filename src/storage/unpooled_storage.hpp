#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/storage/storage.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib::detail {

/// Memory that no pool manages: straight from a driver, or someone else's.
class UnpooledStorage final : public Storage {
public:
    struct Source {
        std::shared_ptr<IBackend> backend;
        StreamRef stream;
        /// Released after the last use of the memory.
        std::shared_ptr<void> owner;
        bool foreign = false;
        /// The application hears of that release, so it must be neither early for a handle nor
        /// later than it has to be.
        bool awaited = false;
        /// The release does nothing, so it need not wait.
        bool borrowed = false;
    };

    [[nodiscard]] static StoragePtr Make(const Block& block, std::size_t size, MemoryType type,
                                         unsigned flags, Source source) {
        return StoragePtr::Adopt(new UnpooledStorage(block, size, type, flags, std::move(source)));
    }

    [[nodiscard]] DeviceContext& GetDevice() const noexcept override { return device_; }
    [[nodiscard]] bool IsDriverAllocation() const override {
        return !source_.foreign || !FindProtected(GetBlock().pointer);
    }

private:
    UnpooledStorage(const Block& block, std::size_t size, MemoryType type, unsigned flags,
                    Source source)
        : Storage(block, size, type, flags,
                  DeviceContext::Of(*source.backend).NamesNoStream(source.stream)),
          device_(DeviceContext::Of(*source.backend)),
          source_(std::move(source)),
          stream_(source_.stream.Resolve(*source_.backend)) {}
    ~UnpooledStorage() override = default;

    void Destroy() noexcept override {
        if (IsForkedChild()) return;
        if (!source_.owner || (IsOpaque() && !source_.awaited)) {
            DropParts();
        } else if (std::optional<FenceSet> fences = Retire();
                   fences && !source_.borrowed && !(source_.awaited && IsIdleUnseen(*fences))) {
            device_.ReleaseAfter(*std::move(fences), std::move(source_.owner));
        }
        delete this;
    }

    [[nodiscard]] const TimelinePtr& GetFirstStream() const noexcept override { return stream_; }

    LateRelease MakeLateRelease() override {
        return [context = device_.GetShared(), owner = source_.owner](FenceSet fences) mutable {
            context->GetDeferred().ReleaseAfter(std::move(fences), std::move(owner));
        };
    }

    /// Whether the streams are idle, where a poll of a new fence would not show that.
    [[nodiscard]] static bool IsIdleUnseen(const FenceSet& fences) noexcept {
        const auto is_idle = [](const Fence& fence) {
            return !fence.timeline->IsTransient() &&
                   !fence.timeline->GetQueue().HasQuickIdleQuery() && fence.timeline->IsIdle();
        };
        bool idle = false;  // If they cannot be asked, the release is deferred as any other.
        Succeeds([&] { idle = std::all_of(fences.begin(), fences.end(), is_idle); });
        return idle;
    }

    DeviceContext& device_;
    Source source_;
    TimelinePtr stream_;
};

}  // namespace drv_gpu_lib::detail
