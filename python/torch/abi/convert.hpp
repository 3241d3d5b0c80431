#pragma once

#include <torch/headeronly/version.h>

#define DRVGPU_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))
#if !DRVGPU_TORCH_SINCE(11)
#error "DrvGPU's allocator needs PyTorch 2.11 or later"
#endif

#include <c10/cuda/CUDACachingAllocator.h>

#include "python/torch/interface.hpp"

// Between PyTorch's types and those of interface.hpp.
namespace drv_gpu_lib::pytorch {

namespace caching = c10::cuda::CUDACachingAllocator;

[[noreturn]] inline void RefuseFeature(const char* name) {
    C10_THROW_ERROR(NotImplementedError,
                    c10::str("DrvGPU's allocator does not serve ", name, ": run without it"));
}

[[nodiscard]] inline c10::CachingAllocator::Stat ToStat(const Count& count) noexcept {
    c10::CachingAllocator::Stat stat;
    stat.current = count.current;
    stat.peak = count.peak;
    stat.allocated = count.added;
    stat.freed = count.removed;
    return stat;
}

[[nodiscard]] inline c10::CachingAllocator::StatArray ToStats(const Counts& counts) noexcept {
    return {ToStat(counts[0]), ToStat(counts[1]), ToStat(counts[2])};
}

/// The id of an external stream is its handle.
[[nodiscard]] inline StreamName ToName(c10::cuda::CUDAStream stream) {
    void* const handle = stream.stream();
    const bool external = handle != nullptr && reinterpret_cast<void*>(stream.id()) == handle;
    return {handle, stream.device_index(), !external};
}

[[nodiscard]] inline std::shared_ptr<c10::GatheredContext> ToContext(const Context& context) {
    return std::static_pointer_cast<c10::GatheredContext>(context);
}

/// With an inactive block in each gap.
[[nodiscard]] inline caching::SegmentInfo ToSegmentInfo(const Segment& segment) {
    caching::SegmentInfo info;
    info.device = static_cast<c10::DeviceIndex>(segment.device);
    info.address = segment.address;
    info.total_size = segment.size;
    info.stream = segment.stream;
    info.is_large = !segment.is_small;
    info.is_expandable = !segment.is_foreign;
    info.registration_counter = segment.serial;
    info.owner_private_pool_id = segment.pool;
    std::uintptr_t next = segment.address;
    const auto skip_to = [&](std::uintptr_t address) {
        if (address != next) info.blocks.emplace_back().size = address - next;
    };
    for (const BlockInfo& block : segment.blocks) {
        skip_to(block.address);
        caching::BlockInfo& live = info.blocks.emplace_back();
        live.size = block.size;
        live.requested_size = block.requested;
        live.allocated = live.active = true;
        live.context_when_allocated = ToContext(block.context);
        info.requested_size += block.requested;
        info.allocated_size += block.size;
        next = block.address + block.size;
    }
    skip_to(segment.address + segment.size);
    info.active_size = info.allocated_size;
    return info;
}

}  // namespace drv_gpu_lib::pytorch
