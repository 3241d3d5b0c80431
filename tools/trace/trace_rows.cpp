#include "tools/trace/trace_rows.hpp"

#include <algorithm>
#include <charconv>
#include <system_error>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::tools {
namespace {

constexpr std::size_t kAbsent = kUnlimited;
constexpr std::size_t kMostLinesAboveHeader = 100;
constexpr std::size_t kRequiredColumns = 4;

using ColumnNames = std::array<std::string_view, kColumns>;
constexpr ColumnNames kOwnNames = {
    "op",    "id",   "bytes", "stream",      "time_ns",          "type",          "tag", "pool",
    "route", "from", "to",    "duration_ns", "link_bytes_per_s", "reserved_bytes"};
constexpr ColumnNames kRmmNames = {"action", "pointer", "size", "stream", "time"};

std::string ShowCell(std::string_view cell) {
    return detail::QuoteForMessage(cell, 40);
}

std::optional<std::uint64_t> ParseDigits(std::string_view text, int base) {
    std::uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    return error == std::errc() && end == text.data() + text.size() ? std::optional(value)
                                                                    : std::nullopt;
}

/// A whole number such as "8.388608E+06". One that stops short of its last digit, as "8.39E+06"
/// does, may have been rounded, and gives nothing.
std::optional<std::uint64_t> ParseScientific(std::string_view text) {
    const std::size_t mark = std::min(text.find("E+"), text.find("e+"));
    if (mark == std::string_view::npos || (mark != 1 && text[1] != '.')) return std::nullopt;
    const std::string_view fraction = mark == 1 ? std::string_view() : text.substr(2, mark - 2);
    const std::optional<std::uint64_t> exponent = ParseDigits(text.substr(mark + 2), 10);
    if (!exponent || *exponent > fraction.size() ||
        fraction.find_first_not_of('0', *exponent) != std::string_view::npos) {
        return std::nullopt;
    }
    return ParseDigits(text[0] + std::string(fraction.substr(0, *exponent)), 10);
}

std::uint64_t ParseNumber(std::string_view cell, std::string_view column, bool hexadecimal) {
    std::string_view digits = cell;
    if (hexadecimal && digits == "(nil)") return 0;
    if (digits.substr(0, 2) == "0x" || digits.substr(0, 2) == "0X") {
        digits.remove_prefix(2);
        hexadecimal = true;
    } else if (digits.size() > 2 && digits.substr(digits.size() - 2) == ".0") {
        digits.remove_suffix(2);  // how a column of floats writes a whole number
    }
    if (const auto value = ParseDigits(digits, hexadecimal ? 16 : 10)) return *value;
    if (const auto value = hexadecimal ? std::nullopt : ParseScientific(cell)) return *value;
    throw InvalidArgument(std::string(column) + " is " + (cell.empty() ? "empty" : ShowCell(cell)) +
                          ", not a whole number from 0 to 2^64 - 1 in plain digits");
}

/// RMM's "hours:minutes:seconds.microseconds", in which older versions have a colon for the point.
std::optional<std::uint64_t> ParseClock(std::string_view text) {
    if (text.size() != 15) return std::nullopt;
    const auto hours = ParseDigits(text.substr(0, 2), 10);
    const auto minutes = ParseDigits(text.substr(3, 2), 10);
    const auto seconds = ParseDigits(text.substr(6, 2), 10);
    const auto micros = ParseDigits(text.substr(9), 10);
    if (!hours || !minutes || !seconds || !micros) return std::nullopt;
    return ((((((*hours * 60) + *minutes) * 60) + *seconds) * 1'000'000) + *micros) * 1000;
}

}  // namespace

std::optional<TraceRows::Header> TraceRows::MatchHeader(char separator, bool rmm) const {
    const ColumnNames& names = rmm ? kRmmNames : kOwnNames;
    Header header{separator, rmm, cells_.size(), 0, {}};
    header.positions.fill(kAbsent);
    std::array<bool, kColumns> seen{};
    std::string_view repeated;
    for (std::size_t at = 0; at < cells_.size(); ++at) {
        std::string name = detail::ToLower(detail::TrimSpace(cells_[at]));
        std::replace(name.begin(), name.end(), ' ', '_');
        const auto* const known = std::find(names.begin(), names.end(), name);
        if (name.empty() || known == names.end()) continue;
        const auto column = static_cast<std::size_t>(known - names.begin());
        const bool again = std::exchange(seen.at(column), true);
        // Version 1 lets a file repeat a column that it does not know.
        if (again && column <= static_cast<std::size_t>(Column::Tag)) repeated = *known;
        header.positions.at(column) = again && repeated.empty() ? kAbsent : at;
    }
    const auto* const required_end = header.positions.cbegin() + kRequiredColumns;
    const auto* const missing = std::find(header.positions.cbegin(), required_end, kAbsent);
    const auto absent = std::count(missing, required_end, kAbsent);
    if (absent > 1) return std::nullopt;
    if (absent == 1) {
        throw InvalidArgument(
            "the header has no column " +
            ShowCell(names.at(static_cast<std::size_t>(missing - header.positions.cbegin()))));
    }
    if (!repeated.empty())
        throw InvalidArgument("the header has two columns " + ShowCell(repeated));
    header.least_width = 1 + *std::max_element(header.positions.cbegin(), required_end);
    return header;
}

std::vector<std::string> TraceRows::FindHeader() {
    std::vector<std::string> title;
    while (lines_.GetNumber() <= kMostLinesAboveHeader && lines_.Next()) {
        for (const char separator : {',', ';', '\t'}) {
            if (!SplitCells(lines_.GetLine(), separator, cells_, unquoted_)) continue;
            for (const bool rmm : {false, true}) {
                if (const std::optional<Header> header = MatchHeader(separator, rmm)) {
                    header_ = *header;
                    return title;
                }
            }
            const bool is_event =
                std::any_of(cells_.begin(), cells_.end(), [](std::string_view cell) {
                    return cell == "alloc" || cell == "allocate" || cell == "free";
                });
            if (is_event && cells_.size() >= 3) {
                throw InvalidArgument(
                    "an event comes before any header: expected op,id,bytes,stream");
            }
        }
        title.emplace_back(lines_.GetLine());
    }
    throw InvalidArgument(
        "no header so far: expected op,id,bytes,stream or RMM's "
        "Thread,Time,Action,Pointer,Size,Stream");
}

bool TraceRows::Split() {
    if (!SplitCells(lines_.GetLine(), header_.separator, cells_, unquoted_)) {
        throw InvalidArgument("a quote is not closed, or text follows it");
    }
    const auto filled = std::find_if(cells_.rbegin(), cells_.rend(),
                                     [](std::string_view cell) { return !cell.empty(); });
    const auto used = static_cast<std::size_t>(cells_.rend() - filled);
    if (used == 0) return false;
    const std::size_t needed = lines_.IsUnfinished() ? header_.width : header_.least_width;
    if (used > header_.width || cells_.size() < needed) {
        throw InvalidArgument("the row has " + std::to_string(cells_.size()) +
                              " cells, and the header " + std::to_string(header_.width));
    }
    return true;
}

std::string TraceRows::Show(Column column) const {
    return ShowCell(GetCell(column));
}

std::uint64_t TraceRows::GetNumber(Column column) const {
    return ParseNumber(detail::TrimSpace(GetCell(column)),
                       (header_.rmm ? kRmmNames : kOwnNames).at(static_cast<std::size_t>(column)),
                       header_.rmm && column != Column::Bytes);
}

std::optional<std::uint64_t> TraceRows::GetTime() const {
    if (GetCell(Column::Time).empty()) return std::nullopt;
    return header_.rmm ? ParseClock(GetCell(Column::Time)) : GetNumber(Column::Time);
}

}  // namespace drv_gpu_lib::tools
