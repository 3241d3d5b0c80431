#pragma once

#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib {

/// Hands a buffer to kernels for a scope. At its end it waits for them, and the host has the
/// memory back at the same address. Where memory is coherent nothing moves, so portable code puts
/// one around every launch on Shared, SVM or Unified memory. Scopes may overlap. One on a
/// Device buffer, or on a buffer that was unmapped already, only takes it for the stream.
class DeviceAccess {
public:
    /// For kernels on the buffer's own stream.
    explicit DeviceAccess(IMemoryBuffer& buffer) : buffer_(buffer) {
        if (buffer.GetType() == MemoryType::Host) {
            throw InvalidArgument("kernels cannot reach Host memory: use Shared, or copy it");
        }
        if (detail::Storage* const storage = detail::GetStorage(buffer)) {
            storage->BeginAccess();
        } else if (buffer.GetMappedPointer() != nullptr) {
            remap_ = true;
            buffer.Unmap();
        }
    }

    /// For kernels on `stream`.
    DeviceAccess(IMemoryBuffer& buffer, StreamRef stream) : DeviceAccess(buffer) {
        static_cast<void>(buffer.Data(stream));
    }

    DeviceAccess(const DeviceAccess&) = delete;
    DeviceAccess& operator=(const DeviceAccess&) = delete;

    /// A failure, such as a kernel's fault, goes to the error handler.
    ~DeviceAccess() {
        detail::Attempt("~DeviceAccess", [&] {
            if (detail::Storage* const storage = detail::GetStorage(buffer_)) storage->EndAccess();
            if (remap_) buffer_.Map();
        });
    }

    /// The address for kernels.
    template <typename T = void>
    [[nodiscard]] T* Data() const {
        return buffer_.Data<T>();
    }

    /// The cl_mem for kernels in this scope, or null where there is none. Do not retain it.
    [[nodiscard]] cl_mem GetCLMem() const noexcept {
        const detail::Storage* const storage = detail::GetStorage(buffer_);
        return storage == nullptr ? nullptr : static_cast<cl_mem>(storage->GetBlock().handle);
    }

private:
    IMemoryBuffer& buffer_;
    bool remap_ = false;  // for a buffer of another class
};

}  // namespace drv_gpu_lib
