// Memory pools, pinning and pointer queries, all over the host's memory.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <initializer_list>
#include <map>

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

constexpr std::size_t kPage = 4096;

enum Pool : std::uint8_t { HostFine = 1, HostArguments, HostCoarse, Local, Device0, Device1 };

hsa_agent_t GetOwner(std::uint64_t pool) {
    return pool < Device0 ? kCpu : kGpus.at(pool - Device0);
}

struct Region {
    std::size_t size;
    Pool pool;
};

struct Regions {
    std::mutex mutex;
    std::map<const std::byte*, Region> allocated;
    /// Pinned ranges may overlap.
    std::multimap<const std::byte*, std::size_t> locked;
    std::map<std::uint64_t, std::size_t> bytes_by_owner;
};

std::uint32_t GetFlags(std::uint64_t pool) {
    if (pool == HostFine) return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
    if (pool != HostArguments) return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
    return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED |
           HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT;
}

void* GetAddressOfPinned(const void* host) {
    static const bool aliased = dlopen("libamdhip64.so.5", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    return FromHandle<void>(ToHandle(host) | (aliased ? kPinnedAlias : 0));
}

hsa_amd_pointer_info_t Examine(const std::byte* pointer) {
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    hsa_amd_pointer_info_t info{};
    const auto describe = [&](hsa_amd_pointer_type_t type, const std::byte* base, std::size_t size,
                              Pool pool) {
        info.type = type;
        info.agentBaseAddress = info.hostBaseAddress = const_cast<std::byte*>(base);
        if (type == HSA_EXT_POINTER_TYPE_LOCKED) info.agentBaseAddress = GetAddressOfPinned(base);
        info.sizeInBytes = size;
        info.agentOwner = GetOwner(pool);
        info.global_flags = GetFlags(pool);
    };
    for (const auto& [base, size] : regions.locked) {
        if (base <= pointer && pointer < base + size)
            describe(HSA_EXT_POINTER_TYPE_LOCKED, base, size, HostCoarse);
    }
    if (auto after = regions.allocated.upper_bound(pointer); after != regions.allocated.begin()) {
        const auto& [base, region] = *--after;
        if (pointer < base + region.size)
            describe(HSA_EXT_POINTER_TYPE_HSA, base, region.size, region.pool);
    }
    return info;
}

}  // namespace

std::size_t GetFreeBytes(hsa_agent_t gpu) {
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    return kDeviceBytes - regions.bytes_by_owner[gpu.handle];
}

extern "C" {

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*callback)(hsa_amd_memory_pool_t, void*), void* data) {
    for (const Pool pool : {HostFine, HostArguments, HostCoarse, Local, Device0, Device1}) {
        const bool own =
            pool == Local ? agent.handle != kCpu.handle : agent.handle == GetOwner(pool).handle;
        if (!own) continue;
        if (const hsa_status_t status = callback({pool}, data); status != HSA_STATUS_SUCCESS)
            return status;
    }
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t memory_pool,
                                          hsa_amd_memory_pool_info_t attribute, void* value) {
    constexpr int kAdvisedGranule = 18;  // from ROCm 6
    const bool local = memory_pool.handle == Local;
    switch (static_cast<int>(attribute)) {
        case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
            return Put(value, local ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
        case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
            return Put(value, GetFlags(memory_pool.handle));
        case HSA_AMD_MEMORY_POOL_INFO_SIZE:
            return Put(value, local ? 16 * kPage : kDeviceBytes);
        case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED:
            return Put(value, !local);
        case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE:
        case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT:
        case kAdvisedGranule:
            return Put(value, kPage);
        default:
            return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}

/// The host is told that it cannot reach the device's memory, so that copies go through queues.
hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent,
                                                hsa_amd_memory_pool_t memory_pool,
                                                hsa_amd_agent_memory_pool_info_t attribute,
                                                void* value) {
    const bool own = agent.handle == GetOwner(memory_pool.handle).handle;
    if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS) return Put(value, own ? 0U : 1U);
    if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO) {
        hsa_amd_memory_pool_link_info_t link{};
        link.link_type = HSA_AMD_LINK_INFO_TYPE_PCIE;
        link.atomic_support_32bit = link.atomic_support_64bit = true;
        link.numa_distance = 20;
        return Put(value, link);
    }
    if (own) return Put(value, HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
    return Put(value, agent.handle != kCpu.handle ? HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT
                                                  : HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
}

/// Each block is a mapping, so that work which is late for its memory ends the process.
hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t memory_pool, std::size_t size,
                                          std::uint32_t /*flags*/, void** ptr) {
    const auto pool = static_cast<Pool>(memory_pool.handle);
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    if (size == 0) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    std::size_t& used = regions.bytes_by_owner[GetOwner(pool).handle];
    if (size > kDeviceBytes - used) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    size = (size + kPage - 1) / kPage * kPage;
    *ptr = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
    if (*ptr == MAP_FAILED) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    regions.allocated.emplace(static_cast<std::byte*>(*ptr), Region{size, pool});
    used += size;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void* ptr) {
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    const auto entry = regions.allocated.extract(static_cast<std::byte*>(ptr));
    if (entry.empty()) return ptr == nullptr ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR;
    regions.bytes_by_owner[GetOwner(entry.mapped().pool).handle] -= entry.mapped().size;
    munmap(ptr, entry.mapped().size);
    return HSA_STATUS_SUCCESS;
}

/// No other process could open it: each has a simulated device of its own.
hsa_status_t hsa_amd_ipc_memory_create(void* ptr, std::size_t /*len*/,
                                       hsa_amd_ipc_memory_t* handle) {
    *handle = {};
    std::memcpy(handle, static_cast<const void*>(&ptr), sizeof ptr);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(std::uint32_t /*num_agents*/,
                                         const hsa_agent_t* /*agents*/,
                                         const std::uint32_t* /*flags*/, const void* /*ptr*/) {
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock_to_pool(void* host_ptr, std::size_t size, hsa_agent_t* /*agents*/,
                                         int /*num_agent*/, hsa_amd_memory_pool_t /*pool*/,
                                         std::uint32_t /*flags*/, void** agent_ptr) {
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    regions.locked.emplace(static_cast<std::byte*>(host_ptr), size);
    *agent_ptr = GetAddressOfPinned(host_ptr);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void* host_ptr) {
    Regions& regions = Immortal<Regions>();
    const std::lock_guard lock(regions.mutex);
    const bool known = !regions.locked.extract(static_cast<std::byte*>(host_ptr)).empty();
    return known ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR;
}

hsa_status_t hsa_amd_pointer_info(const void* ptr, hsa_amd_pointer_info_t* info,
                                  void* (* /*alloc*/)(std::size_t),
                                  std::uint32_t* num_agents_accessible,
                                  hsa_agent_t** /*accessible*/) {
    hsa_amd_pointer_info_t found = Examine(static_cast<const std::byte*>(OnHost(ptr)));
    found.size = std::min<std::uint32_t>(info->size, sizeof found);
    std::memcpy(info, &found, found.size);
    if (num_agents_accessible != nullptr) *num_agents_accessible = 0;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_svm_attributes_set(void* /*ptr*/, std::size_t /*size*/,
                                        hsa_amd_svm_attribute_pair_t* /*attribute_list*/,
                                        std::size_t /*attribute_count*/) {
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_memory_copy(void* dst, const void* src, std::size_t size) {
    Move(dst, src, size);
    return HSA_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace drv_gpu_lib::test::hsa
