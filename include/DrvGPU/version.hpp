#pragma once

#include "DrvGPU/detail/system/api.hpp"

// The build reads the project's version from these three lines.
// NOLINTBEGIN(modernize-macro-to-enum): they are for the preprocessor.
#define DRVGPU_VERSION_MAJOR 0
#define DRVGPU_VERSION_MINOR 2
#define DRVGPU_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

namespace drv_gpu_lib {

/// The version of the library that is running, as "major.minor.patch".
[[nodiscard]] DRVGPU_API const char* GetVersion() noexcept;

}  // namespace drv_gpu_lib
