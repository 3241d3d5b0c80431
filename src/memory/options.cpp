#include <algorithm>

#include "src/memory/options.hpp"
#include "src/system/system.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {
namespace {

void FillSize(std::optional<std::size_t>& size, const char* name, std::size_t whole,
              std::optional<std::size_t> fallback) {
    if (size) return;
    const std::optional<std::string> text = name == nullptr ? std::nullopt : GetEnvironment(name);
    try {
        size = text ? ParseSize(*text, whole) : fallback;
    } catch (const InvalidArgument& error) {
        throw InvalidArgument(std::string(name) + ": " + error.what());
    }
}

void FillSwitch(std::optional<bool>& value, const char* name, std::optional<bool> fallback) {
    if (value) return;
    const std::optional<std::string> text = GetEnvironment(name);
    value = text ? ParseSwitch(*text) : fallback;
    if (text && !value) {
        throw InvalidArgument(std::string(name) + ": '" + *text +
                              "' is neither on (1) nor off (0)");
    }
}

std::string GetTracePath() {
    std::string text = GetEnvironment("DRVGPU_TRACE").value_or("off");
    const std::optional<bool> on = ParseSwitch(text);
    if (!on) return text;
    return *on ? "drvgpu_trace.csv" : "";
}

}  // namespace

MemoryOptions CompleteOptions(MemoryOptions options, const DeviceInfo& device) {
    const std::size_t host = GetHostMemory();
    FillSize(options.budget[MemoryType::Device], "DRVGPU_BUDGET", device.total_memory, kUnlimited);
    FillSize(options.budget[MemoryType::Shared], "DRVGPU_PINNED_BUDGET", host, host / 2);
    for (const MemoryType type : kMemoryTypes) {
        const bool on_host = type == MemoryType::Host || type == MemoryType::Shared;
        FillSize(options.budget[type], nullptr, 0, kUnlimited);
        FillSize(options.release_threshold[type], "DRVGPU_RELEASE_THRESHOLD",
                 on_host ? host : device.total_memory, std::nullopt);
    }
    FillSize(options.reserve, "DRVGPU_RESERVE", device.total_memory, 0);
    FillSwitch(options.pooling, "DRVGPU_POOL", true);
    FillSwitch(options.checking, "DRVGPU_CHECK", false);
    FillSwitch(options.virtual_memory, "DRVGPU_VIRTUAL_MEMORY", std::nullopt);
    if (!options.trace_path) options.trace_path = GetTracePath();
    return options;
}

}  // namespace drv_gpu_lib::detail
