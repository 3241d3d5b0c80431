#pragma once

#include <functional>

namespace drv_gpu_lib::detail {

/// Starts a thread that runs until the process ends. It takes no signals, and has the affinity of
/// the process, not that of the thread that happened to need it first.
void StartBackgroundThread(const char* name, std::function<void()> run);

}  // namespace drv_gpu_lib::detail
