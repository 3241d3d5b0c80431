#include "tools/cli/command_line.hpp"

#include <getopt.h>
#include <strings.h>

#include <algorithm>
#include <cstdlib>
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
    constexpr int kNoOption = 1;  // The dash asks for this code.
    std::string letters = "-:h";
    std::vector<std::string> files;
    std::vector<option> table;
    for (const Option& known : command.options) {
        const int code = kFirstWithoutLetter + static_cast<int>(table.size());
        table.push_back({known.name, known.value != nullptr ? required_argument : optional_argument,
                         nullptr, known.letter != 0 ? known.letter : code});
        if (known.letter != 0) letters += {known.letter, ':'};
    }
    table.push_back({"help", no_argument, nullptr, 'h'});
    table.push_back({});

    const auto next = [&] {
        // NOLINTNEXTLINE(concurrency-mt-unsafe): there is only one thread so far
        return getopt_long(argc, argv, letters.c_str(), table.data(), nullptr);
    };
    for (int code = next(); code != -1; code = next()) {
        if (code == 'h') {
            PrintHelp(command);
            return false;
        }
        if (code == kNoOption) {
            files.emplace_back(optarg);
            continue;
        }
        const auto entry = std::find_if(table.begin(), table.end(),
                                        [&](const option& known) { return known.val == code; });
        if (entry == table.end()) {
            if (code == ':') throw UsageError(argv[optind - 1] + std::string(" needs a value"));
            const std::string letter{'-', static_cast<char>(optopt)};
            throw UsageError((optopt != 0 ? letter : argv[optind - 1]) + " was not expected");
        }
        command.options.at(static_cast<std::size_t>(entry - table.begin()))
            .take(optarg != nullptr ? optarg : "");
    }
    files.insert(files.end(), argv + optind, argv + argc);
    const std::size_t wanted = command.file != nullptr ? 1 : 0;
    if (files.size() < wanted) throw UsageError("FILE is required");
    if (files.size() > wanted) throw UsageError(files[wanted] + " was not expected");
    if (wanted != 0) *command.file = files[0];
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

bool ParseFlag(const std::string& text) {
    const auto is = [&](const char* word) { return strcasecmp(text.c_str(), word) == 0; };
    for (const char* const word : {"", "true", "on", "yes", "enable", "t", "y", "1"}) {
        if (is(word)) return true;
    }
    for (const char* const word : {"false", "off", "no", "disable", "f", "n", "0"}) {
        if (is(word)) return false;
    }
    throw UsageError("'" + text + "' is neither true nor false");
}

int ParseNumber(const std::string& text, int least, int most) {
    char* end = nullptr;
    // A leading zero is padding, and not a sign of octal.
    const int base = text.find_first_of("xX") != std::string::npos ? 16 : 10;
    const long number = std::strtol(text.c_str(), &end, base);
    if (!text.empty() && *end == 0 && number >= least && number <= most)
        return static_cast<int>(number);
    throw UsageError("'" + text + "' is not a number from " + std::to_string(least) + " to " +
                     std::to_string(most));
}

}  // namespace drv_gpu_lib::cli
