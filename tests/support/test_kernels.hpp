#pragma once

#include <functional>
#include <memory>

#include "tools/workloads/kernels.hpp"

namespace drv_gpu_lib::test {

/// Runs work in the order of a stream, for devices that have no compiler.
using HostLauncher = std::function<void(void* stream, std::function<void()> work)>;

/// The kernels "add", "set_slowly" and "poke", compiled for the backend.
[[nodiscard]] std::unique_ptr<tools::Kernels> CompileTestKernels(IBackend& backend);
/// The same three as host functions.
[[nodiscard]] std::unique_ptr<tools::Kernels> EmulateTestKernels(HostLauncher launcher);

}  // namespace drv_gpu_lib::test
