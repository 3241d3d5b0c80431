#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "DrvGPU/detail/memory/stored_buffer.hpp"
#include "DrvGPU/detail/storage/unpooled.hpp"

namespace drv_gpu_lib {

struct ExternalOptions {
    /// The owner's stream, on which copies and waits are then ordered. Without one, the owner must
    /// finish its own work on the memory first.
    StreamRef stream;
    /// What the caller takes the memory for. Where the driver knows better, the pointer is refused.
    /// OpenCL cannot tell, so SVM must be named here; it starts out on the device's side.
    /// Name Host for memory of which another library has registered only the start.
    std::optional<MemoryType> type;
    /// Free it with the vendor's own call after its last use.
    bool take_ownership = false;
    /// Or call this after its last use. That may be later than the adapter's end, on any thread.
    /// It is not called once the process is exiting, nor in a forked child. It may call the
    /// library; other deleters that are waiting then run after it.
    std::function<void(void*)> deleter;
    /// See IsReadOnly.
    bool read_only = false;
};

/// Memory that someone else allocated, as a buffer: device, pinned, managed, SVM or ordinary host
/// memory, from its start or from within. The type, the device and the extent come from the driver.
/// No MemoryManager counts it.
class ExternalPointerAdapter : public detail::StoredBuffer {
public:
    /// Throws InvalidArgument for a wrong size, type or device; the caller then still owns the
    /// memory.
    ExternalPointerAdapter(IBackend* backend, void* pointer, std::size_t size,
                           ExternalOptions options = {})
        : StoredBuffer(detail::WrapPointer(
              backend, pointer, size,
              {options.type, options.take_ownership, std::move(options.deleter), options.stream})) {
        if (options.read_only) detail::GetStorage(*this)->MarkReadOnly();
    }

    /// Whether there is a pointer to use: until the process exits or forks, unless it is null.
    [[nodiscard]] bool IsValid() const {
        return detail::GetStorage(*this)->GetBlock().pointer != nullptr &&
               !detail::IsProcessHalted();
    }
};

namespace detail {

template <BackendType kVendor>
class VendorPointerAdapter : public ExternalPointerAdapter {
public:
    VendorPointerAdapter(IBackend* backend, void* pointer, std::size_t size,
                         bool take_ownership = false, StreamRef owner_stream = {})
        : ExternalPointerAdapter(Require(backend), pointer, size,
                                 {owner_stream, std::nullopt, take_ownership, nullptr}) {}
    /// A stream in the place of `take_ownership` would be taken for true.
    template <typename Native>
    VendorPointerAdapter(IBackend* backend, void* pointer, std::size_t size,
                         Native* stream) = delete;

private:
    static IBackend* Require(IBackend* backend) {
        if (backend == nullptr || backend->GetType() == kVendor) return backend;
        throw InvalidArgument(std::string("a ") + ToString(kVendor) + " pointer needs a " +
                              ToString(kVendor) + " backend, not " + backend->Describe());
    }
};

}  // namespace detail

/// The counterparts of ExternalCLBufferAdapter, with the same arguments, for a pointer from
/// cudaMalloc or hipMalloc and their kin.
using ExternalCUDABufferAdapter = detail::VendorPointerAdapter<BackendType::CUDA>;
using ExternalHIPBufferAdapter = detail::VendorPointerAdapter<BackendType::ROCm>;

}  // namespace drv_gpu_lib
