#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "DrvGPU/core/sharing_abilities.hpp"
#include "backends/opencl/context.hpp"
#include "backends/opencl/memory.hpp"

namespace drv_gpu_lib::detail {

/// Buffers over shared pages: the host's, on a device that works in them, and CUDA's.
class ClSharing : public ISharedMemory {
public:
    /// `memory` outlives it, and need not be constructed yet.
    ClSharing(std::shared_ptr<ClContext> context, ClMemory* memory) noexcept
        : context_(std::move(context)), memory_(memory) {}

    std::size_t GetSharedPageSize() override;
    SharedAllocation AllocateShareable(std::size_t bytes) override;
    bool CanOpen(SharedKind kind) override;
    SharedAllocation OpenShared(const SharedPages& pages) override;

private:
    [[nodiscard]] bool WorksInHostMemory();
    [[nodiscard]] SharedAllocation Wrap(const SharedAllocation& host);
    [[nodiscard]] SharedAllocation Import(const SharedPages& pages);

    std::shared_ptr<ClContext> context_;
    ClMemory* memory_;
    std::mutex mutex_;
    std::optional<bool> works_in_host_memory_;
};

}  // namespace drv_gpu_lib::detail
