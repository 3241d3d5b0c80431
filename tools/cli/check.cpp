#include <sys/utsname.h>

#include <algorithm>
#include <utility>

#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/version.hpp"
#include "tools/cli/check_device.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/survey.hpp"

namespace drv_gpu_lib::cli {
namespace {

/// Leaves out the machine's name, since the report is meant to be made public.
std::string DescribeSystem() {
    utsname system{};
    if (uname(&system) != 0) return "an unknown system";
    return std::string(system.sysname) + ' ' + system.release + ' ' + system.machine;
}

std::size_t CountChecks(const Json& device, const char* status) {
    const Json& checks = device.at("checks");
    return static_cast<std::size_t>(std::count_if(
        checks.begin(), checks.end(), [&](const Json& one) { return one.at("status") == status; }));
}

/// One line for each detail that the checks of a status give. It names the checks of a group, or
/// counts them if they are more than `most_names`.
void PrintByDetail(const Json& device, const char* status, const char* label,
                   std::size_t most_names) {
    Json names = Json::object();
    for (const Json& check : device.at("checks")) {
        if (check.at("status") != status) continue;
        names[GetLine(check.at("detail"))][GetLine(check.at("group"))].push_back(check.at("name"));
    }
    for (const auto& [detail, groups] : names.items()) {
        std::cout << "  " << label;
        const char* separator = " ";
        for (const auto& [group, list] : groups.items()) {
            if (list.size() > most_names) {
                std::cout << std::exchange(separator, ", ") << list.size() << ' ' << group
                          << " checks";
                continue;
            }
            for (const Json& name : list)
                std::cout << std::exchange(separator, ", ") << group << '/' << GetLine(name);
        }
        std::cout << ": " << detail << '\n';
    }
}

void PrintPassed(const Json& device) {
    Json groups = Json::object();
    for (const Json& check : device.at("checks"))
        groups[GetLine(check.at("group"))].push_back(check.at("status"));
    const char* separator = "  passed: ";
    for (const auto& [group, statuses] : groups.items()) {
        std::cout << std::exchange(separator, ", ") << group << ' '
                  << std::count(statuses.begin(), statuses.end(), "passed") << '/'
                  << statuses.size();
    }
    std::cout << '\n';
}

void PrintCheckedDevice(const Json& backend, const Json& device) {
    std::cout << GetLine(backend.at("name")) << ' ' << device.at("index") << ": "
              << GetLine(device.at("name")) << " (" << GetLine(device.at("vendor")) << ", "
              << GetLine(device.at("architecture")) << ", "
              << FormatBytes(device.at("total_memory"))
              << (device.at("is_gpu").get<bool>() ? ")\n" : ", not a GPU)\n");
    if (!device.at("libraries").empty()) {
        std::cout << "  loaded:";
        for (const Json& library : device.at("libraries")) std::cout << ' ' << GetLine(library);
        std::cout << '\n';
    }
    PrintPassed(device);
    PrintByDetail(device, "failed", "FAILED", kUnlimited);
    PrintByDetail(device, "not applicable", "not applicable:", 4);
    PrintByDetail(device, "not run", "not run:", 4);
}

void PrintCheckReport(const Json& report) {
    std::cout << "DrvGPU " << GetLine(report.at("version")) << " on "
              << GetLine(report.at("system")) << '\n';
    for (const Json& backend : report.at("backends")) {
        if (backend.at("devices").empty()) {
            std::cout << GetLine(backend.at("name"))
                      << (backend.at("broken").get<bool>() ? ": FAILED: " : ": absent: ")
                      << GetLine(backend.at("reason")) << '\n';
        }
        for (const Json& device : backend.at("devices")) PrintCheckedDevice(backend, device);
    }
    const std::size_t faults = report.at("faults");
    std::cout << (faults == 0 ? "No" : std::to_string(faults))
              << (faults == 1 ? " fault" : " faults") << " found."
              << (report.at("gpu_checked").get<bool>() ? "\n" : " No GPU was checked.\n");
}

}  // namespace

bool RunCheck(const CommonArguments& arguments) {
    Json backends = Json::array();
    std::size_t faults = 0;
    bool gpu_checked = false;
    for (BackendSurvey& backend : Survey(arguments)) {
        if (backend.broken) ++faults;
        for (Json& device : backend.devices) {
            std::cerr << "checking " << ToString(backend.type) << ' ' << device.at("index")
                      << "...\n";
            device.update(CheckDevice(backend.type, device.at("index"), arguments.GetTimeout()));
            faults += CountChecks(device, "failed");
            gpu_checked = gpu_checked || device.at("is_gpu").get<bool>();
        }
        backends.push_back({{"name", ToString(backend.type)},
                            {"broken", backend.broken},
                            {"reason", backend.reason},
                            {"devices", backend.devices}});
    }
    const Json report = {{"version", GetVersion()},
                         {"system", DescribeSystem()},
                         {"faults", faults},
                         {"gpu_checked", gpu_checked},
                         {"backends", backends}};
    arguments.json ? Print(report) : PrintCheckReport(report);
    return faults == 0;
}

}  // namespace drv_gpu_lib::cli
