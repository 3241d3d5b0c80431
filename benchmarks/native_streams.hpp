#pragma once

#include <functional>

#include "DrvGPU/core/i_backend.hpp"
#include "tools/workloads/allocator_interface.hpp"

namespace drv_gpu_lib::benchmarks {

/// Makes streams with the vendor's own API, which no Stream wraps. The backend's device must then
/// be current. The result is empty if the benchmarks were built without that API.
[[nodiscard]] std::function<tools::StreamHandle()> FindNativeStreamMaker(IBackend& backend);

}  // namespace drv_gpu_lib::benchmarks
