#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/version.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/survey.hpp"

namespace drv_gpu_lib::cli {
namespace {

void PrintDevice(const Json& device) {
    const auto text = [&](const char* key) { return GetLine(device.at(key)); };
    const auto flag = [&](const char* key) { return device.at(key).get<bool>(); };
    const char* const kind = flag("integrated") ? "integrated GPU" : "discrete GPU";
    std::cout << "  " << device.at("index") << ": " << text("name") << "\n     "
              << (flag("is_gpu") ? kind : "not a GPU") << ", " << text("vendor") << ", "
              << text("architecture") << (text("pci_address").empty() ? "" : ", PCI ")
              << text("pci_address") << "\n     " << FormatBytes(device.at("total_memory"))
              << " of memory, " << FormatBytes(device.at("max_allocation"))
              << " in one allocation, " << device.at("compute_units")
              << " compute units\n     memory types:";
    for (const Json& type : device.at("memory_types")) std::cout << ' ' << type.get<std::string>();
    std::cout << "\n     SVM: " << text("svm") << (flag("svm_atomics") ? ", with atomics" : "")
              << '\n';
}

}  // namespace

void RunInfo(const CommonArguments& arguments) {
    const std::vector<BackendSurvey> backends = Survey(arguments);
    if (const BackendSurvey& named = backends.front(); backends.size() == 1 && named.broken)
        throw Unsupported(std::string(ToString(named.type)) + " is not available: " + named.reason);
    const BackendSurvey chosen = SurveyBackend(BackendType::AUTO, arguments.GetTimeout());
    if (arguments.json) {
        Json list = Json::array();
        for (const BackendSurvey& backend : backends) {
            list.push_back({{"name", ToString(backend.type)},
                            {"available", !backend.devices.empty()},
                            {"reason", backend.reason},
                            {"devices", backend.devices}});
        }
        Print({{"version", GetVersion()},
               {"auto", chosen.broken ? Json() : Json(ToString(chosen.type))},
               {"backends", list}});
        return;
    }
    for (const BackendSurvey& backend : backends) {
        std::cout << ToString(backend.type) << (backend.devices.empty() ? ": absent: " : "")
                  << GetLine(backend.reason) << '\n';
        for (const Json& device : backend.devices) PrintDevice(device);
    }
    if (chosen.broken) {
        std::cout
            << "The automatic choice meets a broken driver: name another in DRVGPU_BACKEND.\n";
    } else {
        std::cout << "The automatic choice is " << ToString(chosen.type) << ".\n";
    }
    // One named device says nothing of the others in its backend.
    const auto known = arguments.device ? std::vector<BackendSurvey>() : backends;
    if (!HasGpu(known, arguments.GetTimeout()))
        std::cout << "No GPU was found: whatever is measured here is a CPU's figure.\n";
}

}  // namespace drv_gpu_lib::cli
