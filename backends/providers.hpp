#pragma once

#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/core/errors.hpp"

// How the registry reaches each backend. Both functions throw Unsupported, with the reason, when
// the driver is missing or has no device.

namespace drv_gpu_lib::detail {

struct Provider {
    std::vector<DeviceInfo> (*list)();
    /// `handles` is null unless the application brings its own.
    std::shared_ptr<IBackend> (*open)(int index, const ExternalHandles* handles);
    /// Null where opening the devices one by one comes to the same.
    std::vector<std::shared_ptr<IBackend>> (*open_all)() = nullptr;
};

[[nodiscard]] Provider GetCpuProvider() noexcept;
[[nodiscard]] Provider GetOpenClProvider() noexcept;
[[nodiscard]] Provider GetCudaProvider() noexcept;
[[nodiscard]] Provider GetHipProvider() noexcept;

/// The names of a backend's runtime library, best first.
[[nodiscard]] std::vector<std::string> GetRuntimeNames(BackendType type);
/// Why starting a runtime would end the process, given what it has loaded so far; or null. HIP's
/// library is loaded by then, and not started.
[[nodiscard]] const char* FindClash(BackendType type);

inline void CheckDeviceIndex(BackendType type, int index, std::size_t count) {
    if (index >= 0 && static_cast<std::size_t>(index) < count) return;
    throw InvalidArgument(std::string(ToString(type)) + " has no device " + std::to_string(index) +
                          ": the indices here run from 0 to " + std::to_string(count - 1));
}

}  // namespace drv_gpu_lib::detail
