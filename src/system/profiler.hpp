#pragma once

#include "DrvGPU/detail/system/range_ids.hpp"

// Ranges for Nsight, through NVTX, and for rocprof, through rocTX.

namespace drv_gpu_lib::detail {

/// The range is named "DrvGPU: ", `what` and `name`. With no profiler attached, neither call does
/// more than look at a flag. Ranges need not nest.
[[nodiscard]] RangeIds BeginRange(const char* what, const char* name = "") noexcept;
void EndRange(RangeIds range) noexcept;

class ProfilerRange {
public:
    explicit ProfilerRange(const char* what) noexcept : range_(BeginRange(what)) {}
    ProfilerRange(const ProfilerRange&) = delete;
    ProfilerRange& operator=(const ProfilerRange&) = delete;
    ~ProfilerRange() { EndRange(range_); }

private:
    RangeIds range_;
};

}  // namespace drv_gpu_lib::detail
