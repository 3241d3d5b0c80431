#include "tools/cli/check_device.hpp"

#include <link.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <string_view>

#include "tools/check/check.hpp"
#include "tools/cli/child.hpp"

namespace drv_gpu_lib::cli {
namespace {

/// The parent owns it, so that it goes even if a child crashes.
class TemporaryFolder {
public:
    TemporaryFolder() {
        std::error_code error;
        path_ = std::filesystem::temp_directory_path(error) / "drvgpu-check-XXXXXX";
        if (error || mkdtemp(path_.data()) == nullptr) path_.clear();
    }
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() {
        std::error_code ignored;  // A folder left behind changes no result.
        if (!path_.empty()) std::filesystem::remove_all(path_, ignored);
    }

    /// Empty if it could not be made.
    [[nodiscard]] const std::string& GetPath() const { return path_; }

private:
    std::string path_;
};

bool IsDriverLibrary(std::string_view name) {
    constexpr std::array<std::string_view, 9> kParts = {"libcuda.", "amdhip", "hsa-runtime",
                                                        "OpenCL",   "opencl", "amdocl",
                                                        "libpocl.", "igdrcl", "oclgrind"};
    return std::any_of(kParts.begin(), kParts.end(),
                       [&](std::string_view part) { return name.find(part) != name.npos; });
}

/// The drivers in this process, by the names of their real files, which end in their versions.
std::set<std::string> ListDriverLibraries() {
    std::set<std::string> names;
    dl_iterate_phdr(
        [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
            std::error_code ignored;  // The program itself has no name here.
            const std::string name =
                std::filesystem::canonical(library->dlpi_name, ignored).filename();
            if (IsDriverLibrary(name)) static_cast<std::set<std::string>*>(found)->insert(name);
            return 0;
        },
        &names);
    return names;
}

Json MakeResult(const check::Check& check, const char* status, const std::string& detail = "") {
    return {{"group", check.group}, {"name", check.name}, {"status", status}, {"detail", detail}};
}

Json RunAndJudge(const check::Check& check, check::Subject& subject) {
    try {
        check::RunCheck(check, subject);
        return MakeResult(check, "passed");
    } catch (const check::NotApplicable& reason) {
        return MakeResult(check, "not applicable", reason.what());
    } catch (const std::exception& error) {
        return MakeResult(check, "failed", error.what());
    }
}

/// Sends the result of each check from `first` on. It stops if the device does not open.
void RunChecksFrom(const std::vector<check::Check>& checks, std::size_t first,
                   check::Subject subject, const SendToParent& send) {
    if (first != 0) check::RunCheck(checks.front(), subject);
    for (std::size_t i = first; i < checks.size(); ++i) {
        send({{"result", RunAndJudge(checks[i], subject)}});
        if (i == 0) send({{"libraries", ListDriverLibraries()}});
        if (!subject.backend) return;
    }
}

}  // namespace

Json CheckDevice(BackendType type, int index, std::chrono::seconds timeout) {
    constexpr int kMostCrashes = 3;
    const std::vector<check::Check> checks = check::ListChecks();
    const TemporaryFolder folder;
    Json libraries = Json::array();
    Json results = Json::array();
    std::string reason = "the device did not open";
    for (int crashes = 1; results.size() < checks.size(); ++crashes) {
        const ChildResult child = RunInChild(timeout, [&](const SendToParent& send) {
            RunChecksFrom(checks, results.size(), {type, index, folder.GetPath()}, send);
        });
        for (const Json& message : child.messages) {
            if (message.contains("result")) results.push_back(message.at("result"));
            libraries = message.value("libraries", libraries);
        }
        if (!child.death && !child.exception) break;
        const std::string how = child.death ? "the process " + *child.death : *child.exception;
        // A death after the last result is the fault of that check, which closes the device.
        if (results.size() == checks.size()) results.erase(results.size() - 1);
        results.push_back(MakeResult(checks[results.size()], "failed", how));
        if (results.size() == 1 || child.exception) break;
        if (child.timed_out || crashes == kMostCrashes) {
            reason = child.timed_out ? "an earlier check hung" : "earlier checks kept crashing";
            break;
        }
    }
    while (results.size() < checks.size())
        results.push_back(MakeResult(checks[results.size()], "not run", reason));
    return {{"libraries", libraries}, {"checks", results}};
}

}  // namespace drv_gpu_lib::cli
