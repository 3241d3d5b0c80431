#include "backends/cuda/virtual_memory.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/release.hpp"
#include "src/system/keep_together.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct ContextMappings {
    std::vector<int> peers;
    std::map<CUdeviceptr, std::size_t> sizes;
};

/// Process-wide, like the peer access that it mirrors.
struct MappingTable {
    std::mutex mutex;
    std::map<void*, ContextMappings> contexts;
};

MappingTable& GetMappingTable() {
    static auto* const table = new MappingTable;
    return *table;
}

void GrantAccess(const CudaDriver& driver, CUdeviceptr address, std::size_t bytes, int device) {
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    driver.Check(driver.GetApi().MemSetAccess(address, bytes, &access, 1), "cuMemSetAccess", bytes);
}

/// `alignment` is 0 for the driver's page size.
Allocation ReserveCudaAddresses(const std::shared_ptr<CudaDriver>& driver, std::size_t bytes,
                                std::size_t alignment) {
    const CudaDriver::Scope scope(*driver);
    CUdeviceptr address = 0;
    driver->Check(driver->GetApi().MemAddressReserve(&address, bytes, alignment, 0, 0),
                  "cuMemAddressReserve", bytes);
    void* const pointer = reinterpret_cast<void*>(address);
    return {{pointer}, bytes, Own(pointer, [driver, bytes](void* dying) {
                const CudaDriver::Scope current(*driver, CudaDriver::Scope::Mode::Release);
                driver->GetApi().MemAddressFree(ToCudaAddress(dying), bytes);
            })};
}

}  // namespace

CUmemAllocationProp DescribeDevicePages(const CudaDriver& driver) noexcept {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = driver.GetInfo().index;
    return properties;
}

std::size_t FindPageSize(const CudaDriver& driver, const CUmemAllocationProp& properties) {
    const CudaApi& api = driver.GetApi();
    int supported = 0;
    driver.Check(
        api.DeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                               driver.GetInfo().index),
        "cuDeviceGetAttribute");
    if (supported == 0) return 0;
    std::size_t page = 0;
    driver.Check(
        api.MemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "cuMemGetAllocationGranularity");
    return IsPowerOfTwo(page) ? page : 0;
}

std::shared_ptr<CudaPages> CudaPages::Create(const std::shared_ptr<CudaDriver>& driver,
                                             std::size_t bytes,
                                             const CUmemAllocationProp& properties) {
    const CudaDriver::Scope scope(*driver);
    auto pages = std::make_shared<CudaPages>(driver, bytes);
    driver->Check(driver->GetApi().MemCreate(&pages->handle_, bytes, &properties, 0), "cuMemCreate",
                  bytes);
    pages->held_ = true;
    return pages;
}

std::shared_ptr<CudaPages> CudaPages::Import(const std::shared_ptr<CudaDriver>& driver,
                                             std::size_t bytes, int descriptor) {
    const CudaDriver::Scope scope(*driver);
    auto pages = std::make_shared<CudaPages>(driver, bytes);
    driver->Check(
        driver->GetApi().MemImportFromShareableHandle(
            &pages->handle_, reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor)),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "cuMemImportFromShareableHandle");
    pages->held_ = true;
    return pages;
}

CudaPages::~CudaPages() {
    if (!held_) return;
    ReleaseQuietly([&] {
        const CudaDriver::Scope scope(*driver_, CudaDriver::Scope::Mode::Release);
        driver_->GetApi().MemRelease(handle_);
    });
}

Allocation CudaPages::MapAt(void* address) {
    const CudaDriver::Scope scope(*driver_);
    const CUdeviceptr begin = ToCudaAddress(address);
    driver_->Check(driver_->GetApi().MemMap(begin, bytes_, 0, handle_, 0), "cuMemMap", bytes_);
    std::shared_ptr<void> mapping = Own(address, [self = shared_from_this()](void* dying) {
        {
            MappingTable& table = GetMappingTable();
            const std::lock_guard lock(table.mutex);
            const auto known = table.contexts.find(self->driver_->GetContext());
            if (known != table.contexts.end()) known->second.sizes.erase(ToCudaAddress(dying));
        }
        const CudaDriver::Scope current(*self->driver_, CudaDriver::Scope::Mode::Release);
        self->driver_->GetApi().MemUnmap(ToCudaAddress(dying), self->bytes_);
    });
    GrantAccess(*driver_, begin, bytes_, driver_->GetInfo().index);

    MappingTable& table = GetMappingTable();
    const std::lock_guard lock(table.mutex);
    ContextMappings& mappings = table.contexts[driver_->GetContext()];
    for (const int peer : mappings.peers) GrantAccess(*driver_, begin, bytes_, peer);
    mappings.sizes[begin] = bytes_;
    return {{address}, bytes_, std::move(mapping)};
}

Allocation CudaPages::MapAnywhere() {
    const Allocation addresses = ReserveCudaAddresses(driver_, bytes_, 0);
    const Allocation mapped = MapAt(addresses.block.pointer);
    // The owner points to these pages, so that they can be mapped again.
    return {mapped.block, bytes_, {KeepTogether(addresses.owner, mapped.owner), this}};
}

CudaVirtualMemory::CudaVirtualMemory(std::shared_ptr<CudaDriver> driver)
    : driver_(std::move(driver)),
      page_size_(FindPageSize(*driver_, DescribeDevicePages(*driver_))) {}

Allocation CudaVirtualMemory::ReserveAddresses(std::size_t bytes) {
    return ReserveCudaAddresses(driver_, bytes, page_size_);
}

Allocation CudaVirtualMemory::CommitPages(void* address, std::size_t bytes) {
    return CudaPages::Create(driver_, bytes, DescribeDevicePages(*driver_))->MapAt(address);
}

Allocation CudaVirtualMemory::CreateHostPages(std::size_t bytes) {
#if CUDA_VERSION >= 12020
    CUmemAllocationProp properties = DescribeDevicePages(*driver_);
    int nearest = 0;
    const CUresult known = driver_->GetApi().DeviceGetAttribute(
        &nearest, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, properties.location.id);
    if (known != CUDA_ERROR_INVALID_VALUE) {
        driver_->Check(known, "cuDeviceGetAttribute");
        properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(nearest, 0)};
        try {
            return CudaPages::Create(driver_, bytes, properties)->MapAnywhere();
        } catch (const DeviceError& error) {
            if (error.GetCode() != CUDA_ERROR_NOT_SUPPORTED &&
                error.GetCode() != CUDA_ERROR_INVALID_VALUE)
                throw;
        }
    }
#endif
    throw Unsupported(
        "cannot put " + FormatBytes(bytes) +
        " of host pages at device addresses: that needs CUDA 12.2, and a system that allows it");
}

Allocation CudaVirtualMemory::MapHostPages(void* address, const Allocation& pages) {
    return static_cast<CudaPages*>(pages.owner.get())->MapAt(address);
}

void OpenMappingsToPeer(CudaDriver& accessor, void* owner_context) {
    const int device = accessor.GetInfo().index;
    MappingTable& table = GetMappingTable();
    const std::lock_guard lock(table.mutex);
    ContextMappings& mappings = table.contexts[owner_context];
    if (std::count(mappings.peers.begin(), mappings.peers.end(), device) != 0) return;
    for (const auto& [address, bytes] : mappings.sizes) {
        GrantAccess(accessor, address, bytes, device);
    }
    mappings.peers.push_back(device);
}

}  // namespace drv_gpu_lib::detail
