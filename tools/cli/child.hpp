#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/output.hpp"

namespace drv_gpu_lib::cli {

struct ChildResult {
    /// What the child sent, also if it failed afterwards.
    std::vector<Json> messages;
    /// The message of an exception that ended its work.
    std::optional<std::string> exception;
    /// If it did not live to the end of its work, what it did: "crashed (signal 6, Aborted)".
    std::optional<std::string> death;
    bool timed_out = false;
};

using SendToParent = std::function<void(const Json& message)>;

/// Runs `work` in a forked child, so that a driver that crashes or hangs takes only that child with
/// it. A child that sends nothing for `timeout` is killed. What it prints goes to standard error.
/// The caller must have loaded no driver and opened no backend, since neither survives a fork.
[[nodiscard]] ChildResult RunInChild(std::chrono::seconds timeout,
                                     const std::function<void(const SendToParent&)>& work);

}  // namespace drv_gpu_lib::cli
