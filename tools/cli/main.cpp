#include <climits>
#include <cstdlib>
#include <iostream>

#include "DrvGPU/core/backends.hpp"
#include "tools/cli/command_line.hpp"
#include "tools/cli/commands.hpp"

namespace drv_gpu_lib::cli {
namespace {

Option Flag(const char* name, bool& flag, const char* help) {
    return {name, nullptr, help, [&flag](const std::string& text) { flag = ParseFlag(text); }};
}

Option Text(const char* name, const char* value, std::optional<std::string>& text, const char* help,
            char letter = 0) {
    return {name, value, help, [&text](const std::string& given) { text = given; }, letter};
}

std::vector<Option> WithCommonOptions(CommonArguments& arguments, std::vector<Option> options) {
    const auto take_device = [&arguments](const std::string& given) {
        arguments.device = ParseNumber(given, INT_MIN, INT_MAX);
    };
    options.insert(options.begin(),
                   {Text("backend", "NAME", arguments.backend, "cuda, hip, opencl, cpu or auto"),
                    {"device", "N", "The device's index in its backend", take_device},
                    Flag("json", arguments.json, "Print JSON")});
    return options;
}

Option Timeout(CommonArguments& arguments) {
    return {"timeout", "SECONDS",
            "Give up on a driver that hangs; by default after " +
                std::to_string(arguments.timeout_seconds),
            [&arguments](const std::string& given) {
                arguments.timeout_seconds = ParseNumber(given, 1, 86400);
            }};
}

int Run(int argc, char** argv) {
    std::vector<Command> commands;
    CommonArguments info;
    commands.push_back({"info", "List the devices, and why a backend is absent", nullptr,
                        WithCommonOptions(info, {Timeout(info)}), [&] { RunInfo(info); }});

    CommonArguments check;
    bool passed = true;
    commands.push_back({"check", "Verify memory, copies and their order on each device", nullptr,
                        WithCommonOptions(check, {Timeout(check)}),
                        [&] { passed = RunCheck(check); }});

    ReplayArguments replay;
    const std::vector<Option> of_replay = {
        Text("budget", "SIZE", replay.budget, "The most Device memory to reserve: 2G, 1.5GiB, 80%"),
        Flag("slabs", replay.slabs, "Use no virtual memory, as on an AMD GPU"),
        Flag("no-driver", replay.skip_driver, "Leave out the slow run on the raw driver")};
    commands.push_back({"replay", "Play an allocation trace through the pool and the driver",
                        &replay.file, WithCommonOptions(replay, of_replay),
                        [&] { RunReplay(replay); }});

    ReportArguments report;
    const std::vector<Option> of_report = {
        Text("output", "FILE.html", report.output, "By default FILE's name with .html, here", 'o'),
        Flag("json", report.json, "Print a summary as JSON")};
    commands.push_back({"report", "Show where a trace's memory and time go, as an HTML page",
                        &report.file, of_report, [&] { RunReport(report); }});

    BenchArguments bench;
    const std::vector<Option> of_bench = {
        Flag("quick", bench.quick, "A few sizes and no kernels, in a few seconds"),
        Text("output", "FILE.html", bench.output, "Also write a page of plots", 'o'),
        {"kernel", "NAME:FLOPS:BYTES:SECONDS", "Place a kernel on the roofline; may be repeated",
         [&](const std::string& given) { bench.kernels.push_back(given); }}};
    commands.push_back({"bench", "Measure allocation, copies and the device's memory", nullptr,
                        WithCommonOptions(bench, of_bench), [&] {
                            if (bench.quick && !bench.kernels.empty())
                                throw UsageError("--quick excludes --kernel");
                            RunBench(bench);
                        }});

    Dispatch("Looks at GPU memory: the devices, their speed, and allocation traces", commands, argc,
             argv);
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
    return passed ? 0 : 1;
}

}  // namespace

BackendType CommonArguments::GetBackendType() const {
    return ParseBackendType(backend.value_or("auto"));
}

std::shared_ptr<IBackend> CommonArguments::OpenBackend() const {
    return CreateBackend(GetBackendType(), device.value_or(0));
}

}  // namespace drv_gpu_lib::cli

int main(int argc, char** argv) {
    // It is often still set from the recording, which our own allocations would then replace.
    unsetenv("DRVGPU_TRACE");  // NOLINT(concurrency-mt-unsafe): there is one thread yet
    try {
        return drv_gpu_lib::cli::Run(argc, argv);
    } catch (const drv_gpu_lib::cli::UsageError& error) {
        std::cerr << "drvgpu: " << error.what() << "; see --help\n";
        return 2;
    } catch (const std::exception& error) {
        std::cerr << "drvgpu: " << error.what() << '\n';
        return 1;
    }
}
