#pragma once

#include <memory>

#include "DrvGPU/core/abilities.hpp"
#include "backends/cuda/driver.hpp"

namespace drv_gpu_lib::detail {

class CudaVirtualMemory : public IVirtualMemory {
public:
    explicit CudaVirtualMemory(std::shared_ptr<CudaDriver> driver);

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return page_size_; }
    Allocation ReserveAddresses(std::size_t bytes) override;
    Allocation CommitPages(void* address, std::size_t bytes) override;

private:
    std::shared_ptr<CudaDriver> driver_;
    CUmemAllocationProp properties_{};
    std::size_t page_size_ = 0;
};

/// Lets the device of `accessor` use the present and future mappings of `owner_context`. Enabling
/// peer access does that for ordinary allocations, but not for mapped ones.
void OpenMappingsToPeer(CudaDriver& accessor, void* owner_context);

}  // namespace drv_gpu_lib::detail
