#pragma once

#include <cstddef>

#include "DrvGPU/detail/memory/stored_buffer.hpp"
#include "DrvGPU/detail/storage/unpooled.hpp"

namespace drv_gpu_lib {

/// A cl_mem of another library, as a Device buffer. Sub-buffers, buffers that bar the host and
/// buffers of other contexts all work. No MemoryManager counts it.
class ExternalCLBufferAdapter : public detail::StoredBuffer {
public:
    /// Covers the first `size` bytes, and retains the handle. With `take_ownership` it also takes
    /// over the caller's reference. The owner must finish its own work on the buffer first.
    /// Throws InvalidArgument for a null handle, an image or too large a size; the caller then
    /// still has its reference.
    ExternalCLBufferAdapter(IBackend* backend, cl_mem external_buffer, std::size_t size,
                            bool take_ownership = false)
        : ExternalCLBufferAdapter(backend, external_buffer, size, take_ownership, StreamRef()) {}

    /// The same, with copies and waits in order on the owner's queue.
    ExternalCLBufferAdapter(IBackend* backend, cl_mem external_buffer, std::size_t size,
                            bool take_ownership, StreamRef owner_queue)
        : StoredBuffer(
              detail::WrapHandle(backend, external_buffer, size, take_ownership, owner_queue)) {}

    /// A queue in the place of `take_ownership` would be taken for true.
    template <typename Queue>
    ExternalCLBufferAdapter(IBackend* backend, cl_mem external_buffer, std::size_t size,
                            Queue* queue) = delete;

    using StoredBuffer::GetCLMem;

    /// Whether the handle can be used: always, until the process exits or forks.
    [[nodiscard]] bool IsValid() const {
        return detail::GetStorage(*this)->GetBlock().handle != nullptr &&
               !detail::IsProcessHalted();
    }
};

}  // namespace drv_gpu_lib
