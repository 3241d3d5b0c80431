#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

// Subcommands over getopt_long. No package index has a parser for every way that we are built.

namespace drv_gpu_lib::cli {

/// The command line was wrong.
class UsageError : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

struct Option {
    const char* name = nullptr;
    /// What the help calls its value; null for a flag.
    const char* value = nullptr;
    std::string help;
    std::function<void(const std::string&)> take;
    char letter = 0;
};

struct Command {
    std::string name;
    std::string help;
    /// Where its one FILE goes; null if it takes none.
    std::string* file = nullptr;
    std::vector<Option> options;
    std::function<void()> run;
};

/// Runs the command that the arguments name, or prints the help or version that they ask for.
void Dispatch(const std::string& about, const std::vector<Command>& commands, int argc,
              char** argv);

/// What follows the equals sign of a flag, if it has one.
[[nodiscard]] bool ParseFlag(const std::string& text);
[[nodiscard]] int ParseNumber(const std::string& text, int least, int most);

}  // namespace drv_gpu_lib::cli
