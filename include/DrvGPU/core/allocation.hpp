#pragma once

#include <cstddef>
#include <memory>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

/// The hand-over of memory that host and device cannot use at once. Both calls are idempotent,
/// block until they have taken effect, and keep the address. The caller has waited for the work
/// that uses the memory.
class DRVGPU_API IMapping {
public:
    virtual ~IMapping() = default;

    virtual void Map() = 0;
    virtual void Unmap() = 0;
    [[nodiscard]] virtual bool IsMapped() const noexcept = 0;
};

/// The ways to reach a block of memory. It owns nothing.
struct Block {
    /// The address; for an OpenCL Device buffer, its cl_mem.
    void* pointer = nullptr;
    /// The cl_mem, where there is one.
    void* handle = nullptr;
    /// Null where memory is coherent, or the host cannot reach it.
    IMapping* mapping = nullptr;
};

/// Memory from a driver, released with the last copy of `owner`. The owner keeps alive what it
/// needs, and may outlive its backend.
struct Allocation {
    Block block;
    std::size_t size = 0;
    std::shared_ptr<void> owner;

    /// Whether `pointer` is an opaque handle. Those may be released while queued work uses them.
    [[nodiscard]] bool IsOpaque() const noexcept {
        return block.handle != nullptr && block.handle == block.pointer;
    }
};

struct AllocationRequest {
    std::size_t size = 0;
    MemoryType type = MemoryType::Device;
    unsigned flags = MemoryFlags::Default;
    std::size_t alignment = kMinAlignment;
    /// See MemoryOptions::pinned_in_children.
    bool pinned_in_children = true;
};

}  // namespace drv_gpu_lib
