#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib {

/// Pins host memory that the application already has, so that copies of it are direct and truly
/// asynchronous. Pinning is slow: it pays for memory that is copied several times.
class HostRegistration {
public:
    /// The memory must outlive the registration. It may be a file that is mapped for reading; a
    /// private mapping then gets its own copy of the pages. Throws InvalidArgument if it is pinned
    /// already, and Unsupported on OpenCL, which has no such call.
    HostRegistration(IBackend& backend, const void* pointer, std::size_t bytes)
        : backend_(detail::KeepAlive(&backend)) {
        auto* const ability = backend.Find<IHostRegistration>();
        if (ability == nullptr) {
            throw Unsupported(backend.Describe() +
                              " cannot register host memory; allocate Shared memory instead");
        }
        if (bytes == 0) return;
        if (pointer == nullptr) throw InvalidArgument("the pointer to register is null");
        detail::CheckRange(0, bytes, detail::kLargestRequest);
        pinned_ = ability->RegisterHostMemory(const_cast<void*>(pointer), bytes);
    }

    HostRegistration(HostRegistration&&) noexcept = default;
    HostRegistration& operator=(HostRegistration&& other) noexcept {
        HostRegistration old(std::move(other));
        std::swap(backend_, old.backend_);
        std::swap(pinned_, old.pinned_);
        return *this;
    }

    /// Waits for the device, since any stream may be using the memory. As with cudaHostUnregister,
    /// the work of other devices on it must be finished.
    ~HostRegistration() {
        if (!pinned_.owner || detail::IsProcessHalted()) return;
        detail::Attempt("~HostRegistration",
                        [&] { detail::DeviceContext::Of(*backend_).FenceDeviceOrGiveUp(); });
    }

    /// The address for kernels, which may differ from the host's.
    template <typename T = void>
    [[nodiscard]] T* GetDevicePointer() const noexcept {
        return static_cast<T*>(pinned_.block.pointer);
    }

private:
    std::shared_ptr<IBackend> backend_;
    Allocation pinned_;
};

}  // namespace drv_gpu_lib
