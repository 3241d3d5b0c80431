// Addresses and pages obtained apart. ROCm 5.2's headers lack all of this, and later ones give the
// handles types of their own, so each function is tied to its symbol by name.

#include <sys/mman.h>

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {

hsa_status_t Reserve(void** address, std::size_t size, std::uint64_t hint,
                     std::uint64_t flags) asm("hsa_amd_vmem_address_reserve");
hsa_status_t ReserveAligned(void** address, std::size_t size, std::uint64_t hint,
                            std::uint64_t alignment,
                            std::uint64_t flags) asm("hsa_amd_vmem_address_reserve_align");
hsa_status_t Unreserve(void* address, std::size_t size) asm("hsa_amd_vmem_address_free");
hsa_status_t CreatePages(hsa_amd_memory_pool_t pool, std::size_t size, int type,
                         std::uint64_t flags, void** handle) asm("hsa_amd_vmem_handle_create");
hsa_status_t ReleasePages(void* handle) asm("hsa_amd_vmem_handle_release");
hsa_status_t MapPages(void* address, std::size_t size) asm("hsa_amd_vmem_map");
hsa_status_t UnmapPages(void* address, std::size_t size) asm("hsa_amd_vmem_unmap");
hsa_status_t GrantAccess(void* address, std::size_t size) asm("hsa_amd_vmem_set_access");

namespace {

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

hsa_status_t ToStatus(bool worked) {
    return worked ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

}  // namespace

hsa_status_t Reserve(void** address, std::size_t size, std::uint64_t /*hint*/,
                     std::uint64_t flags) {
    // With a flag, ROCm 7 asks for ordinary host memory, which it hands out as managed.
    *address =
        mmap(nullptr, size, flags != 0 ? PROT_READ | PROT_WRITE : PROT_NONE, kUnbacked, -1, 0);
    return ToStatus(*address != MAP_FAILED);
}
hsa_status_t ReserveAligned(void** address, std::size_t size, std::uint64_t hint,
                            std::uint64_t /*alignment*/, std::uint64_t flags) {
    return Reserve(address, size, hint, flags);
}
hsa_status_t Unreserve(void* address, std::size_t size) {
    return ToStatus(munmap(address, size) == 0);
}

/// The allocation only counts against the device: the contents live where the pages are mapped.
hsa_status_t CreatePages(hsa_amd_memory_pool_t pool, std::size_t size, int /*type*/,
                         std::uint64_t /*flags*/, void** handle) {
    return hsa_amd_memory_pool_allocate(pool, size, 0, handle);
}
hsa_status_t ReleasePages(void* handle) {
    return hsa_amd_memory_pool_free(handle);
}

hsa_status_t MapPages(void* address, std::size_t size) {
    return ToStatus(mmap(address, size, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0) != MAP_FAILED);
}
/// As in the real library through ROCm 7.2, the pages stay in the process.
hsa_status_t UnmapPages(void* address, std::size_t size) {
    return ToStatus(mprotect(address, size, PROT_NONE) == 0);
}
hsa_status_t GrantAccess(void* address, std::size_t size) {
    return ToStatus(mprotect(address, size, PROT_READ | PROT_WRITE) == 0);
}

}  // namespace drv_gpu_lib::test::hsa
