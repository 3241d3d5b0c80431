#pragma once

#include <cstdint>
#include <string_view>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

enum class BackendType : std::uint8_t {
    OPENCL,
    ROCm,
    CUDA,
    CPU,
    /// The first present of CUDA, ROCm, OpenCL and CPU, unless DRVGPU_BACKEND names one.
    AUTO,
    /// What a backend of your own reports, unless it hands out one of the above's native handles.
    Custom,
    HIP = ROCm,
};

[[nodiscard]] constexpr const char* ToString(BackendType type) noexcept {
    switch (type) {
        case BackendType::OPENCL:
            return "OpenCL";
        case BackendType::ROCm:
            return "HIP";
        case BackendType::CUDA:
            return "CUDA";
        case BackendType::CPU:
            return "CPU";
        case BackendType::AUTO:
            return "auto";
        case BackendType::Custom:
            return "custom";
    }
    return "invalid";
}

/// Reads "opencl", "hip", "rocm", "cuda", "cpu" or "auto" in any case. Throws InvalidArgument.
[[nodiscard]] DRVGPU_API BackendType ParseBackendType(std::string_view name);

}  // namespace drv_gpu_lib
