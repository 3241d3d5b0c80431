#pragma once

#include <iconv.h>

#include <cstddef>
#include <istream>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace drv_gpu_lib::tools {

/// The lines of a text file in UTF-8 or, after a byte order mark, UTF-16, ended by LF, CRLF or CR.
class LineReader {
public:
    static constexpr std::size_t kLongestLine = 65536;

    /// `limit` is the most bytes to read.
    LineReader(std::istream& input, std::size_t limit);

    /// False at the end. Throws InvalidArgument, without the place, beyond a limit.
    bool Next();

    [[nodiscard]] std::string_view GetLine() const noexcept { return line_; }
    /// Counted from 1.
    [[nodiscard]] std::size_t GetNumber() const noexcept { return number_; }
    /// Whether the file ended in this line, with no line break.
    [[nodiscard]] bool IsUnfinished() const noexcept { return unfinished_; }

private:
    bool Refill();
    void DecodeUtf16();

    std::istream& input_;
    std::size_t allowance_;
    std::string block_;
    std::size_t position_ = 0;
    std::string line_;
    std::size_t number_ = 0;
    bool started_ = false;
    /// Null unless the file is in UTF-16.
    std::unique_ptr<std::remove_pointer_t<iconv_t>, int (*)(iconv_t)> utf16_{nullptr, iconv_close};
    /// The start of a character that the last block of the file ended in.
    std::string undecoded_;
    bool after_cr_ = false;
    bool unfinished_ = false;
};

/// Splits a line into `cells`, without their quotes and the space around them. They lie in `line`
/// or in `unquoted`. False if a quote is left open or is followed by more text.
[[nodiscard]] bool SplitCells(std::string_view line, char separator,
                              std::vector<std::string_view>& cells, std::string& unquoted);

}  // namespace drv_gpu_lib::tools
