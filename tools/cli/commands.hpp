#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"

// Each command writes its result to standard output, and throws on failure.

namespace drv_gpu_lib::cli {

struct CommonArguments {
    std::optional<std::string> backend;
    std::optional<int> device;
    bool json = false;
    /// How long a driver in a child process may take over one step.
    int timeout_seconds = 60;

    [[nodiscard]] std::chrono::seconds GetTimeout() const {
        return std::chrono::seconds(timeout_seconds);
    }
    [[nodiscard]] BackendType GetBackendType() const;
    [[nodiscard]] std::shared_ptr<IBackend> OpenBackend() const;
};

void RunInfo(const CommonArguments& arguments);

/// Gives false if it found a fault.
[[nodiscard]] bool RunCheck(const CommonArguments& arguments);

struct ReplayArguments : CommonArguments {
    std::string file;
    std::optional<std::string> budget;
    bool slabs = false;
    bool skip_driver = false;
};
void RunReplay(const ReplayArguments& arguments);

struct ReportArguments {
    std::string file;
    std::optional<std::string> output;
    bool json = false;
};
void RunReport(const ReportArguments& arguments);

struct BenchArguments : CommonArguments {
    bool quick = false;
    std::optional<std::string> output;
    std::vector<std::string> kernels;
};
void RunBench(const BenchArguments& arguments);

}  // namespace drv_gpu_lib::cli
