#pragma once

#include <memory>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"

namespace drv_gpu_lib {

/// Makes a backend's device the thread's current one for a scope, as cuBLAS, hipFFT and kernel
/// launches expect, and then puts back the one before. OpenCL has no such state: there it does
/// nothing.
class DeviceGuard {
public:
    explicit DeviceGuard(IBackend& backend) : backend_(detail::KeepAlive(&backend)) {
        if (auto* const device = backend.Find<ICurrentDevice>()) current_ = device->MakeCurrent();
    }
    DeviceGuard(const DeviceGuard&) = delete;
    DeviceGuard& operator=(const DeviceGuard&) = delete;
    ~DeviceGuard() = default;

private:
    std::shared_ptr<IBackend> backend_;
    std::shared_ptr<void> current_;
};

namespace detail {

inline void RequireVendor(const IBackend& backend, BackendType vendor) {
    if (backend.GetType() == vendor) return;
    throw InvalidArgument(backend.Describe() + " has no " + ToString(vendor) + " handles");
}

}  // namespace detail
}  // namespace drv_gpu_lib
