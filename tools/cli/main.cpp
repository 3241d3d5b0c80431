#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>

#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/version.hpp"
#include "tools/cli/commands.hpp"

namespace drv_gpu_lib::cli {
namespace {

void AddCommonOptions(CLI::App& command, CommonArguments& arguments) {
    command.add_option("--backend", arguments.backend, "cuda, hip, opencl, cpu or auto")
        ->type_name("NAME");
    command.add_option("--device", arguments.device, "The device's index in its backend")
        ->type_name("N");
    command.add_flag("--json", arguments.json, "Print JSON");
}

void AddTimeoutOption(CLI::App& command, CommonArguments& arguments) {
    command.add_option("--timeout", arguments.timeout_seconds, "Give up on a driver that hangs")
        ->type_name("SECONDS")
        ->check(CLI::Range(1, 86400).description(""))
        ->capture_default_str();
}

int Run(int argc, char** argv) {
    CLI::App app("Looks at GPU memory: the devices, their speed, and allocation traces", "drvgpu");
    app.set_version_flag("--version", std::string("drvgpu ") + GetVersion());
    app.require_subcommand(1);

    CommonArguments info;
    CLI::App* command = app.add_subcommand("info", "List the devices, and why a backend is absent");
    AddCommonOptions(*command, info);
    AddTimeoutOption(*command, info);
    command->callback([&] { RunInfo(info); });

    CommonArguments check;
    bool passed = true;
    command = app.add_subcommand("check", "Verify memory, copies and their order on each device");
    AddCommonOptions(*command, check);
    AddTimeoutOption(*command, check);
    command->callback([&] { passed = RunCheck(check); });

    ReplayArguments replay;
    command =
        app.add_subcommand("replay", "Play an allocation trace through the pool and the driver");
    command->add_option("FILE", replay.file, "A trace, or an RMM log")->required();
    AddCommonOptions(*command, replay);
    command
        ->add_option("--budget", replay.budget,
                     "The most Device memory to reserve: 2G, 1.5GiB, 80%")
        ->type_name("SIZE");
    command->add_flag("--slabs", replay.slabs, "Use no virtual memory, as on an AMD GPU");
    command->add_flag("--no-driver", replay.skip_driver,
                      "Leave out the slow run on the raw driver");
    command->callback([&] { RunReplay(replay); });

    ReportArguments report;
    command =
        app.add_subcommand("report", "Show where the memory of a trace goes, as an HTML page");
    command->add_option("FILE", report.file, "A trace, or an RMM log")->required();
    command->add_option("-o,--output", report.output, "By default FILE's name with .html, here")
        ->type_name("FILE.html");
    command->add_flag("--json", report.json, "Print a summary as JSON");
    command->callback([&] { RunReport(report); });

    BenchArguments bench;
    command = app.add_subcommand("bench", "Measure allocation, copies and the device's memory");
    AddCommonOptions(*command, bench);
    CLI::Option* const quick =
        command->add_flag("--quick", bench.quick, "A few sizes and no kernels, in a few seconds");
    command->add_option("-o,--output", bench.output, "Also write a page of plots")
        ->type_name("FILE.html");
    command
        ->add_option("--kernel", bench.kernels, "Place a kernel on the roofline; may be repeated")
        ->type_name("NAME:FLOPS:BYTES:SECONDS")
        ->allow_extra_args(false)
        ->excludes(quick);
    command->callback([&] { RunBench(bench); });

    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : 2;
    }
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
    } catch (const std::exception& error) {
        std::cerr << "drvgpu: " << error.what() << '\n';
        return 1;
    }
}
