#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/storage/storage.hpp"

// Storage that no pool manages. Each keeps its backend alive if that is held in a shared_ptr. If
// one that wraps foreign memory throws, the caller still owns what it passed.

namespace drv_gpu_lib::detail {

/// Straight from the driver.
[[nodiscard]] DRVGPU_API StoragePtr AllocateUnpooled(IBackend* backend,
                                                     const AllocationRequest& request);

/// Without `size`, the whole buffer. `consume` also takes over the caller's reference.
[[nodiscard]] DRVGPU_API StoragePtr WrapHandle(IBackend* backend, void* handle,
                                               std::optional<std::size_t> size, bool consume,
                                               StreamRef stream,
                                               std::function<void(void*)> deleter = nullptr);

struct PointerClaim {
    std::optional<MemoryType> type;
    bool take_ownership = false;
    std::function<void(void*)> deleter;
    StreamRef stream;
};

[[nodiscard]] DRVGPU_API StoragePtr WrapPointer(IBackend* backend, void* pointer, std::size_t size,
                                                PointerClaim claim);

}  // namespace drv_gpu_lib::detail
