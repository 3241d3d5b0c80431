#pragma once

#include <chrono>

#include "DrvGPU/core/backend_type.hpp"
#include "tools/cli/output.hpp"

namespace drv_gpu_lib::cli {

/// Runs every check on one device, in a child process, and gives {"libraries", "checks"} as
/// `check --json` prints them. A crash fails the check that it ends, and a new child goes on.
[[nodiscard]] Json CheckDevice(BackendType type, int index, std::chrono::seconds timeout);

}  // namespace drv_gpu_lib::cli
