#include "tools/cli/load_trace.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace drv_gpu_lib::cli {
namespace {

/// It does not look into a pipe, which would lose the byte.
bool IsPickle(const std::string& path) {
    std::error_code error;
    return std::filesystem::is_regular_file(path, error) &&
           std::ifstream(path).get() == tools::kPickleMark;
}

tools::Trace ReadSnapshot(const std::string& path) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread yet
    const char* const converted = std::getenv("DRVGPU_SNAPSHOT_TRACE");
    if (converted == nullptr) {
        throw InvalidArgument(
            path +
            ": it is a pickle, such as a PyTorch memory snapshot. The command of the "
            "Python package reads those: python -m drvgpu report FILE");
    }
    std::ifstream input(converted, std::ios::binary);
    return tools::ReadTrace(input, path);
}

}  // namespace

tools::Trace LoadTrace(const std::string& path) {
    tools::Trace trace = IsPickle(path) ? ReadSnapshot(path) : tools::ReadTrace(path);
    for (const std::string& warning : trace.warnings) std::cerr << "warning: " << warning << '\n';
    return trace;
}

Json DescribeRecorded(const tools::Trace& trace) {
    const std::optional<std::size_t> peak = trace.FindPeakReserved();
    return peak ? Json{{"allocator", trace.allocator}, {"peak_reserved_bytes", *peak}} : Json();
}

std::string FormatRecorded(const tools::Trace& trace) {
    const std::optional<std::size_t> peak = trace.FindPeakReserved();
    return peak ? trace.allocator + " reserved " + FormatBytes(*peak) + " (recorded)\n" : "";
}

}  // namespace drv_gpu_lib::cli
