#pragma once

#include <cstdint>
#include <memory>

#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib {

/// Hands a buffer to kernels for a scope. At its end it waits for them, and the host has the
/// memory back at the same address. Where memory is coherent nothing moves. SetKernelArgument needs
/// none. Scopes may overlap. One on a Device buffer, or on a buffer that was unmapped already, only
/// takes it for the stream. It keeps the memory alive; only a buffer of a class of your own must
/// outlive it.
class DeviceAccess {
public:
    /// For kernels on the buffer's own stream; on any stream, if none was named for it.
    explicit DeviceAccess(IMemoryBuffer& buffer) : DeviceAccess(buffer, Begin()) {
        if (storage_) static_cast<void>(storage_->TakePointer());
    }

    /// For kernels on `stream`.
    DeviceAccess(IMemoryBuffer& buffer, StreamRef stream) : DeviceAccess(buffer, Begin()) {
        static_cast<void>(buffer.GetCLMemFor(stream));
    }

    DeviceAccess(const DeviceAccess&) = delete;
    DeviceAccess& operator=(const DeviceAccess&) = delete;

    /// A failure, such as a kernel's fault, goes to the error handler.
    ~DeviceAccess() {
        detail::Attempt("~DeviceAccess", [&] {
            if (storage_) storage_->EndAccess();
            if (remap_) buffer_.Map();
        });
    }

    /// The address for kernels.
    template <typename T = void>
    [[nodiscard]] T* Data() const {
        return storage_ ? static_cast<T*>(storage_->GetBlock().pointer) : buffer_.Data<T>();
    }

    /// The cl_mem for kernels in this scope, or null where there is none. It is borrowed.
    [[nodiscard]] cl_mem GetCLMem() const noexcept {
        return storage_ ? static_cast<cl_mem>(storage_->GetBlock().handle) : nullptr;
    }

private:
    enum class Begin : std::uint8_t {};

    DeviceAccess(IMemoryBuffer& buffer, Begin /*tag*/) : buffer_(buffer) {
        if (buffer.GetType() == MemoryType::Host) {
            throw InvalidArgument("kernels cannot reach Host memory: use Shared, or copy it");
        }
        if (detail::Storage* const storage = detail::GetStorage(buffer)) {
            storage_ = detail::StoragePtr(storage);
            storage->BeginAccess();
        } else if (buffer.GetMappedPointer() != nullptr) {
            remap_ = true;
            buffer.Unmap();
        }
    }

    detail::StoragePtr storage_;
    // For a buffer of another class:
    IMemoryBuffer& buffer_;
    bool remap_ = false;
};

}  // namespace drv_gpu_lib
