#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <vector>

#include "src/system/system.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// What follows the colon on the first line of `path` that starts with `key`.
std::optional<std::string> FindField(const char* path, std::string_view key) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        const std::size_t colon = line.find(':');
        if (colon != std::string::npos && line.compare(0, key.size(), key) == 0) {
            return std::string(TrimSpace(std::string_view(line).substr(colon + 1)));
        }
    }
    return std::nullopt;
}

/// The number that `text` starts with. Empty if there is none, or it is negative or too large.
std::optional<std::size_t> ParseLeadingCount(std::string_view text) {
    std::size_t count = 0;
    const auto result = std::from_chars(text.data(), text.data() + text.size(), count);
    return result.ec == std::errc() ? std::optional(count) : std::nullopt;
}

/// The positive numbers that a file starts with. "max" and -1, which mean no limit, end the list.
std::vector<std::size_t> ReadLimits(const std::string& path) {
    std::ifstream file(path);
    std::vector<std::size_t> numbers;
    for (std::string word; file >> word;) {
        const std::size_t number = ParseLeadingCount(word).value_or(0);
        if (number == 0) break;
        numbers.push_back(number);
    }
    return numbers;
}

/// The process's version 2 control group and all groups above it; the limits of each apply.
std::vector<std::string> ListControlGroups() {
    const std::string root = "/sys/fs/cgroup";
    std::vector<std::string> groups{root};
    std::string path = FindField("/proc/self/cgroup", "0::").value_or(":").substr(1);
    for (; path.size() > 1 && path.front() == '/'; path.erase(path.rfind('/'))) {
        groups.push_back(root + path);
    }
    return groups;
}

}  // namespace

std::optional<std::string> GetEnvironment(const char* name) {
    const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one
    if (value == nullptr || TrimSpace(value).empty()) return std::nullopt;
    return std::string(TrimSpace(value));
}

std::size_t GetHostMemory() {
    static const std::size_t total = [] {
        std::size_t bytes = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) *
                            static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
        std::vector<std::string> files{"/sys/fs/cgroup/memory/memory.limit_in_bytes"};
        for (const std::string& group : ListControlGroups()) files.push_back(group + "/memory.max");
        for (const std::string& file : files) {
            for (const std::size_t limit : ReadLimits(file)) bytes = std::min(bytes, limit);
        }
        return bytes;
    }();
    return total;
}

std::optional<std::size_t> GetFreeHostMemory() {
    const std::optional<std::size_t> kibibytes =
        ParseLeadingCount(FindField("/proc/meminfo", "MemAvailable").value_or(""));
    if (!kibibytes) return std::nullopt;
    return std::min(*kibibytes * kKiB, GetHostMemory());
}

unsigned GetUsableCores() {
    std::size_t cores = std::thread::hardware_concurrency();
    cpu_set_t mask;
    if (sched_getaffinity(getpid(), sizeof mask, &mask) == 0) {
        cores = static_cast<std::size_t>(CPU_COUNT(&mask));
    }
    for (const std::string& group : ListControlGroups()) {
        const std::vector<std::size_t> quota_and_period = ReadLimits(group + "/cpu.max");
        if (quota_and_period.size() == 2) {
            cores = std::min(cores, quota_and_period[0] / quota_and_period[1]);
        }
    }
    const std::vector<std::size_t> quota = ReadLimits("/sys/fs/cgroup/cpu/cpu.cfs_quota_us");
    const std::vector<std::size_t> period = ReadLimits("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
    if (!quota.empty() && !period.empty()) cores = std::min(cores, quota[0] / period[0]);
    return static_cast<unsigned>(std::max<std::size_t>(cores, 1));
}

std::string GetProcessorName() {
    return FindField("/proc/cpuinfo", "model name").value_or("host processor");
}

}  // namespace drv_gpu_lib::detail
