#include "src/system/log_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "src/system/file.hpp"
#include "src/system/file_calls.hpp"

namespace drv_gpu_lib::detail {

namespace fs = std::filesystem;
using namespace files;

namespace {

bool IsSameFile(const struct stat& first, const struct stat& second) noexcept {
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/// False if another process has it. A file system without locks cannot tell us.
bool TryLock(const Descriptor& file) noexcept {
    return flock(file.Get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

}  // namespace

LogFile::LogFile(std::string path) : path_(std::move(path)) {
    for (std::size_t at = 0; (at = path_.find("%p", at)) != std::string::npos;) {
        path_.replace(at, 2, std::to_string(getpid()));
    }
    CheckName("write", path_);
    if (TryOpen()) return;
    if (!fs::is_regular_file(path_) || IsInProc(resolved_))
        Refuse("write", path_, "another process is writing to it");
    fs::path own(path_);
    own.replace_extension(std::to_string(getpid()) + own.extension().string());
    const std::string taken = std::exchange(path_, own);
    if (!TryOpen()) Refuse("write", taken, "another process is writing to it");
    notice_ =
        "another process is writing to '" + taken + "', so this one writes to '" + path_ + "'";
}

bool LogFile::TryOpen() {
    resolved_ = ResolvePath(path_);
    // Opening a descriptor's name would allow what the descriptor does not.
    if (struct stat link{}; IsInProc(resolved_) && lstat(resolved_.c_str(), &link) == 0 &&
                            (link.st_mode & S_IWUSR) == 0) {
        Refuse("write", path_, "it is open only for reading");
    }
    file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
    if (file_.Get() < 0 || fstat(file_.Get(), &status_) != 0)
        Refuse("write", path_, DescribeErrno());
    // Anyone may write to a device such as /dev/null.
    if (!S_ISCHR(status_.st_mode) && !TryLock(file_)) return false;
    if (!S_ISREG(status_.st_mode)) return true;
    for (const int output : {STDOUT_FILENO, STDERR_FILENO}) {
        struct stat status{};
        if (output == file_.Get() || fstat(output, &status) != 0 || !IsSameFile(status, status_))
            continue;
        output_ = Descriptor::Duplicate(output);
        return true;
    }
    if (IsInProc(resolved_)) return true;
    if (ftruncate(file_.Get(), 0) != 0) Refuse("write", path_, DescribeErrno());
    emptied_ = true;
    return true;
}

void LogFile::Close() noexcept {
    if (emptied_) file_ = Descriptor();
}

// While it was closed, another process may have written it, or a new file have got its number.
bool LogFile::Reopen() noexcept {
    if (file_.Get() >= 0) return true;
    Descriptor file(open(resolved_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    struct stat status{};
    if (file.Get() < 0 || !TryLock(file) || fstat(file.Get(), &status) != 0 ||
        !IsSameFile(status, status_) || status.st_size != written_) {
        return false;
    }
    file_ = std::move(file);
    return true;
}

bool LogFile::IsAt(const std::string& path) const noexcept {
    struct stat status{};
    return stat(path.c_str(), &status) == 0 && IsSameFile(status, status_);
}

void LogFile::Append(std::string_view text) {
    if (!Reopen()) Fail("write", path_, ESTALE);
    const int descriptor = (output_.Get() >= 0 ? output_ : file_).Get();
    while (!text.empty()) {
        const ssize_t count = WithoutSignals(
            text.size(), [&] { return write(descriptor, text.data(), text.size()); });
        if (count < 0 && errno != EINTR) Fail("write", path_);
        if (count <= 0) continue;
        text.remove_prefix(static_cast<std::size_t>(count));
        written_ += count;
    }
}

}  // namespace drv_gpu_lib::detail
