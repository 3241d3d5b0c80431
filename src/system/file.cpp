#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "src/system/file.hpp"
#include "src/system/log_file.hpp"

namespace drv_gpu_lib::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void Refuse(const char* action, const std::string& path, const std::string& reason) {
    throw InvalidArgument(std::string("cannot ") + action + " '" + path + "': " + reason);
}

std::string DescribeErrno() {
    return std::generic_category().message(errno);
}

[[noreturn]] void Fail(const char* action, const std::string& path, int error = errno) {
    throw std::system_error(error, std::generic_category(),
                            std::string("cannot ") + action + " '" + path + "'");
}

/// The system would stop at the zero, and so reach another file.
void CheckName(const char* action, const std::string& path) {
    if (const std::size_t zero = path.find('\0'); zero != std::string::npos)
        Refuse(action, path.substr(0, zero), "the name goes on after a zero byte");
}

/// Whether it is in /proc, where a link stands for a descriptor and not for a name.
bool IsInProc(const fs::path& name) {
    struct statfs system{};
    return statfs(name.parent_path().c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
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

}  // namespace

std::string ResolvePath(const std::string& path) {
    constexpr int kMostLinks = 40;
    std::error_code error;
    fs::path name = fs::absolute(path, error);
    for (int links = 0; links < kMostLinks && fs::is_symlink(name, error); ++links) {
        if (IsInProc(name)) return name;
        name = name.parent_path() / fs::read_symlink(name, error);
    }
    const fs::path plain = fs::weakly_canonical(name, error);
    return error ? name : plain;
}

File::File(int descriptor, std::string path, std::string draft) noexcept
    : descriptor_(descriptor), path_(std::move(path)), draft_(std::move(draft)) {}

File::~File() {
    if (descriptor_ >= 0) close(descriptor_);
    if (!draft_.empty()) unlink(draft_.c_str());
}

File File::OpenToRead(const std::string& path) {
    CheckName("read", path);
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) Refuse("read", path, DescribeErrno());
    if (!S_ISREG(status.st_mode)) Refuse("read", path, "it is not a regular file");
    std::string name = path;
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) Refuse("read", path, DescribeErrno());
    return {descriptor, std::move(name), {}};
}

File File::OpenToReplace(const std::string& path) {
    static std::atomic<unsigned> drafts{0};
    CheckName("write", path);
    struct stat status{};
    const bool exists = stat(path.c_str(), &status) == 0;
    if (!exists && errno != ENOENT) Refuse("write", path, DescribeErrno());
    if (exists && !S_ISREG(status.st_mode)) Refuse("write", path, "it is not a regular file");
    if (exists && access(path.c_str(), W_OK) != 0) Refuse("write", path, DescribeErrno());
    // Through a symbolic link it is the target that is replaced.
    std::string target = ResolvePath(path);
    if (IsInProc(target))
        Refuse("write", path, "it stands for an open descriptor, whose file cannot be replaced");
    std::string draft = fs::path(target).replace_filename(
        ".drvgpu-part" + std::to_string(getpid()) + "-" + std::to_string(++drafts));
    const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) Refuse("write", path, DescribeErrno());
    if (exists) fchmod(descriptor, status.st_mode & 0777U);
    return {descriptor, std::move(target), std::move(draft)};
}

std::size_t File::GetSize() const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0) Fail("read", path_);
    return static_cast<std::size_t>(status.st_size);
}

void File::Read(void* data, std::size_t bytes, std::size_t offset) const {
    for (std::size_t done = 0; done < bytes;) {
        const ssize_t count = pread(descriptor_, static_cast<char*>(data) + done, bytes - done,
                                    static_cast<off_t>(offset + done));
        if (count == 0) Fail("read to the end of", path_, ENODATA);
        if (count < 0 && errno != EINTR) Fail("read", path_);
        if (count > 0) done += static_cast<std::size_t>(count);
    }
}

void File::Write(const void* data, std::size_t bytes, std::size_t offset) const {
    for (std::size_t done = 0; done < bytes;) {
        const ssize_t count = WithoutSignals(bytes - done, [&] {
            return pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done,
                          static_cast<off_t>(offset + done));
        });
        if (count < 0 && errno != EINTR) Fail("write", path_);
        if (count > 0) done += static_cast<std::size_t>(count);
    }
}

void File::Commit() {
    // A full disk may show only now. EINVAL is from a file system that has nothing to write out.
    if (fdatasync(descriptor_) != 0 && errno != EINVAL) Fail("write", path_);
    if (close(std::exchange(descriptor_, -1)) != 0) Fail("write", path_);
    if (std::rename(draft_.c_str(), path_.c_str()) != 0) Fail("write", path_);
    draft_.clear();
}

LogFile::LogFile(std::string path) : path_(std::move(path)) {
    if (const std::size_t at = path_.find("%p"); at != std::string::npos) {
        path_.replace(at, 2, std::to_string(getpid()));
    }
    CheckName("write", path_);
    if (TryOpen()) return;
    if (!fs::is_regular_file(path_) || IsInProc(ResolvePath(path_)))
        Refuse("write", path_, "another process is writing to it");
    fs::path own(path_);
    own.replace_extension(std::to_string(getpid()) + own.extension().string());
    const std::string taken = std::exchange(path_, own);
    if (!TryOpen()) Refuse("write", taken, "another process is writing to it");
    notice_ =
        "another process is writing to '" + taken + "', so this one writes to '" + path_ + "'";
}

bool LogFile::TryOpen() {
    const int descriptor = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) Refuse("write", path_, DescribeErrno());
    // Anyone may write to a device such as /dev/null. A file system without locks cannot tell us.
    struct stat status{};
    const bool taken = fstat(descriptor, &status) == 0 && !S_ISCHR(status.st_mode) &&
                       flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && (!S_ISREG(status.st_mode) || ftruncate(descriptor, 0) == 0)) {
        descriptor_ = descriptor;
        return true;
    }
    const int error = errno;
    close(descriptor);
    if (!taken) Refuse("write", path_, std::generic_category().message(error));
    return false;
}

LogFile::~LogFile() {
    close(descriptor_);
}

void LogFile::Append(std::string_view text) {
    while (!text.empty()) {
        const ssize_t count = WithoutSignals(
            text.size(), [&] { return write(descriptor_, text.data(), text.size()); });
        if (count < 0 && errno != EINTR) Fail("write", path_);
        if (count > 0) text.remove_prefix(static_cast<std::size_t>(count));
    }
}

}  // namespace drv_gpu_lib::detail
