#pragma once

#include <string>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/detail/system/range_ids.hpp"

namespace drv_gpu_lib {

/// Names the allocations that this thread makes during a scope, from any MemoryManager. The name
/// shows in statistics, traces, leak reports, error messages and profilers. The newest open tag
/// counts. Tags may end in any order, each on the thread that made it.
class DRVGPU_API ScopedTag {
public:
    explicit ScopedTag(std::string name);
    ScopedTag(const ScopedTag&) = delete;
    ScopedTag& operator=(const ScopedTag&) = delete;
    ~ScopedTag();

    /// The newest open tag of this thread, or null.
    [[nodiscard]] static const std::string* GetCurrent() noexcept;

private:
    std::string name_;
    ScopedTag* outer_;
    detail::RangeIds range_;
};

}  // namespace drv_gpu_lib
