#pragma once

#include <cstddef>

namespace drv_gpu_lib::detail {

/// How a driver behaves, where the layers above it have to know.
struct BackendTraits {
    /// Device memory is named by a handle, which the driver cannot tell from an address.
    bool device_memory_is_handle = false;
    /// Kernels get Shared memory by a handle, not by the host's address.
    bool shared_memory_is_handle = false;
    /// The driver finds out by itself what kind of memory an address in a copy is.
    bool recognises_pointers = false;
    /// SVM that cannot be carved stays mapped for the host until a buffer hands it over.
    bool maps_coarse_memory = false;
    /// DeviceInfo::max_allocation holds for every type but Host, not only for Device.
    bool limits_every_allocation = false;
    /// Releasing Device memory is quick, so a cache of it can afford to be tight.
    bool releases_cheaply = false;
    /// Released memory stays with the driver until its queues are done with it.
    bool releases_lazily = false;
    /// Allocating SVM or Unified memory breaks a graph capture.
    bool managed_breaks_captures = false;
    /// A borrowed queue keeps its handle valid, whatever the application does with it.
    bool retains_streams = false;
    /// IdentifyStream gives a reliable key only for a stream that is not capturing a graph.
    bool identifies_outside_captures = false;
    /// An event of a timed queue comes after the earlier work of every queue of the context.
    bool timed_events_cover_device = false;
    /// The reference count of a handle includes the queued work that uses it.
    bool counts_queued_uses = false;
    /// No aligned range of this size holds both device memory and ordinary host memory.
    std::size_t address_granule = 4096;
    /// Backends with the same value here, if it is not null, can name each other's managed memory.
    const void* address_space = nullptr;
    /// A wait for the whole device breaks the captures of all devices with the same value here, if
    /// it is not null.
    const void* capture_scope = nullptr;

    /// Whether the driver can tell when no queue of the context is using a handle.
    [[nodiscard]] bool SeesEveryUse() const noexcept {
        return timed_events_cover_device || counts_queued_uses;
    }
};

/// For a backend that lacks this, the traits follow from IsDivisible and IHandleImport.
class ITraits {
public:
    virtual ~ITraits() = default;

    [[nodiscard]] virtual BackendTraits GetTraits() const noexcept = 0;
};

}  // namespace drv_gpu_lib::detail
