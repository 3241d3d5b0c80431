#pragma once

#include <cstddef>
#include <string>

namespace drv_gpu_lib::detail {

/// The absolute name of the file that writing to `path` would reach, which need not exist. A
/// descriptor's link in /proc is not followed.
[[nodiscard]] std::string ResolvePath(const std::string& path);

/// An open file. Errors name it.
class File {
public:
    /// Throws InvalidArgument unless `path` is a regular file that can be read.
    [[nodiscard]] static File OpenToRead(const std::string& path);
    /// Writes beside `path`, which keeps its old contents until Commit.
    [[nodiscard]] static File OpenToReplace(const std::string& path);

    File(const File&) = delete;
    File& operator=(const File&) = delete;
    ~File();

    [[nodiscard]] std::size_t GetSize() const;
    /// Any number of threads may call these two at once. They throw std::system_error.
    void Read(void* data, std::size_t bytes, std::size_t offset) const;
    void Write(const void* data, std::size_t bytes, std::size_t offset) const;
    void Commit();

private:
    File(int descriptor, std::string path, std::string draft) noexcept;

    int descriptor_;
    std::string path_;
    std::string draft_;
};

}  // namespace drv_gpu_lib::detail
