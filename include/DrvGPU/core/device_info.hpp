#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"

namespace drv_gpu_lib {

/// What a device offers for memory with one address on both sides.
struct SharingSupport {
    bool coarse_grain = false;   ///< Host and device take turns.
    bool fine_grain = false;     ///< Both may use it at once.
    bool system = false;         ///< Kernels can use any host pointer.
    bool atomics = false;        ///< Atomic operations are seen by both sides.
    bool stays_on_host = false;  ///< It never migrates: kernels reach it across the link.

    /// Whether the driver moves the pages to the side that uses them.
    [[nodiscard]] bool Migrates() const noexcept { return fine_grain && !stays_on_host; }
};

/// Sizes are in bytes. What the driver does not tell is 0 or empty.
struct DeviceInfo {
    int index = 0;
    std::string name;
    std::string vendor;
    std::string architecture;
    std::string pci_address;
    std::size_t total_memory = 0;
    std::size_t max_allocation = 0;
    bool is_gpu = false;
    /// Host and device share physical memory, so that staging a copy gains nothing.
    bool integrated = false;
    /// Shared memory is pinned for, and usable by, all devices that OpenAllDevices gives with it.
    bool portable_pinned = false;
    unsigned compute_units = 0;
    unsigned warp_size = 0;
    std::size_t local_memory = 0;
    std::size_t l2_cache = 0;
    std::vector<MemoryType> memory_types;
    SharingSupport sharing;

    [[nodiscard]] bool Supports(MemoryType type) const noexcept {
        return std::find(memory_types.begin(), memory_types.end(), type) != memory_types.end();
    }
};

}  // namespace drv_gpu_lib
