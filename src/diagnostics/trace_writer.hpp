#pragma once

#include <string>

#include "DrvGPU/detail/core/block_trace.hpp"

namespace drv_gpu_lib::detail {

/// The process's one writer of an allocation trace (docs/trace-format.md) to `path`, so that
/// several managers fill one file. It is never destroyed. "%p" in the path becomes the process id.
/// Throws InvalidArgument if the file cannot be written; a later failure is reported once, and ends
/// the trace.
[[nodiscard]] IBlockTrace& OpenTrace(const std::string& path);

}  // namespace drv_gpu_lib::detail
