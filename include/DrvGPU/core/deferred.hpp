#pragma once

#include <atomic>
#include <memory>

#include "DrvGPU/core/timeline.hpp"

namespace drv_gpu_lib::detail {

/// Lets go of `held` once `fences` are reached: now if they are, else in a later ReleaseFinished.
/// If they cannot be polled, the device has failed and `held` goes at once.
void ReleaseAfter(FenceSet fences, std::shared_ptr<void> held) noexcept;

/// Keeps `held` until a ReleaseFinished that finds `flag` set. For signals that arrive on a
/// thread that may not call the driver.
void ReleaseWhenSet(std::shared_ptr<const std::atomic<bool>> flag, std::shared_ptr<void> held);

/// Lets go of whatever is ready. It runs destructors, so the caller must hold no lock.
void ReleaseFinished() noexcept;

/// How many objects are being kept.
[[nodiscard]] std::size_t CountHeld() noexcept;

/// Waits for what is held for the streams of a native context, and lets go of it.
void ReleaseDomain(const void* domain) noexcept;

}  // namespace drv_gpu_lib::detail
