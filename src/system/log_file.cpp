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
