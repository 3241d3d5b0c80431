#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/backend_type.hpp"
#include "DrvGPU/core/device_info.hpp"
#include "DrvGPU/core/sharing_abilities.hpp"
#include "DrvGPU/core/stream.hpp"
#include "backends/kernel/move_kernel.hpp"

namespace drv_gpu_lib::detail {

/// What a driver knows about an address.
struct PointerFacts {
    Space space = Space::Pageable;
    int device = 0;
    /// The allocation that holds the address; `size` is 0 where the driver cannot tell. A Pageable
    /// address that has one is reserved, with nothing behind it.
    std::byte* base = nullptr;
    std::size_t size = 0;
};

/// A capture that has not failed.
struct GpuCapture {
    void* graph = nullptr;
    CapturePoint point;
};

/// The usual way to read a list whose length is not known: `read(data, count)` gives the length for
/// null.
template <typename Read>
[[nodiscard]] std::vector<void*> ReadNodes(Read read) {
    std::size_t count = 0;
    read(nullptr, &count);
    std::vector<void*> nodes(count);
    if (count != 0) read(nodes.data(), &count);
    return nodes;
}

struct Rows {
    void* dst;
    std::size_t dst_pitch;
    const void* src;
    std::size_t src_pitch;
    std::size_t width;
    std::size_t height;
};

/// The calls that CUDA and HIP have in common, on one device. Each makes the device current for
/// its duration, and throws on failure. All policy is in GpuBackend, which the two share.
class GpuDriver {
public:
    virtual ~GpuDriver() = default;

    [[nodiscard]] virtual BackendType GetType() const noexcept = 0;
    [[nodiscard]] virtual const DeviceInfo& GetInfo() const noexcept = 0;
    [[nodiscard]] virtual void* GetContext() const noexcept = 0;
    [[nodiscard]] virtual std::shared_ptr<void> MakeCurrent() = 0;
    [[nodiscard]] virtual std::size_t GetFreeMemory() = 0;
    virtual void SynchronizeContext() = 0;
    /// A number that changes when the application resets the device; empty if the driver has none.
    [[nodiscard]] virtual std::optional<std::uint64_t> GetContextId() noexcept {
        return std::nullopt;
    }
    /// Lets this device reach the memory of `peer`, if the hardware can.
    [[nodiscard]] virtual bool EnablePeer(GpuDriver& peer) = 0;

    /// Pinned memory is portable, mapped and coherent.
    [[nodiscard]] virtual void* Allocate(Space space, std::size_t bytes, bool write_combined) = 0;
    virtual void Free(Space space, void* pointer) = 0;
    virtual void Register(void* pointer, std::size_t bytes, bool read_only) = 0;
    virtual void Unregister(void* pointer) = 0;
    /// The address that kernels use for pinned or registered memory.
    [[nodiscard]] virtual void* GetMappedAddress(void* host) = 0;
    [[nodiscard]] virtual PointerFacts Examine(const void* pointer) = 0;
    /// The end of the device pages that were mapped together with this address, or null if it has
    /// none. Reserved addresses are one allocation to Examine, whatever is behind them.
    [[nodiscard]] virtual const std::byte* FindMappingEnd(const void* pointer) = 0;

    /// Priorities have StreamOptions' sign, which is the opposite of both drivers'.
    [[nodiscard]] virtual PriorityRange GetPriorities() = 0;
    [[nodiscard]] virtual void* CreateStream(int priority) = 0;
    virtual void DestroyStream(void* stream) = 0;
    /// Throws InvalidArgument if the driver says that the stream is another context's.
    virtual void CheckStream(void* stream) = 0;
    /// For a stream that the application made. Empty while it is capturing, when the driver would
    /// refuse the call and end the capture, and where the driver has no ids.
    [[nodiscard]] virtual std::optional<std::uint64_t> GetStreamId(void* stream) = 0;
    [[nodiscard]] virtual bool IsCapturing(void* stream) = 0;
    [[nodiscard]] virtual bool QueryStream(void* stream) = 0;
    virtual void FinishStream(void* stream) = 0;
    /// False, with nothing enqueued, if the host has to wait instead.
    [[nodiscard]] virtual bool AwaitEvent(void* stream, void* event) = 0;

    [[nodiscard]] virtual void* CreateEvent(bool timed) = 0;
    virtual void DestroyEvent(void* event) = 0;
    /// CUDA lets a pending event be recorded again; HIP leaves that undefined.
    [[nodiscard]] virtual bool CanRecordPendingEvent() const noexcept = 0;
    virtual void RecordEvent(void* event, void* stream) = 0;
    [[nodiscard]] virtual bool QueryEvent(void* event) = 0;
    virtual void WaitEvent(void* event) = 0;
    [[nodiscard]] virtual float GetMilliseconds(void* start, void* end) = 0;

    virtual void Copy(void* dst, const void* src, std::size_t bytes, void* stream) = 0;
    /// Copy and FinishStream, with the device made current once for both.
    virtual void CopyAndFinish(void* dst, const void* src, std::size_t bytes, void* stream) = 0;
    /// False if the driver refuses the pitches.
    [[nodiscard]] virtual bool CopyRows(const Rows& rows, void* stream) = 0;
    virtual void Fill(void* dst, std::size_t count, std::uint32_t pattern,
                      std::size_t pattern_bytes, void* stream) = 0;

    /// The kernel of backends/kernel, which stays loaded until the process ends; or null if this
    /// driver cannot load it.
    [[nodiscard]] virtual void* FindMoveKernel() = 0;
    virtual void Launch(void* kernel, KernelGrid grid, void** arguments, void* stream) = 0;

    [[nodiscard]] virtual std::optional<GpuCapture> FindCapture(void* stream) = 0;
    [[nodiscard]] virtual std::vector<void*> ListDependencies(void* node) = 0;
    virtual void AddDependencies(void* stream, std::vector<void*> nodes) = 0;
    /// Whether a graph's user objects live as long as it and its instances.
    [[nodiscard]] virtual bool HasUserObjects() const noexcept = 0;
    [[nodiscard]] virtual void* CreateUserObject(void* data, void (*on_end)(void*)) = 0;
    /// Moves the object into the graph, or releases it and throws.
    virtual void GiveToGraph(void* graph, void* object) = 0;

    /// As ISharedMemory, but the pages are not yet zero. Opening an IPC handle in the process that
    /// made it, or twice, is not asked of them.
    [[nodiscard]] virtual SharedKind GetSharedKind() const noexcept = 0;
    [[nodiscard]] virtual std::size_t GetSharedPageSize() = 0;
    [[nodiscard]] virtual SharedAllocation AllocateShareable(std::size_t bytes) = 0;
    [[nodiscard]] virtual SharedAllocation OpenShared(const SharedPages& pages) = 0;
    /// Events for the calls above.
    [[nodiscard]] virtual void* CreateIpcEvent() = 0;
    [[nodiscard]] virtual IpcHandle GetIpcHandle(void* event) = 0;
    [[nodiscard]] virtual void* OpenIpcEvent(const IpcHandle& handle) = 0;

    virtual void Prefetch(void* pointer, std::size_t bytes, Location location, void* stream) = 0;
    /// `advice` is not Reset.
    virtual void Advise(void* pointer, std::size_t bytes, Advice advice, Location location,
                        bool set) = 0;
};

/// For an IpcHandle and a driver's own struct, and for hipDeviceptr_t, which is a pointer on one
/// platform and an integer on the other.
template <typename To, typename From>
[[nodiscard]] To CastBits(const From& from) noexcept {
    // NOLINTBEGIN(bugprone-sizeof-expression): some of these are handles.
    static_assert(sizeof(To) == sizeof(From));
    To to{};
    std::memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
    // NOLINTEND(bugprone-sizeof-expression)
    return to;
}

[[nodiscard]] inline bool IsPerThreadStream(void* stream) noexcept {
    return reinterpret_cast<std::uintptr_t>(stream) == kPerThreadStream;
}

/// Fills in what follows from a device's managed-memory attributes.
inline void SetGpuMemoryTypes(DeviceInfo& info, bool managed, bool concurrent, bool pageable,
                              bool atomics) {
    info.is_gpu = true;
    info.portable_pinned = true;
    info.max_allocation = info.total_memory;
    info.memory_types = {MemoryType::Device, MemoryType::Host, MemoryType::Shared, MemoryType::SVM};
    if (managed) info.memory_types.push_back(MemoryType::Unified);
    info.sharing = {true, managed && concurrent, pageable, managed && concurrent && atomics};
}

}  // namespace drv_gpu_lib::detail
