#pragma once

#include <hip/hip_runtime_api.h>

#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/interop/device_guard.hpp"

// A HIP backend's handles with their own types. Each throws InvalidArgument for another backend.

namespace drv_gpu_lib {

/// The default stream.
[[nodiscard]] inline hipStream_t GetHipStream(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::ROCm);
    return static_cast<hipStream_t>(backend.GetNativeQueue());
}

[[nodiscard]] inline hipStream_t GetHipStream(const Stream& stream) {
    detail::RequireVendor(stream.GetBackend(), BackendType::ROCm);
    return stream.GetNative<hipStream_t>();
}

}  // namespace drv_gpu_lib
