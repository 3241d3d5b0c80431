#include "tools/trace/csv.hpp"

#include <algorithm>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "src/core/text.hpp"

namespace drv_gpu_lib::tools {
namespace {

void AppendUtf8(std::string& text, char32_t code) {
    const unsigned extra =
        (code >= 0x80 ? 1U : 0U) + (code >= 0x800 ? 1U : 0U) + (code >= 0x10000 ? 1U : 0U);
    const unsigned lead = extra == 0 ? 0 : (0xFF80U >> extra) & 0xFFU;
    text += static_cast<char>(lead | (code >> (6 * extra)));
    for (unsigned i = extra; i-- > 0;)
        text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU));
}

}  // namespace

LineReader::LineReader(std::istream& input, std::size_t limit) : input_(input), allowance_(limit) {}

void LineReader::DecodeUtf16() {
    std::string text;
    for (std::size_t at = position_; at + 1 < block_.size(); at += 2) {
        const auto byte = [&](bool high) -> char32_t {
            return static_cast<unsigned char>(block_[at + (high == big_endian_ ? 0 : 1)]);
        };
        const char32_t unit = (byte(true) << 8U) | byte(false);
        if (unit >= 0xD800 && unit < 0xDC00) {
            surrogate_ = unit;
            continue;
        }
        const bool paired = surrogate_ != 0 && unit >= 0xDC00 && unit < 0xE000;
        AppendUtf8(text,
                   paired ? 0x10000 + ((surrogate_ - 0xD800) << 10U) + (unit - 0xDC00) : unit);
        surrogate_ = 0;
    }
    block_ = std::move(text);
    position_ = 0;
}

bool LineReader::Refill() {
    block_.resize(64 * kKiB);
    input_.read(block_.data(), static_cast<std::streamsize>(block_.size()));
    if (input_.bad()) throw InvalidArgument("the file cannot be read");
    block_.resize(static_cast<std::size_t>(input_.gcount()));
    position_ = 0;
    if (block_.empty()) return false;
    if (block_.size() > allowance_) throw InvalidArgument("the file is larger than the limit");
    allowance_ -= block_.size();
    if (!started_) {
        const auto starts = [&](std::string_view mark) {
            return block_.compare(0, mark.size(), mark) == 0;
        };
        if (starts("\x1F\x8B") || starts("PK\x03\x04")) {
            throw InvalidArgument(
                "the file is compressed, or a workbook: unpack it, or save it as CSV");
        }
        big_endian_ = starts("\xFE\xFF");
        utf16_ = big_endian_ || starts("\xFF\xFE");
        if (utf16_) position_ = 2;
        if (starts("\xEF\xBB\xBF")) position_ = 3;
        started_ = true;
    }
    if (utf16_) DecodeUtf16();
    return true;
}

bool LineReader::Next() {
    line_.clear();
    ++number_;
    while (position_ < block_.size() || Refill()) {
        if (position_ == block_.size()) continue;
        if (after_cr_ && block_[position_] == '\n') ++position_;
        after_cr_ = false;
        const auto begin = block_.begin() + static_cast<std::ptrdiff_t>(position_);
        const auto end = std::find_if(begin, block_.end(),
                                      [](char letter) { return letter == '\n' || letter == '\r'; });
        line_.append(begin, end);
        position_ = static_cast<std::size_t>(end - block_.begin());
        if (line_.size() > kLongestLine) {
            throw InvalidArgument("the line is longer than the limit of " +
                                  FormatBytes(kLongestLine));
        }
        if (end == block_.end()) continue;
        after_cr_ = *end == '\r';
        ++position_;
        return true;
    }
    unfinished_ = true;
    return !line_.empty();
}

bool SplitCells(std::string_view line, char separator, std::vector<std::string>& cells) {
    cells.clear();
    for (std::size_t at = 0; at <= line.size(); ++at) {
        std::string& cell = cells.emplace_back();
        at = std::min(line.find_first_not_of(' ', at), line.size());
        const bool quoted = at < line.size() && line[at] == '"';
        // Each turn takes the text up to a quote. Two quotes in a row stand for one.
        while (quoted && at < line.size() && line[at] == '"') {
            const std::size_t close = line.find('"', at + 1);
            if (close == std::string_view::npos) return false;
            const bool doubled = close + 1 < line.size() && line[close + 1] == '"';
            cell += line.substr(at + 1, close - at - (doubled ? 0 : 1));
            at = close + 1;
        }
        const std::size_t end = std::min(line.find(separator, at), line.size());
        const std::string_view rest = detail::TrimSpace(line.substr(at, end - at));
        if (quoted && !rest.empty()) return false;
        cell += rest;
        at = end;
    }
    return true;
}

}  // namespace drv_gpu_lib::tools
