#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/diagnostics/statistics.hpp"
#include "DrvGPU/memory/memory_type.hpp"

namespace drv_gpu_lib {

/// A request that found no room, even after the pool had waited and trimmed.
struct Shortage {
    std::size_t bytes = 0;
    MemoryType type = MemoryType::Device;
    /// How many times the callback has already been asked about this request.
    unsigned attempt = 0;
};

/// The settings of a MemoryManager. What is left empty comes from the environment variable named
/// beside it, and else has its default.
struct MemoryOptions {
    /// The most that may be held from the driver. By default Device is limited by the device's
    /// memory, Shared by half of the host's, and the others by nothing.
    /// DRVGPU_BUDGET (Device), DRVGPU_PINNED_BUDGET (Shared).
    ByType<std::optional<std::size_t>> budget;
    /// Idle memory above this goes back to the driver at each Synchronize. By default that is
    /// Device memory above a 16th of the device, unless a loop is reusing it, and no other type.
    /// DRVGPU_RELEASE_THRESHOLD (every type).
    ByType<std::optional<std::size_t>> release_threshold;
    /// Device memory to get from the driver at once. DRVGPU_RESERVE.
    std::optional<std::size_t> reserve;
    /// With false, each allocation is the driver's own, as memory checkers need. DRVGPU_POOL.
    std::optional<bool> pooling;
    /// Guard bytes, poison and a quarantine around every block. DRVGPU_CHECK.
    std::optional<bool> checking;
    /// A file to record allocations in. DRVGPU_TRACE.
    std::optional<std::string> trace_path;

    /// Grow in place where the backend can; with false, by slabs. By default only a MemoryPool
    /// grows in place if another GPU has no peer access to this one. DRVGPU_VIRTUAL_MEMORY.
    std::optional<bool> virtual_memory;
    /// How much freed memory may be waiting for the device before an allocation waits for it
    /// instead of growing the pool. Each live Stream may have as much again. Twice the request is
    /// always allowed. Device memory for which no stream was named may have four times as much.
    std::size_t max_pending = 64 * kMiB;
    /// Called, with no lock held, before an allocation fails. True means: memory was freed, try
    /// again. An allocation that it makes itself fails without calling it. It is destroyed with
    /// the manager.
    std::function<bool(const Shortage&)> on_out_of_memory;
    /// A forked child can read all pinned memory, as it can the driver's own. With false it cannot,
    /// and on NVIDIA large blocks are quicker to get.
    bool pinned_in_children = true;
};

struct AllocationOptions {
    MemoryType type = MemoryType::Device;
    /// The memory may be used on this stream at once.
    StreamRef stream = {};
    unsigned flags = MemoryFlags::Default;
    /// A power of two. It has no meaning for an OpenCL Device buffer.
    std::size_t alignment = kMinAlignment;
};

}  // namespace drv_gpu_lib
