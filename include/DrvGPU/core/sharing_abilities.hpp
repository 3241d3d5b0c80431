#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/detail/system/api.hpp"

// What a backend may offer for sharing with other processes and APIs. Ask with IBackend::Find.
namespace drv_gpu_lib {

/// Who made a shared object, and so how it is opened. The numbers are sent between processes.
enum class SharedKind : std::uint8_t {
    Host = 1,  ///< Memory is a sealed memfd.
    Cuda = 2,  ///< Memory is the descriptor of a CUDA allocation.
    Hip = 3,   ///< Memory is an IPC handle.
};

/// An IPC handle of CUDA or HIP.
using IpcHandle = std::array<char, 64>;

/// What opens shared pages. It owns nothing.
struct SharedPages {
    SharedKind kind = SharedKind::Host;
    std::size_t size = 0;
    int descriptor = -1;
    IpcHandle handle{};
};

/// Shared pages in this process. The allocation's owner keeps the descriptor open.
struct SharedAllocation {
    Allocation allocation;
    SharedPages pages;
};

/// Device memory that other processes, or other APIs, can use in place.
class DRVGPU_API ISharedMemory {
public:
    static constexpr std::size_t kSlot = 15;
    virtual ~ISharedMemory() = default;

    /// The power of two that shareable sizes are multiples of, or 0 if the device can export none.
    [[nodiscard]] virtual std::size_t GetSharedPageSize() = 0;
    /// Pages that are zero by the time that it returns.
    [[nodiscard]] virtual SharedAllocation AllocateShareable(std::size_t bytes) = 0;

    [[nodiscard]] virtual bool CanOpen(SharedKind kind) = 0;
    /// The kind is one that it can open, but the rest is not to be trusted: it throws unless the
    /// pages have that size. The caller keeps its descriptor.
    [[nodiscard]] virtual SharedAllocation OpenShared(const SharedPages& pages) = 0;
};

/// Pages that lie side by side.
struct PageRun {
    /// From the start of the first to the address that was asked for.
    std::size_t offset = 0;
    std::vector<SharedPages> pages;
};

/// Lends pages of IVirtualMemory to another process, with all that lies in them.
class DRVGPU_API IPageExport {
public:
    static constexpr std::size_t kSlot = 17;
    virtual ~IPageExport() = default;

    /// The pages behind a range. The caller closes their descriptors. Throws Unsupported for other
    /// memory.
    [[nodiscard]] virtual PageRun ExportPages(const void* address, std::size_t bytes) = 0;
    /// Maps them side by side. The caller keeps its descriptors.
    [[nodiscard]] virtual Allocation ImportPages(const std::vector<SharedPages>& pages) = 0;
};

/// An event that every process which has opened it can record and wait for. A wait is for the
/// latest record before it, and for nothing if there was none.
class DRVGPU_API ISharedEvent {
public:
    virtual ~ISharedEvent() = default;

    [[nodiscard]] virtual IpcHandle GetHandle() const noexcept = 0;
    virtual void Record(IQueue& queue) = 0;
    virtual void Precede(IQueue& queue) = 0;
    [[nodiscard]] virtual bool Query() = 0;
    virtual void Wait() = 0;
};

class DRVGPU_API ISharedEvents {
public:
    static constexpr std::size_t kSlot = 16;
    virtual ~ISharedEvents() = default;

    [[nodiscard]] virtual SharedKind GetSharedKind() const noexcept = 0;
    [[nodiscard]] virtual std::shared_ptr<ISharedEvent> CreateSharedEvent() = 0;
    [[nodiscard]] virtual std::shared_ptr<ISharedEvent> OpenSharedEvent(
        const IpcHandle& handle) = 0;
};

}  // namespace drv_gpu_lib
