#pragma once

#include <linux/magic.h>
#include <sys/vfs.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <string>
#include <system_error>

#include "DrvGPU/core/errors.hpp"

// What File and LogFile share: checking a name, writing, and saying why either failed.
namespace drv_gpu_lib::detail::files {

[[noreturn]] inline void Refuse(const char* action, const std::string& path,
                                const std::string& reason) {
    throw InvalidArgument(std::string("cannot ") + action + " '" + path + "': " + reason);
}

[[nodiscard]] inline std::string DescribeErrno() {
    return std::generic_category().message(errno);
}

[[noreturn]] inline void Fail(const char* action, const std::string& path, int error = errno) {
    throw std::system_error(error, std::generic_category(),
                            std::string("cannot ") + action + " '" + path + "'");
}

/// The system would stop at the zero, and so reach another file.
inline void CheckName(const char* action, const std::string& path) {
    if (const std::size_t zero = path.find('\0'); zero != std::string::npos)
        Refuse(action, path.substr(0, zero), "the name goes on after a zero byte");
}

/// Whether the file that a name leads to is one of /proc's own.
[[nodiscard]] inline bool IsOfProc(const std::filesystem::path& name) {
    struct statfs system{};
    return statfs(name.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// Whether it is in /proc, where a link stands for a descriptor and not for a name.
[[nodiscard]] inline bool IsInProc(const std::filesystem::path& name) {
    return IsOfProc(name.parent_path());
}

/// Runs a write with no signal for a broken pipe or a file size limit: either ends the program.
template <typename Write>
ssize_t WithoutSignals(std::size_t bytes, Write write) noexcept {
    sigset_t fatal;
    sigset_t before;
    sigemptyset(&fatal);
    sigaddset(&fatal, SIGPIPE);
    sigaddset(&fatal, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &fatal, &before);
    const ssize_t count = write();
    const int error = errno;
    // A short write may have raised one too. What the program itself blocks stays pending for it.
    if (count != static_cast<ssize_t>(bytes)) {
        for (const int signal : {SIGPIPE, SIGXFSZ}) {
            if (sigismember(&before, signal) != 0) sigdelset(&fatal, signal);
        }
        const timespec no_time{};
        sigtimedwait(&fatal, nullptr, &no_time);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    errno = error;
    return count;
}

}  // namespace drv_gpu_lib::detail::files
