#include <filesystem>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/version.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/load_trace.hpp"
#include "tools/cli/page.hpp"
#include "tools/cli/trace_json.hpp"

namespace drv_gpu_lib::cli {
namespace {

std::string ChooseOutput(const ReportArguments& arguments) {
    std::string output = arguments.output.value_or(
        std::filesystem::path(arguments.file).filename().replace_extension(".html").string());
    std::error_code error;
    if (std::filesystem::equivalent(arguments.file, output, error))
        throw InvalidArgument(output + ": that is the trace itself; name another file with -o");
    CheckPagePath(output);
    return output;
}

void PrintSummary(const tools::Trace& trace, const Json& summary) {
    for (const tools::Side side : tools::kSides) {
        const Json& memory = summary.at(ToString(side));
        if (memory.at("peak_live_bytes") == 0) continue;
        const Json& left = memory.at("never_freed");
        std::cout << ToString(side) << " memory: peak " << FormatBytes(memory.at("peak_live_bytes"))
                  << " live, " << FormatBytes(memory.at("peak_reserved_bytes"))
                  << " reserved (simulated); blocks never freed: " << left.at("count") << " ("
                  << FormatBytes(left.at("bytes")) << ")\n";
    }
    std::cout << FormatRecorded(trace);
    for (const Json& finding : summary.at("findings")) {
        std::cout << "* " << GetLine(finding.at("title")) << ". " << GetLine(finding.at("evidence"))
                  << "\n  " << GetLine(finding.at("fix")) << '\n';
    }
}

}  // namespace

void RunReport(const ReportArguments& arguments) {
    const std::string output = ChooseOutput(arguments);
    const tools::Trace trace = LoadTrace(arguments.file);
    const TraceJson described = DescribeTrace(trace, tools::SimulatePool(trace));
    Json summary = {{"version", GetVersion()}, {"file", arguments.file}, {"output", output}};
    summary.update(described.summary);
    WritePage(output, Page::Report, {{"summary", summary}, {"plots", described.plots}});
    if (arguments.json) {
        Print(summary);
        return;
    }
    std::cout << arguments.file << ": " << trace.events.size() << " events, " << trace.copies.size()
              << " copies\n";
    PrintSummary(trace, summary);
    std::cout << "Wrote " << output << '\n';
}

}  // namespace drv_gpu_lib::cli
