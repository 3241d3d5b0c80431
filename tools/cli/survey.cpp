#include "tools/cli/survey.hpp"

#include <algorithm>
#include <array>

#include "DrvGPU/drv_gpu.hpp"
#include "tools/cli/child.hpp"

namespace drv_gpu_lib::cli {
namespace {

constexpr std::array<BackendType, 4> kBackends = {BackendType::CUDA, BackendType::ROCm,
                                                  BackendType::OPENCL, BackendType::CPU};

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
            {"svm", ToString(SVMCapabilities::Of(device).GetBestSVMType())},
            {"svm_atomics", device.sharing.atomics}};
}

/// What `probe` throws in the child is thrown here.
BackendSurvey ProbeInChild(BackendType type, std::chrono::seconds timeout,
                           const std::function<BackendStatus()>& probe) {
    const ChildResult child = RunInChild(timeout, [&](const SendToParent& send) {
        const BackendStatus status = probe();
        Json devices = Json::array();
        for (const DeviceInfo& device : status.devices) devices.push_back(DescribeAsJson(device));
        send({{"type", ToString(status.type)}, {"devices", devices}, {"reason", status.reason}});
    });
    if (child.exception) throw std::runtime_error(*child.exception);
    if (child.death) return {type, {}, "the driver " + *child.death, /*broken=*/true};
    const Json& found = child.messages.at(0);
    return {ParseBackendType(found.at("type").get<std::string>()),
            found.at("devices").get<std::vector<Json>>(), found.at("reason")};
}

BackendSurvey SurveyNamed(const CommonArguments& arguments) {
    return ProbeInChild(arguments.GetBackendType(), arguments.GetTimeout(), [&]() -> BackendStatus {
        BackendStatus status = ProbeBackend(arguments.GetBackendType());
        const auto index = static_cast<std::size_t>(arguments.device.value_or(0));
        // Opening what is not listed throws, with the library's reason.
        if (index >= status.devices.size()) static_cast<void>(arguments.OpenBackend());
        if (arguments.device) status.devices = {status.devices.at(index)};
        return status;
    });
}

bool IsGpu(const Json& device) {
    return device.at("is_gpu");
}

bool ListsGpu(const BackendSurvey& backend) {
    return std::any_of(backend.devices.begin(), backend.devices.end(), IsGpu);
}

}  // namespace

BackendSurvey SurveyBackend(BackendType type, std::chrono::seconds timeout) {
    return ProbeInChild(type, timeout, [&] { return ProbeBackend(type); });
}

std::vector<BackendSurvey> Survey(const CommonArguments& arguments) {
    if (arguments.backend || arguments.device) return {SurveyNamed(arguments)};
    std::vector<BackendSurvey> backends;
    backends.reserve(kBackends.size());
    for (const BackendType type : kBackends)
        backends.push_back(SurveyBackend(type, arguments.GetTimeout()));
    return backends;
}

bool HasGpu(const std::vector<BackendSurvey>& known, std::chrono::seconds timeout) {
    if (std::any_of(known.begin(), known.end(), ListsGpu)) return true;
    return std::any_of(kBackends.begin(), kBackends.end(), [&](BackendType type) {
        const auto is_it = [&](const BackendSurvey& backend) { return backend.type == type; };
        return std::none_of(known.begin(), known.end(), is_it) &&
               ListsGpu(SurveyBackend(type, timeout));
    });
}

std::string GetCpuNotice(const CommonArguments& arguments) {
    const BackendSurvey own = SurveyBackend(arguments.GetBackendType(), arguments.GetTimeout());
    const auto index = static_cast<std::size_t>(arguments.device.value_or(0));
    if (index >= own.devices.size() || IsGpu(own.devices[index])) return {};
    return std::string(HasGpu({own}, arguments.GetTimeout()) ? "This device is not a GPU"
                                                             : "No GPU was found") +
           ": these figures are a CPU's, and say nothing of the speed on a GPU.\n";
}

}  // namespace drv_gpu_lib::cli
