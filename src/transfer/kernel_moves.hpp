#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "src/transfer/engine.hpp"
#include "src/transfer/pump.hpp"

// Many small copies that need no host: by the backend's kernel where that pays, else by its driver.

namespace drv_gpu_lib::detail {

/// Fewer copies than this cost less one by one than a launch, or the driver's batch call, does.
inline constexpr std::size_t kLeastBatch = 8;

/// The channel's kernel, which this loads; or null if it has none or may not use it now.
[[nodiscard]] IMoveKernel* FindMoveKernel(const Channel& channel);

/// Enqueues a box. Gives false, with nothing enqueued, if the kernel cannot take it.
[[nodiscard]] bool MoveBox(const Channel& channel, const Region& dst, Pitch dst_pitch,
                           const Region& src, Pitch src_pitch, Extent extent);

/// Calls `work(packed)`, which enqueues copies from or to `size` bytes of staging. Where the kernel
/// cannot reach staging, `packed` is device memory, and one copy joins the two.
void BringWithinKernelReach(const Channel& channel, Direction direction, const Region& staging,
                            std::size_t size, const std::function<void(const Region&)>& work);

/// Enqueues independent copies, a few thousand at a time.
class DirectCopies {
public:
    explicit DirectCopies(const Channel& channel) noexcept : channel_(channel) {}

    /// At most one end is on the host. A copy that continues the last one joins it.
    void Add(const Region& dst, const Region& src, std::size_t bytes) {
        if (!copies_.empty() && Continues(copies_.back().dst, dst) &&
            Continues(copies_.back().src, src)) {
            copies_.back().bytes += bytes;
            return;
        }
        if (copies_.size() == kMostWaiting) Submit();
        copies_.push_back({dst, src, bytes});
    }

    /// Enqueues those that are still waiting.
    void Submit();

private:
    /// The device starts on these while the host prepares the next, and they stay in its cache.
    static constexpr std::size_t kMostWaiting = 2048;

    [[nodiscard]] bool Continues(const Region& last, const Region& next) const noexcept {
        return last.base == next.base && last.offset + copies_.back().bytes == next.offset;
    }

    const Channel& channel_;
    std::vector<RegionCopy> copies_;
};

}  // namespace drv_gpu_lib::detail
