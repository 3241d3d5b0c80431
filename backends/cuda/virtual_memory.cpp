#include "backends/cuda/virtual_memory.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/release.hpp"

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

/// One physical allocation and its mapping. It undoes however much of Map succeeded.
class Pages {
public:
    Pages(std::shared_ptr<CudaDriver> driver, CUdeviceptr address, std::size_t bytes) noexcept
        : driver_(std::move(driver)), address_(address), bytes_(bytes) {}
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    ~Pages() {
        ReleaseQuietly([&] {
            {
                MappingTable& table = GetMappingTable();
                const std::lock_guard lock(table.mutex);
                const auto known = table.contexts.find(driver_->GetContext());
                if (known != table.contexts.end()) known->second.sizes.erase(address_);
            }
            const CudaDriver::Scope scope(*driver_, CudaDriver::Scope::Mode::Release);
            if (mapped_) driver_->GetApi().MemUnmap(address_, bytes_);
            if (created_) driver_->GetApi().MemRelease(handle_);
        });
    }

    void Map(const CUmemAllocationProp& properties) {
        const CudaDriver::Scope scope(*driver_);
        const CudaApi& api = driver_->GetApi();
        driver_->Check(api.MemCreate(&handle_, bytes_, &properties, 0), "cuMemCreate", bytes_);
        created_ = true;
        driver_->Check(api.MemMap(address_, bytes_, 0, handle_, 0), "cuMemMap", bytes_);
        mapped_ = true;
        GrantAccess(*driver_, address_, bytes_, properties.location.id);

        MappingTable& table = GetMappingTable();
        const std::lock_guard lock(table.mutex);
        ContextMappings& mappings = table.contexts[driver_->GetContext()];
        for (const int peer : mappings.peers) GrantAccess(*driver_, address_, bytes_, peer);
        mappings.sizes[address_] = bytes_;
    }

private:
    std::shared_ptr<CudaDriver> driver_;
    CUdeviceptr address_;
    std::size_t bytes_;
    CUmemGenericAllocationHandle handle_ = 0;
    bool created_ = false;
    bool mapped_ = false;
};

}  // namespace

CudaVirtualMemory::CudaVirtualMemory(std::shared_ptr<CudaDriver> driver)
    : driver_(std::move(driver)) {
    const CudaApi& api = driver_->GetApi();
    const int device = driver_->GetInfo().index;
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = device;
    int supported = 0;
    driver_->Check(api.DeviceGetAttribute(
                       &supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device),
                   "cuDeviceGetAttribute");
    if (supported == 0) return;
    driver_->Check(api.MemGetAllocationGranularity(&page_size_, &properties_,
                                                   CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                   "cuMemGetAllocationGranularity");
    if (!IsPowerOfTwo(page_size_)) page_size_ = 0;
}

Allocation CudaVirtualMemory::ReserveAddresses(std::size_t bytes) {
    const CudaDriver::Scope scope(*driver_);
    CUdeviceptr address = 0;
    driver_->Check(driver_->GetApi().MemAddressReserve(&address, bytes, page_size_, 0, 0),
                   "cuMemAddressReserve", bytes);
    void* const pointer = reinterpret_cast<void*>(address);
    return {{pointer}, bytes, Own(pointer, [driver = driver_, bytes](void* dying) {
                const CudaDriver::Scope current(*driver, CudaDriver::Scope::Mode::Release);
                driver->GetApi().MemAddressFree(ToCudaAddress(dying), bytes);
            })};
}

Allocation CudaVirtualMemory::CommitPages(void* address, std::size_t bytes) {
    auto pages = std::make_shared<Pages>(driver_, ToCudaAddress(address), bytes);
    pages->Map(properties_);
    return {{address}, bytes, std::move(pages)};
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
