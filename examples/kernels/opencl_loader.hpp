#pragma once

#include <CL/cl.h>

#include <string>

#include "DrvGPU/core/errors.hpp"
#include "runtime_library.hpp"

namespace drv_gpu_lib::tools {

[[nodiscard]] inline const RuntimeLibrary& GetClLoader() {
    static const RuntimeLibrary loader({"libOpenCL.so.1", "libOpenCL.so"});
    return loader;
}

/// Throws OutOfMemory or DeviceError unless `result` is CL_SUCCESS.
inline void CheckClResult(cl_int result, const char* call) {
    if (result == CL_SUCCESS) return;
    const std::string message =
        std::string(call) + " failed with OpenCL error " + std::to_string(result);
    if (result == CL_MEM_OBJECT_ALLOCATION_FAILURE || result == CL_OUT_OF_HOST_MEMORY)
        throw OutOfMemory(message);
    throw DeviceError(message, result);
}

}  // namespace drv_gpu_lib::tools

/// The ICD loader's function of that name, looked up once for each place that names it.
#define DRVGPU_CL(name)                                                      \
    ([] {                                                                    \
        static auto* const function =                                        \
            ::drv_gpu_lib::tools::GetClLoader().Find<decltype(name)>(#name); \
        return function;                                                     \
    }())
