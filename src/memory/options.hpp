#pragma once

#include "DrvGPU/memory/memory_options.hpp"

namespace drv_gpu_lib::detail {

/// `options` with every empty field filled in. Throws InvalidArgument for a variable that cannot be
/// read.
[[nodiscard]] MemoryOptions CompleteOptions(MemoryOptions options, const DeviceInfo& device);

}  // namespace drv_gpu_lib::detail
