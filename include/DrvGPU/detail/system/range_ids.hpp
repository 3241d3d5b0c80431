#pragma once

#include <cstdint>

namespace drv_gpu_lib::detail {

/// The number that each profiler gave to a range.
struct RangeIds {
    std::uint64_t nvtx = 0;
    std::uint64_t roctx = 0;
};

}  // namespace drv_gpu_lib::detail
