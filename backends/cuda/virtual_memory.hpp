#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/sharing_abilities.hpp"
#include "backends/cuda/driver.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {

inline constexpr auto kAsDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Pages of the device. They can be exported, which costs nothing, wherever the device allows it.
[[nodiscard]] CUmemAllocationProp DescribeDevicePages(const CudaDriver& driver);
/// 0 if the device has no virtual memory.
[[nodiscard]] std::size_t FindPageSize(const CudaDriver& driver,
                                       const CUmemAllocationProp& properties);

/// One physical allocation, which can be mapped only whole. Each mapping keeps it.
class CudaPages : public std::enable_shared_from_this<CudaPages> {
public:
    [[nodiscard]] static std::shared_ptr<CudaPages> Create(
        const std::shared_ptr<CudaDriver>& driver, std::size_t bytes,
        const CUmemAllocationProp& properties);
    [[nodiscard]] static std::shared_ptr<CudaPages> Import(
        const std::shared_ptr<CudaDriver>& driver, std::size_t bytes, int descriptor);
    CudaPages(std::shared_ptr<CudaDriver> driver, std::size_t bytes) noexcept
        : driver_(std::move(driver)), bytes_(bytes) {}
    CudaPages(const CudaPages&) = delete;
    CudaPages& operator=(const CudaPages&) = delete;
    ~CudaPages();

    [[nodiscard]] std::size_t GetSize() const noexcept { return bytes_; }
    [[nodiscard]] Descriptor Export() const;
    [[nodiscard]] Allocation MapAt(void* address);
    /// At addresses of their own.
    [[nodiscard]] Allocation MapAnywhere();

private:
    std::shared_ptr<CudaDriver> driver_;
    std::size_t bytes_;
    CUmemGenericAllocationHandle handle_ = 0;
    bool held_ = false;
};

class CudaVirtualMemory : public IVirtualMemory, public IHostPages, public IPageExport {
public:
    explicit CudaVirtualMemory(std::shared_ptr<CudaDriver> driver);

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return page_size_; }
    Allocation ReserveAddresses(std::size_t bytes) override;
    Allocation CommitPages(void* address, std::size_t bytes) override;
    [[nodiscard]] bool IsOpenToAllDevices() const noexcept override {
        return driver_->GetPeers().size() + 1 == driver_->CountDevices();
    }

    Allocation CreateHostPages(std::size_t bytes) override;
    Allocation MapHostPages(void* address, const Allocation& pages) override;

    PageRun ExportPages(const void* address, std::size_t bytes) override;
    Allocation ImportPages(const std::vector<SharedPages>& pages) override;

private:
    std::shared_ptr<CudaDriver> driver_;
    CUmemAllocationProp device_pages_;
    std::size_t page_size_;
};

/// Lets the device of `accessor` use the present and future mappings of `owner_context`. Enabling
/// peer access does that for ordinary allocations, but not for mapped ones.
void OpenMappingsToPeer(CudaDriver& accessor, void* owner_context);

}  // namespace drv_gpu_lib::detail
