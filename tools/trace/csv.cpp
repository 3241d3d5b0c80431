#include "tools/trace/csv.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::tools {
namespace {

/// The byte order mark tells the converter the order.
iconv_t OpenUtf16Converter() {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<std::intptr_t>(converter) == -1)
        throw InvalidArgument("this system's iconv cannot read UTF-16: save the file as UTF-8");
    return converter;
}

}  // namespace

LineReader::LineReader(std::istream& input, std::size_t limit) : input_(input), allowance_(limit) {}

void LineReader::DecodeUtf16() {
    undecoded_ += block_;
    block_.resize(2 * undecoded_.size());  // Two bytes of UTF-16 become three at most.
    char* in = undecoded_.data();
    char* out = block_.data();
    std::size_t in_left = undecoded_.size();
    std::size_t out_left = block_.size();
    while (iconv(utf16_.get(), &in, &in_left, &out, &out_left) == static_cast<std::size_t>(-1) &&
           errno == EILSEQ) {
        // Half of a surrogate pair is shown as a stray byte of UTF-8 is.
        *out++ = '?';
        --out_left;
        in += 2;
        in_left -= 2;
    }
    block_.resize(block_.size() - out_left);
    undecoded_.erase(0, undecoded_.size() - in_left);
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
        if (starts("\xFE\xFF") || starts("\xFF\xFE")) utf16_.reset(OpenUtf16Converter());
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

bool SplitCells(std::string_view line, char separator, std::vector<std::string_view>& cells,
                std::string& unquoted) {
    cells.clear();
    unquoted.clear();
    if (unquoted.capacity() < line.size()) unquoted.reserve(line.size());  // so that it never moves
    for (std::size_t at = 0; at <= line.size(); ++at) {
        const std::size_t start = unquoted.size();
        at = std::min(line.find_first_not_of(' ', at), line.size());
        const bool quoted = at < line.size() && line[at] == '"';
        // Each turn takes the text up to a quote. Two quotes in a row stand for one.
        while (quoted && at < line.size() && line[at] == '"') {
            const std::size_t close = line.find('"', at + 1);
            if (close == std::string_view::npos) return false;
            const bool doubled = close + 1 < line.size() && line[close + 1] == '"';
            unquoted += line.substr(at + 1, close - at - (doubled ? 0 : 1));
            at = close + 1;
        }
        const std::size_t end = std::min(line.find(separator, at), line.size());
        const std::string_view rest = detail::TrimSpace(line.substr(at, end - at));
        if (quoted && !rest.empty()) return false;
        cells.push_back(quoted ? std::string_view(unquoted).substr(start) : rest);
        at = end;
    }
    return true;
}

}  // namespace drv_gpu_lib::tools
