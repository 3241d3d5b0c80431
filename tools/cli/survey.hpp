#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"

// Finds the devices without loading a driver into this process. Each backend is probed in a child
// of its own, because a driver may crash or hang, and two drivers may clash in one process.
// As for RunInChild, call these before any backend is opened.

namespace drv_gpu_lib::cli {

struct BackendSurvey {
    BackendType type = BackendType::CPU;
    /// As `info --json` prints them.
    std::vector<Json> devices;
    /// Why `devices` is empty.
    std::string reason;
    /// The driver crashed or hung.
    bool broken = false;
};

/// AUTO gives the backend that it would choose, or stays AUTO if a driver breaks on the way.
[[nodiscard]] BackendSurvey SurveyBackend(BackendType type, std::chrono::seconds timeout);

/// Every backend; or only the backend or device that `arguments` name. Throws if that is absent,
/// but not if it is broken.
[[nodiscard]] std::vector<BackendSurvey> Survey(const CommonArguments& arguments);

/// Whether the machine has a GPU. Backends in `known` are not probed again.
[[nodiscard]] bool HasGpu(const std::vector<BackendSurvey>& known, std::chrono::seconds timeout);

/// If `arguments` name a device that is not a GPU, a line which says so and that the figures are a
/// CPU's; else empty.
[[nodiscard]] std::string GetCpuNotice(const CommonArguments& arguments);

}  // namespace drv_gpu_lib::cli
