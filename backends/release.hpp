#pragma once

#include <memory>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {

/// Calls `release` unless the process has halted. A failure is dropped: releases fail when the
/// device is lost, which the call that first met it has reported.
template <typename Release>
void ReleaseQuietly(Release&& release) noexcept {
    if (!IsProcessHalted()) Succeeds(std::forward<Release>(release));
}

/// Owns a driver's handle. If this throws, the handle has been released.
template <typename Release>
[[nodiscard]] std::shared_ptr<void> Own(void* handle, Release release) {
    return {handle, [release = std::move(release)](void* dying) noexcept {
                ReleaseQuietly([&] { release(dying); });
            }};
}

}  // namespace drv_gpu_lib::detail
