#pragma once

#include <string>
#include <string_view>

namespace drv_gpu_lib::detail {

/// A file that is only added to, with no buffer of its own.
class LogFile {
public:
    /// Empties the file. "%p" in `path` becomes the process id. If another process has the file,
    /// that id goes before the extension. Throws InvalidArgument.
    explicit LogFile(std::string path);
    LogFile(const LogFile&) = delete;
    LogFile& operator=(const LogFile&) = delete;
    ~LogFile();

    /// Throws std::system_error.
    void Append(std::string_view text);

    /// Says which file it has instead; empty if it has the one that was named.
    [[nodiscard]] const std::string& GetNotice() const noexcept { return notice_; }

private:
    /// False if another process has the file.
    [[nodiscard]] bool TryOpen();

    std::string path_;
    std::string notice_;
    int descriptor_ = -1;
};

}  // namespace drv_gpu_lib::detail
