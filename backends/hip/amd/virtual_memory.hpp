#pragma once

#include <memory>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "backends/hip/driver.hpp"
#include "src/core/address_ranges.hpp"

namespace drv_gpu_lib::detail {

/// The addresses that this process has reserved through us.
[[nodiscard]] AddressRanges& GetAmdReservations();

/// Off, with a page size of 0, unless DRVGPU_HIP_VIRTUAL_MEMORY is 1. If it is, a runtime or device
/// that cannot do it is refused.
class AmdVirtualMemory : public IVirtualMemory {
public:
    explicit AmdVirtualMemory(std::shared_ptr<HipDriver> driver);

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return page_size_; }
    Allocation ReserveAddresses(std::size_t bytes) override;
    Allocation CommitPages(void* address, std::size_t bytes) override;

private:
    std::shared_ptr<HipDriver> driver_;
    HipPageProperties properties_;
    /// The device, and each that can be its peer. Enabling peer access does not cover mappings.
    std::vector<HipAccess> users_;
    std::size_t page_size_ = 0;
};

}  // namespace drv_gpu_lib::detail
