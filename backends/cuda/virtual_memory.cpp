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
    std::map<CUdeviceptr, const CudaPages*> pages;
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

CUmemAllocationProp DescribeDevicePages(const CudaDriver& driver) {
    const auto has = [&](CUdevice_attribute attribute) {
        int value = 0;
        const CUresult result =
            driver.GetApi().DeviceGetAttribute(&value, attribute, driver.GetInfo().index);
        // That is how a driver answers for an attribute that is newer than itself.
        if (result != CUDA_ERROR_INVALID_VALUE) driver.Check(result, "cuDeviceGetAttribute");
        return value != 0;
    };
    CUmemAllocationProp properties{};
    if (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        properties.requestedHandleTypes = kAsDescriptor;
    if (has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED))
        properties.allocFlags.gpuDirectRDMACapable = 1;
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
    CUresult result = driver->GetApi().MemCreate(&pages->handle_, bytes, &properties, 0);
    // WSL2 claims that its pages can serve RDMA, and then refuses to make such pages.
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY &&
        properties.allocFlags.gpuDirectRDMACapable != 0) {
        CUmemAllocationProp plain = properties;
        plain.allocFlags.gpuDirectRDMACapable = 0;
        result = driver->GetApi().MemCreate(&pages->handle_, bytes, &plain, 0);
    }
    driver->Check(result, "cuMemCreate", bytes);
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

Descriptor CudaPages::Export() const {
    const CudaDriver::Scope scope(*driver_);
    int number = -1;
    driver_->Check(driver_->GetApi().MemExportToShareableHandle(&number, handle_, kAsDescriptor, 0),
                   "cuMemExportToShareableHandle");
    return Descriptor(number);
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
            if (known != table.contexts.end()) known->second.pages.erase(ToCudaAddress(dying));
        }
        const CudaDriver::Scope current(*self->driver_, CudaDriver::Scope::Mode::Release);
        self->driver_->GetApi().MemUnmap(ToCudaAddress(dying), self->bytes_);
    });
    GrantAccess(*driver_, begin, bytes_, driver_->GetInfo().index);

    MappingTable& table = GetMappingTable();
    const std::lock_guard lock(table.mutex);
    ContextMappings& mappings = table.contexts[driver_->GetContext()];
    // We cannot see a program enable peer access, and that would not cover these pages. So every
    // possible peer gets them, as with NCCL's memory. Only one that we have opened must succeed.
    for (const int peer : driver_->GetPeers()) {
        const auto grant = [&] { GrantAccess(*driver_, begin, bytes_, peer); };
        if (std::count(mappings.peers.begin(), mappings.peers.end(), peer) != 0) {
            grant();
        } else {
            Succeeds(grant);
        }
    }
    mappings.pages[begin] = this;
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
      device_pages_(DescribeDevicePages(*driver_)),
      page_size_(FindPageSize(*driver_, device_pages_)) {}

Allocation CudaVirtualMemory::ReserveAddresses(std::size_t bytes) {
    return ReserveCudaAddresses(driver_, bytes, page_size_);
}

Allocation CudaVirtualMemory::CommitPages(void* address, std::size_t bytes) {
    return CudaPages::Create(driver_, bytes, device_pages_)->MapAt(address);
}

Allocation CudaVirtualMemory::CreateHostPages(std::size_t bytes) {
#if CUDA_VERSION >= 12020
    CUmemAllocationProp properties = device_pages_;
    properties.requestedHandleTypes = {};
    properties.allocFlags = {};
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

PageRun CudaVirtualMemory::ExportPages(const void* address, std::size_t bytes) {
    const CUdeviceptr begin = ToCudaAddress(address);
    PageRun run;
    std::vector<Descriptor> descriptors;
    MappingTable& table = GetMappingTable();
    const std::lock_guard lock(table.mutex);
    const auto& mapped = table.contexts[driver_->GetContext()].pages;
    for (CUdeviceptr next = begin; next < begin + bytes;) {
        const auto after = mapped.upper_bound(next);
        const auto entry = after == mapped.begin() ? mapped.end() : std::prev(after);
        if (device_pages_.requestedHandleTypes != kAsDescriptor || entry == mapped.end() ||
            entry->first + entry->second->GetSize() <= next) {
            throw Unsupported("the memory does not lie in pages that can be exported");
        }
        if (run.pages.empty()) run.offset = begin - entry->first;
        const int descriptor = descriptors.emplace_back(entry->second->Export()).Get();
        run.pages.push_back({SharedKind::Cuda, entry->second->GetSize(), descriptor});
        next = entry->first + entry->second->GetSize();
    }
    for (Descriptor& descriptor : descriptors) descriptor.Release();
    return run;
}

Allocation CudaVirtualMemory::ImportPages(const std::vector<SharedPages>& pages) {
    std::size_t bytes = 0;
    for (const SharedPages& part : pages) bytes = SaturatingAdd(bytes, part.size);
    const Allocation addresses = ReserveAddresses(bytes);
    std::vector<Allocation> mappings;
    auto* next = static_cast<std::byte*>(addresses.block.pointer);
    for (const SharedPages& part : pages) {
        mappings.push_back(CudaPages::Import(driver_, part.size, part.descriptor)->MapAt(next));
        next += part.size;
    }
    auto all = std::make_shared<std::vector<Allocation>>(std::move(mappings));
    return {addresses.block, bytes, KeepTogether(addresses.owner, std::move(all))};
}

void OpenMappingsToPeer(CudaDriver& accessor, void* owner_context) {
    const int device = accessor.GetInfo().index;
    MappingTable& table = GetMappingTable();
    const std::lock_guard lock(table.mutex);
    ContextMappings& mappings = table.contexts[owner_context];
    if (std::count(mappings.peers.begin(), mappings.peers.end(), device) != 0) return;
    for (const auto& [address, pages] : mappings.pages) {
        GrantAccess(accessor, address, pages->GetSize(), device);
    }
    mappings.peers.push_back(device);
}

}  // namespace drv_gpu_lib::detail
