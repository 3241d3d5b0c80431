#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/core/allocation.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

/// Memory from one of the calls of system.hpp, as a backend hands it out.
[[nodiscard]] inline Allocation ToAllocation(std::shared_ptr<void> memory, std::size_t bytes) {
    return {{memory.get()}, bytes, std::move(memory)};
}

[[nodiscard]] inline Allocation AllocateHostMemory(std::size_t bytes, std::size_t alignment) {
    return ToAllocation(AllocatePageable(bytes, alignment), bytes);
}

}  // namespace drv_gpu_lib::detail
