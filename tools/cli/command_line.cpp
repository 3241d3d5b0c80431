#include "tools/cli/command_line.hpp"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <iostream>

#include "DrvGPU/version.hpp"

namespace drv_gpu_lib::cli {
namespace {

void PrintHelpRow(const std::string& term, const std::string& help) {
    constexpr int kColumn = 34;
    std::cout << "  " << std::left << std::setw(kColumn) << term << ' ' << help << '\n';
}

void PrintHelp(const Command& command) {
    std::cout << command.help << "\nUsage: drvgpu " << command.name << " [OPTIONS]"
              << (command.file != nullptr ? " FILE" : "") << "\n\n";
    if (command.file != nullptr) PrintHelpRow("FILE", "A trace, or an RMM log");
    for (const Option& known : command.options) {
        PrintHelpRow((known.letter != 0 ? std::string{'-', known.letter, ','} : "") + "--" +
                         known.name + ' ' + (known.value != nullptr ? known.value : ""),
                     known.help);
    }
}

/// False if it has printed the help instead.
bool Parse(const Command& command, int argc, char** argv) {
    constexpr int kFirstWithoutLetter = 256;
    std::string letters = ":h";
    std::vector<option> table;
    for (const Option& known : command.options) {
        const int code = kFirstWithoutLetter + static_cast<int>(table.size());
        table.push_back({known.name, known.value != nullptr ? required_argument : no_argument,
                         nullptr, known.letter != 0 ? known.letter : code});
        if (known.letter != 0) letters += {known.letter, ':'};
    }
    table.push_back({"help", no_argument, nullptr, 'h'});
    table.push_back({});

    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread yet
    const auto next = [&] {
        return getopt_long(argc, argv, letters.c_str(), table.data(), nullptr);
    };
    for (int code = next(); code != -1; code = next()) {
        if (code == 'h') {
            PrintHelp(command);
            return false;
        }
        const auto entry = std::find_if(table.begin(), table.end(),
                                        [&](const option& known) { return known.val == code; });
        if (entry == table.end()) {
            throw UsageError(argv[optind - 1] +
                             std::string(code == ':' ? " needs a value" : " was not expected"));
        }
        command.options.at(static_cast<std::size_t>(entry - table.begin()))
            .take(optarg != nullptr ? optarg : "");
    }
    if (command.file != nullptr) {
        if (optind == argc) throw UsageError("FILE is required");
        *command.file = argv[optind++];
    }
    if (optind != argc) throw UsageError(argv[optind] + std::string(" was not expected"));
    return true;
}

}  // namespace

void Dispatch(const std::string& about, const std::vector<Command>& commands, int argc,
              char** argv) {
    const std::string first = argc > 1 ? argv[1] : "";
    const auto command = std::find_if(commands.begin(), commands.end(),
                                      [&](const Command& known) { return known.name == first; });
    if (command != commands.end()) {
        if (Parse(*command, argc - 1, argv + 1)) command->run();
    } else if (first == "--version") {
        std::cout << "drvgpu " << GetVersion() << '\n';
    } else if (first == "-h" || first == "--help") {
        std::cout << about << "\nUsage: drvgpu SUBCOMMAND [--help | OPTIONS], or --version\n\n";
        for (const Command& known : commands) PrintHelpRow(known.name, known.help);
    } else {
        throw UsageError(first.empty() ? "a subcommand is required" : first + " is no subcommand");
    }
}

int ParseNumber(const std::string& text, int least, int most) {
    int number = 0;
    const char* const last = text.data() + text.size();
    const auto [end, error] = std::from_chars(text.data(), last, number);
    if (error == std::errc() && end == last && number >= least && number <= most) return number;
    throw UsageError("'" + text + "' is not a number from " + std::to_string(least) + " to " +
                     std::to_string(most));
}

}  // namespace drv_gpu_lib::cli
