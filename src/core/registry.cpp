#include <array>
#include <atomic>
#include <optional>

#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib {
namespace {

std::optional<detail::Provider> FindProvider(BackendType type) {
#ifdef DRVGPU_HAS_CUDA
    if (type == BackendType::CUDA) return detail::GetCudaProvider();
#endif
#ifdef DRVGPU_HAS_HIP
    if (type == BackendType::ROCm) return detail::GetHipProvider();
#endif
#ifdef DRVGPU_HAS_OPENCL
    if (type == BackendType::OPENCL) return detail::GetOpenClProvider();
#endif
    if (type == BackendType::CPU) return detail::GetCpuProvider();
    return std::nullopt;
}

detail::Provider GetProvider(BackendType type) {
    detail::RequireRunningProcess();
    if (type > BackendType::AUTO)
        throw InvalidArgument("the library has no backend of that BackendType");
    if (const std::optional<detail::Provider> provider = FindProvider(type)) return *provider;
    throw Unsupported("it is not built into this library: its headers were missing at build time");
}

/// Gives a provider's reason the name of its backend.
template <typename Action>
auto Naming(BackendType type, Action action) {
    const detail::HeldReports reports;
    try {
        return action();
    } catch (const Unsupported& error) {
        throw Unsupported(std::string(ToString(type)) + " is not available: " + error.what());
    }
}

BackendStatus ProbeNamed(BackendType type) {
    const detail::HeldReports reports;
    BackendStatus status{type, {}, {}};
    try {
        status.devices = GetProvider(type).list();
    } catch (const std::runtime_error& error) {
        status.reason = error.what();
    }
    return status;
}

void WarnIfPassedOver(BackendType type) {
    static std::array<std::atomic<bool>, 4> warned{};
    if (FindProvider(type) || warned.at(static_cast<std::size_t>(type)).exchange(true)) return;
    if (!detail::SharedLibrary::IsInstalled(detail::GetRuntimeNames(type))) return;
    detail::ReportError("warning", std::string("the ") + ToString(type) +
                                       " runtime is installed, but this library was built "
                                       "without its headers and cannot use it");
}

BackendType Choose(BackendType type) {
    if (type != BackendType::AUTO) return type;
    if (const std::optional<std::string> name = detail::GetEnvironment("DRVGPU_BACKEND")) {
        try {
            type = ParseBackendType(*name);
        } catch (const InvalidArgument& error) {
            throw InvalidArgument(std::string("DRVGPU_BACKEND: ") + error.what());
        }
        if (type != BackendType::AUTO) return type;
    }
    for (const BackendType next : {BackendType::CUDA, BackendType::ROCm, BackendType::OPENCL}) {
        if (const char* const clash =
                next == BackendType::OPENCL ? detail::FindClash(next) : nullptr) {
            detail::ReportError("warning", std::string("the automatic choice leaves out OpenCL: ") +
                                               clash + "; set DRVGPU_BACKEND=opencl to use it");
            break;
        }
        if (!ProbeNamed(next).devices.empty()) return next;
        WarnIfPassedOver(next);
    }
    return BackendType::CPU;
}

}  // namespace

BackendType ParseBackendType(std::string_view name) {
    const std::string lower = detail::ToLower(detail::TrimSpace(name));
    if (lower == "opencl") return BackendType::OPENCL;
    if (lower == "hip" || lower == "rocm") return BackendType::ROCm;
    if (lower == "cuda") return BackendType::CUDA;
    if (lower == "cpu") return BackendType::CPU;
    if (lower == "auto") return BackendType::AUTO;
    throw InvalidArgument("'" + std::string(name) +
                          "' is not a backend: choose cuda, hip, opencl, cpu or auto");
}

BackendStatus ProbeBackend(BackendType type) {
    return ProbeNamed(Choose(type));
}

std::shared_ptr<IBackend> CreateBackend(BackendType type, int device_index) {
    const BackendType chosen = Choose(type);
    return Naming(chosen, [&] { return GetProvider(chosen).open(device_index, nullptr); });
}

std::vector<std::shared_ptr<IBackend>> CreateAllBackends(BackendType type) {
    const BackendType chosen = Choose(type);
    return Naming(chosen, [&] {
        const detail::Provider provider = GetProvider(chosen);
        if (provider.open_all != nullptr) return provider.open_all();
        std::vector<std::shared_ptr<IBackend>> backends;
        for (const DeviceInfo& device : provider.list())
            backends.push_back(provider.open(device.index, nullptr));
        return backends;
    });
}

std::shared_ptr<IBackend> AdoptBackend(BackendType type, int device_index,
                                       const ExternalHandles& handles) {
    if (type == BackendType::AUTO || type == BackendType::CPU) {
        throw InvalidArgument("only OpenCL, CUDA and HIP handles can be adopted");
    }
    return Naming(type, [&] { return GetProvider(type).open(device_index, &handles); });
}

}  // namespace drv_gpu_lib
