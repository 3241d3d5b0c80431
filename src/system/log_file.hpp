#pragma once

#include <string>
#include <string_view>

namespace drv_gpu_lib::detail {

/// The absolute name of the file that writing to `path` would reach, which need not exist.
[[nodiscard]] std::string ResolvePath(const std::string& path);

/// A file that is only added to, with no buffer of its own.
class LogFile {
public:
    /// Empties the file. "%p" in `path` becomes the process id. Throws InvalidArgument.
    explicit LogFile(std::string path);
    LogFile(const LogFile&) = delete;
    LogFile& operator=(const LogFile&) = delete;
    ~LogFile();

    /// Throws std::system_error.
    void Append(std::string_view text);

private:
    std::string path_;
    int descriptor_ = -1;
};

}  // namespace drv_gpu_lib::detail
