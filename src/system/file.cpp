#include "src/system/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <utility>

#include "src/system/file_calls.hpp"

namespace drv_gpu_lib::detail {

namespace fs = std::filesystem;
using namespace files;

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
    if (IsOfProc(path))
        Refuse("read", path, "/proc makes up its files, and does not tell their sizes");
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
    // A file with no name goes with the process, however that ends. Naming it later needs /proc,
    // and some file systems, such as NFS, have no such files.
    int descriptor =
        access("/proc/self/fd", X_OK) != 0
            ? -1
            : open(fs::path(target).parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
    if (descriptor < 0)
        descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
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
    if (struct stat status{}; fstat(descriptor_, &status) == 0 && status.st_nlink == 0) {
        const std::string self = "/proc/self/fd/" + std::to_string(descriptor_);
        if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0)
            Fail("write", path_);
    }
    if (close(std::exchange(descriptor_, -1)) != 0) Fail("write", path_);
    if (std::rename(draft_.c_str(), path_.c_str()) != 0) Fail("write", path_);
    draft_.clear();
}

}  // namespace drv_gpu_lib::detail
