#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include "DrvGPU/detail/system/api.hpp"

// The addresses of suspended pools, which have no memory behind them. They are known by address, so
// that slices, adapters and raw pointers are refused as the pool's own buffers are.
namespace drv_gpu_lib::detail {

DRVGPU_API extern std::atomic<std::size_t> suspended_ranges;

/// RequirePresent refuses the range until the result is released.
[[nodiscard]] std::shared_ptr<void> MarkSuspended(const void* begin, std::size_t bytes);
[[nodiscard]] bool IsMarkedSuspended(const void* pointer);
[[noreturn]] void ThrowSuspended();

/// Throws InvalidArgument for an address in a suspended pool. If its pages are moving, it waits.
void RequirePresent(const void* pointer);

}  // namespace drv_gpu_lib::detail
