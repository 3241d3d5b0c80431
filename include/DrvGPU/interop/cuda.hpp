#pragma once

#include <cuda.h>

#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/interop/device_guard.hpp"

// A CUDA backend's handles with their own types; a CUstream is a cudaStream_t. Each throws
// InvalidArgument for another backend.

namespace drv_gpu_lib {

[[nodiscard]] inline CUcontext GetCudaContext(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::CUDA);
    return static_cast<CUcontext>(backend.GetNativeContext());
}

/// The default stream. The legacy one is named outright, since 0 depends on a compiler flag.
[[nodiscard]] inline CUstream GetCudaStream(const IBackend& backend) {
    detail::RequireVendor(backend, BackendType::CUDA);
    void* const native = backend.GetNativeQueue();
    return native == nullptr ? CU_STREAM_LEGACY : static_cast<CUstream>(native);
}

[[nodiscard]] inline CUstream GetCudaStream(const Stream& stream) {
    detail::RequireVendor(stream.GetBackend(), BackendType::CUDA);
    return stream.GetNative<CUstream>();
}

}  // namespace drv_gpu_lib
