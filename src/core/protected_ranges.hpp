#pragma once

#include <optional>

#include "DrvGPU/core/allocation.hpp"

namespace drv_gpu_lib::detail {

/// Makes IBackend::Free refuse the addresses of `allocation` for as long as it lives.
void ProtectFromRawFree(Allocation& allocation, MemoryType type);

/// The type of the memory at `pointer`, if a pool or a buffer of this library holds it.
[[nodiscard]] std::optional<MemoryType> FindProtected(const void* pointer);
/// Whether it is such memory, and a cl_mem in place of an address.
[[nodiscard]] bool IsProtectedHandle(const void* pointer);

}  // namespace drv_gpu_lib::detail
