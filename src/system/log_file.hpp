#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>

#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {

/// A file that is only added to, with no buffer of its own. Not thread-safe.
class LogFile {
public:
    /// Empties the file, unless it is named by a descriptor or is the program's own output. "%p" in
    /// `path` becomes the process id. If another process has the file, that id goes before the
    /// extension. Throws InvalidArgument.
    explicit LogFile(std::string path);

    /// Throws std::system_error.
    void Append(std::string_view text);

    /// Gives up the descriptor, and so the lock, of a file that it emptied.
    void Close() noexcept;
    /// Undoes that, as Append does too. False if the file has been moved, changed or taken since.
    [[nodiscard]] bool Reopen() noexcept;

    /// Whether `path` names this file. Any thread may ask this and the next.
    [[nodiscard]] bool IsAt(const std::string& path) const noexcept;
    /// Whether it still has the name that it was opened by.
    [[nodiscard]] bool IsInPlace() const noexcept { return IsAt(resolved_); }

    /// Says which file it has instead; empty if it has the one that was named.
    [[nodiscard]] const std::string& GetNotice() const noexcept { return notice_; }

private:
    /// False if another process has the file.
    [[nodiscard]] bool TryOpen();

    std::string path_;
    std::string resolved_;
    std::string notice_;
    struct stat status_{};  // as it was opened
    off_t written_ = 0;
    bool emptied_ = false;
    Descriptor file_;
    /// If the file is the program's own output, this writes at the program's position in it.
    Descriptor output_;
};

}  // namespace drv_gpu_lib::detail
