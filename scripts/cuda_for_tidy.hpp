#pragma once

// What nvcc provides to every CUDA source, for reading one as host C++.
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

// Without nvcc, Thrust has algorithms only for its host system.
#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_CPP
#include <thrust/system/cpp/execution_policy.h>

namespace thrust::cuda {
using cpp::par;

// NOLINTBEGIN(readability-identifier-naming): the names are Thrust's.
struct par_nosync {
    template <typename Allocator>
    explicit par_nosync(Allocator& /*allocator*/) {}
    [[nodiscard]] auto on(cudaStream_t /*stream*/) const { return *policy; }
    decltype(&par) policy = &par;
};
// NOLINTEND(readability-identifier-naming)
}  // namespace thrust::cuda
