#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

namespace drv_gpu_lib::benchmarks {

inline void CheckRuntime(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

}  // namespace drv_gpu_lib::benchmarks
