#pragma once

#include <string>

namespace drv_gpu_lib::detail {

/// Something that keeps memory of a device for later, and gives it up when others find none.
class IMemoryHolder {
public:
    virtual ~IMemoryHolder() = default;

    /// With `wait`, also what was freed and is still in use.
    virtual void ReleaseIdle(bool wait) = 0;
    /// For a message: "manager on CUDA device 0 holds 2 GiB." Empty if it holds nothing.
    [[nodiscard]] virtual std::string DescribeHolding() = 0;
};

}  // namespace drv_gpu_lib::detail
