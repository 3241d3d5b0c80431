#include <algorithm>

#include "DrvGPU/drv_gpu.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"

namespace drv_gpu_lib::cli {
namespace {

const char* GetSvmLevel(const DeviceInfo& device) {
    return ToString(SVMCapabilities::Of(device).GetBestSVMType());
}

Json DescribeAsJson(const DeviceInfo& device) {
    Json types = Json::array();
    for (const MemoryType type : device.memory_types) types.push_back(ToString(type));
    return {{"index", device.index},
            {"name", device.name},
            {"vendor", device.vendor},
            {"architecture", device.architecture},
            {"pci_address", device.pci_address},
            {"is_gpu", device.is_gpu},
            {"integrated", device.integrated},
            {"total_memory", device.total_memory},
            {"max_allocation", device.max_allocation},
            {"compute_units", device.compute_units},
            {"warp_size", device.warp_size},
            {"local_memory", device.local_memory},
            {"l2_cache", device.l2_cache},
            {"memory_types", types},
            {"svm", GetSvmLevel(device)},
            {"svm_atomics", device.sharing.atomics}};
}

void PrintDevice(const DeviceInfo& device) {
    const char* const kind = device.integrated ? "integrated GPU" : "discrete GPU";
    std::cout << "  " << device.index << ": " << device.name << "\n     "
              << (device.is_gpu ? kind : "not a GPU") << ", " << device.vendor << ", "
              << device.architecture << (device.pci_address.empty() ? "" : ", PCI ")
              << device.pci_address << "\n     " << FormatBytes(device.total_memory)
              << " of memory, " << FormatBytes(device.max_allocation) << " in one allocation, "
              << device.compute_units << " compute units\n     memory types:";
    for (const MemoryType type : device.memory_types) std::cout << ' ' << ToString(type);
    std::cout << "\n     SVM: " << GetSvmLevel(device)
              << (device.sharing.atomics ? ", with atomics" : "") << '\n';
}

std::vector<BackendStatus> ProbeAll() {
    return {ProbeBackend(BackendType::CUDA), ProbeBackend(BackendType::ROCm),
            ProbeBackend(BackendType::OPENCL), ProbeBackend(BackendType::CPU)};
}

bool HasGpu(const std::vector<BackendStatus>& backends) {
    return std::any_of(backends.begin(), backends.end(), [](const BackendStatus& backend) {
        return std::any_of(backend.devices.begin(), backend.devices.end(),
                           [](const DeviceInfo& device) { return device.is_gpu; });
    });
}

/// With a backend or a device named, only that, and it must exist.
std::vector<BackendStatus> Survey(const CommonArguments& arguments) {
    if (!arguments.backend && !arguments.device) return ProbeAll();
    const std::shared_ptr<IBackend> backend = arguments.OpenBackend();
    if (!arguments.device) return {ProbeBackend(backend->GetType())};
    return {{backend->GetType(), {backend->GetDeviceInfo()}, {}}};
}

}  // namespace

std::string GetCpuNotice(const DeviceInfo& device) {
    if (device.is_gpu) return {};
    return std::string(HasGpu(ProbeAll()) ? "This device is not a GPU" : "No GPU was found") +
           ": these figures are a CPU's, and say nothing of the speed on a GPU.\n";
}

void RunInfo(const CommonArguments& arguments) {
    const std::vector<BackendStatus> backends = Survey(arguments);
    const char* const chosen = ToString(ProbeBackend(BackendType::AUTO).type);
    if (arguments.json) {
        Json list = Json::array();
        for (const BackendStatus& backend : backends) {
            Json devices = Json::array();
            for (const DeviceInfo& device : backend.devices)
                devices.push_back(DescribeAsJson(device));
            list.push_back({{"name", ToString(backend.type)},
                            {"available", !backend.devices.empty()},
                            {"reason", backend.reason},
                            {"devices", devices}});
        }
        Print({{"version", GetVersion()}, {"auto", chosen}, {"backends", list}});
        return;
    }
    for (const BackendStatus& backend : backends) {
        std::cout << ToString(backend.type) << (backend.devices.empty() ? ": absent: " : "")
                  << backend.reason << '\n';
        for (const DeviceInfo& device : backend.devices) PrintDevice(device);
    }
    std::cout << "The automatic choice is " << chosen << ".\n";
    if (!HasGpu(backends) && !HasGpu(ProbeAll()))
        std::cout << "No GPU was found: whatever is measured here is a CPU's figure.\n";
}

}  // namespace drv_gpu_lib::cli
