#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/detail/memory/stored_buffer.hpp"
#include "DrvGPU/detail/storage/unpooled.hpp"

namespace drv_gpu_lib {

/// A buffer of any memory type. One from a MemoryManager is pooled and counted; one constructed
/// here comes straight from the driver. Either may be dropped while the device still uses it.
class GPUBuffer : public detail::StoredBuffer {
public:
    /// Keeps `backend` alive if that is held in a shared_ptr, as DrvGPU's is.
    /// Throws OutOfMemory, Unsupported, InvalidArgument or DeviceError.
    GPUBuffer(IBackend* backend, std::size_t size, MemoryType type = MemoryType::Device)
        : StoredBuffer(detail::AllocateUnpooled(backend, {size, type})) {}

    explicit GPUBuffer(detail::StoragePtr storage) noexcept : StoredBuffer(std::move(storage)) {}

    using StoredBuffer::GetCLMem;

    /// The whole of a foreign buffer, which is retained. The caller keeps its own reference.
    [[nodiscard]] static std::shared_ptr<GPUBuffer> FromCLMem(IBackend* backend,
                                                              cl_mem cl_mem_object) {
        return std::make_shared<GPUBuffer>(
            detail::WrapHandle(backend, cl_mem_object, std::nullopt, /*consume=*/false, {}));
    }
};

}  // namespace drv_gpu_lib
