#pragma once

// What nvcc provides to every CUDA source, for reading one as host C++.
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

// Without nvcc, Thrust has algorithms only for its host system.
#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_CPP
#include <thrust/system/cpp/execution_policy.h>

namespace thrust::cuda {
using cpp::par;
}  // namespace thrust::cuda
