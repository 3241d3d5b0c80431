#pragma once

#include <cstddef>
#include <string>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {

/// Throws OutOfMemory or DeviceError for a call that failed. `bytes` may be 0.
[[noreturn]] inline void ThrowDriverError(const char* call, std::size_t bytes,
                                          const std::string& device, const std::string& error,
                                          int code, bool exhausted) {
    const std::string message =
        std::string(call) + (bytes == 0 ? "" : " of " + FormatBytes(bytes)) + " failed" +
        (device.empty() ? "" : " on " + device) + ": " + error + " (" + std::to_string(code) + ")";
    if (exhausted) throw OutOfMemory(message);
    throw DeviceError(message, code);
}

}  // namespace drv_gpu_lib::detail
