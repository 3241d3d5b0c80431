#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"
#include "tools/cli/output.hpp"

// The part of `drvgpu bench` that runs kernels, and the roofline that follows from it.

namespace drv_gpu_lib::cli {

/// One run of a kernel, as its author has counted and timed it.
struct UserKernel {
    std::string name;
    double flops = 0;
    double bytes = 0;
    double seconds = 0;
};

/// Reads NAME:FLOPS:BYTES:SECONDS, in which the name may hold colons. Throws InvalidArgument.
[[nodiscard]] UserKernel ParseUserKernel(const std::string& text);

/// Gives "groups" and "roofline", or "skipped" with the reason. It uses `room` bytes at most.
[[nodiscard]] Json MeasureProfile(IBackend& backend, std::size_t room,
                                  const std::vector<UserKernel>& kernels);

void PrintProfile(const Json& profile);

}  // namespace drv_gpu_lib::cli
