#pragma once

#include <optional>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/sharing_abilities.hpp"

// The shareable memory of this process, whether it was allocated here or received.
namespace drv_gpu_lib::detail {

/// Freed pages keep their descriptor until their streams are done, so no more than this may wait.
inline constexpr std::size_t kMostPendingShares = 32;

/// The size of the pages for `bytes` of shareable memory. Throws Unsupported.
[[nodiscard]] std::size_t MeasureShareable(IBackend& backend, std::size_t bytes);

/// Lets FindSharedPages know of the memory for as long as the result lives.
[[nodiscard]] Allocation ListSharedPages(const SharedAllocation& shared);
/// The pages that start at `pointer`.
[[nodiscard]] std::optional<SharedPages> FindSharedPages(const void* pointer);

/// Host memory as ISharedMemory hands it out. It is in pages of this size.
inline constexpr std::size_t kSharedHostPage = 4 * kKiB;
[[nodiscard]] SharedAllocation AllocateSharedHostPages(std::size_t bytes);
[[nodiscard]] SharedAllocation OpenSharedHostPages(const SharedPages& pages);

}  // namespace drv_gpu_lib::detail
