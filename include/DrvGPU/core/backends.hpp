#pragma once

#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/core/backend_type.hpp"
#include "DrvGPU/core/device_info.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

/// What one backend finds on this machine.
struct BackendStatus {
    BackendType type = BackendType::CPU;
    std::vector<DeviceInfo> devices;
    /// Why `devices` is empty.
    std::string reason;
};

/// Lists the devices of a backend without opening them. AUTO gives the backend it would choose.
[[nodiscard]] DRVGPU_API BackendStatus ProbeBackend(BackendType type);

/// Opens a device. A backend named here never falls back: if it is missing, this throws
/// Unsupported with the reason. An index that it does not have throws InvalidArgument.
[[nodiscard]] DRVGPU_API std::shared_ptr<IBackend> CreateBackend(BackendType type,
                                                                 int device_index = 0);

/// Opens every device of a backend, in the order of their indices. The OpenCL devices of one
/// platform share a context, and with it their Shared and SVM memory.
[[nodiscard]] DRVGPU_API std::vector<std::shared_ptr<IBackend>> CreateAllBackends(BackendType type);

/// An application's own handles. OpenCL needs all three; CUDA and HIP only the stream.
struct ExternalHandles {
    void* context = nullptr;
    void* device = nullptr;
    void* queue = nullptr;
};

/// Opens a device on the application's handles, and never destroys them. The queue becomes the
/// default stream, and may be destroyed after the last call that runs on it.
[[nodiscard]] DRVGPU_API std::shared_ptr<IBackend> AdoptBackend(BackendType type, int device_index,
                                                                const ExternalHandles& handles);

}  // namespace drv_gpu_lib
