#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "backends/opencl/context.hpp"

namespace drv_gpu_lib::detail {

/// The kernel of backends/kernel, built from its source. It reaches only cl_mem objects.
class ClMoveKernel : public IMoveKernel {
public:
    explicit ClMoveKernel(std::shared_ptr<ClContext> context) noexcept
        : kernel_context_(std::move(context)) {}

    bool LoadMoveKernel() override;
    bool IsInKernelReach(const Region& region, bool written) override;
    void LaunchMove(IQueue& queue, const MoveLaunch& launch) override;

private:
    void Build();

    std::shared_ptr<ClContext> kernel_context_;
    std::once_flag built_;
    ClRef<cl_kernel> kernel_;
    std::size_t group_size_ = 1;
    std::mutex arguments_;  // A cl_kernel has one set of them.
};

}  // namespace drv_gpu_lib::detail
