#include "tools/cli/child.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

// The child writes one JSON object a line: any number of {"message": ...}, and then {"end": ...}
// with null or the text of an exception.

namespace drv_gpu_lib::cli {
namespace {

struct CloseFile {
    void operator()(std::FILE* file) const noexcept { static_cast<void>(std::fclose(file)); }
};
using PipeEnd = std::unique_ptr<std::FILE, CloseFile>;

void RequireSystemCall(bool worked, const char* call) {
    if (!worked) throw std::system_error(errno, std::generic_category(), call);
}

[[noreturn]] void ServeAsChild(std::FILE* parent,
                               const std::function<void(const SendToParent&)>& work) noexcept {
    const auto write_line = [&](const Json& line) {
        if (std::fputs((Dump(line, -1) + '\n').c_str(), parent) < 0 || std::fflush(parent) != 0)
            _exit(1);
    };
    Json end;
    try {
        RequireSystemCall(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "prctl");
        RequireSystemCall(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0, "dup2");
        work([&](const Json& message) { write_line({{"message", message}}); });
    } catch (const std::exception& error) {
        end = error.what();
    }
    write_line({{"end", end}});
    _exit(0);
}

/// Appends to `text` until the pipe closes. Gives false if it is silent for `timeout` before that.
bool ReadUntilClosed(int pipe, std::chrono::milliseconds timeout, std::string& text) {
    std::array<char, 4096> bytes{};
    for (;;) {
        pollfd request{pipe, POLLIN, 0};
        const int ready = poll(&request, 1, static_cast<int>(timeout.count()));
        if (ready == 0) return false;
        const ssize_t count = ready < 0 ? -1 : read(pipe, bytes.data(), bytes.size());
        if (count == 0) return true;
        RequireSystemCall(count > 0 || errno == EINTR, "reading from a child process");
        if (count > 0) text.append(bytes.data(), static_cast<std::size_t>(count));
    }
}

/// Gives the child's status. One that is stuck inside a kernel driver cannot be killed, so this
/// gives up after five seconds.
std::optional<int> KillAndReap(pid_t child) {
    kill(child, SIGKILL);  // A child that is already dying keeps its own status.
    for (int attempt = 0; attempt < 5000; ++attempt) {
        int status = 0;
        const pid_t reaped = waitpid(child, &status, WNOHANG);
        if (reaped != 0) return reaped == child ? std::optional(status) : std::nullopt;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return std::nullopt;
}

std::string DescribeDeath(std::optional<int> status) {
    if (!status) return "crashed";
    if (WIFEXITED(*status))
        return "ended the process with status " + std::to_string(WEXITSTATUS(*status));
    const int number = WTERMSIG(*status);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the parent has one thread
    return "crashed (signal " + std::to_string(number) + ", " + strsignal(number) + ")";
}

}  // namespace

ChildResult RunInChild(std::chrono::seconds timeout,
                       const std::function<void(const SendToParent&)>& work) {
    std::array<int, 2> ends{};
    RequireSystemCall(pipe2(ends.data(), O_CLOEXEC) == 0, "pipe2");
    const PipeEnd reader(fdopen(ends[0], "r"));
    PipeEnd writer(fdopen(ends[1], "w"));
    RequireSystemCall(reader && writer, "fdopen");
    std::cout.flush();  // Otherwise the child could print the same text again.
    const pid_t child = fork();
    RequireSystemCall(child >= 0, "fork");
    if (child == 0) ServeAsChild(writer.get(), work);
    writer.reset();

    std::string text;
    const bool closed = ReadUntilClosed(ends[0], timeout, text);
    const std::optional<int> status = KillAndReap(child);

    ChildResult result;
    std::istringstream lines(text);
    // A last line with no newline was cut short.
    for (std::string line; std::getline(lines, line) && !lines.eof();) {
        const Json entry = Json::parse(line);
        if (entry.contains("end")) {
            if (!entry.at("end").is_null()) result.exception = entry.at("end").get<std::string>();
            return result;
        }
        result.messages.push_back(entry.at("message"));
    }
    result.timed_out = !closed;
    result.death = closed ? DescribeDeath(status)
                          : "gave no answer in " + std::to_string(timeout.count()) + " s";
    return result;
}

}  // namespace drv_gpu_lib::cli
