#pragma once

#include <memory>
#include <string>

#include "DrvGPU/detail/core/trace.hpp"

namespace drv_gpu_lib::detail {

/// The process's one writer of an allocation trace (docs/trace-format.md) to `path`, so that
/// several managers fill one file. It is never destroyed, and keeps its file locked at least while
/// the result is held. "%p" in the path becomes the process id. Throws InvalidArgument if the file
/// cannot be written; a later failure is reported once, and ends the trace.
[[nodiscard]] std::shared_ptr<ITrace> OpenTrace(const std::string& path);

}  // namespace drv_gpu_lib::detail
