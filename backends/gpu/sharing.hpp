#pragma once

#include <memory>
#include <utility>

#include "backends/gpu/context.hpp"

namespace drv_gpu_lib::detail {

/// Memory and events of CUDA and HIP for other processes.
class GpuSharing : public ISharedMemory, public ISharedEvents {
public:
    explicit GpuSharing(std::shared_ptr<GpuContext> context) noexcept
        : context_(std::move(context)), driver_(&context_->GetDriver()) {}

    std::size_t GetSharedPageSize() override { return driver_->GetSharedPageSize(); }
    SharedAllocation AllocateShareable(std::size_t bytes) override;
    bool CanOpen(SharedKind kind) override {
        return kind == GetSharedKind() && GetSharedPageSize() != 0;
    }
    SharedAllocation OpenShared(const SharedPages& pages) override;

    [[nodiscard]] SharedKind GetSharedKind() const noexcept override {
        return driver_->GetSharedKind();
    }
    std::shared_ptr<ISharedEvent> CreateSharedEvent() override;
    std::shared_ptr<ISharedEvent> OpenSharedEvent(const IpcHandle& handle) override;

private:
    std::shared_ptr<GpuContext> context_;
    GpuDriver* driver_;
};

}  // namespace drv_gpu_lib::detail
