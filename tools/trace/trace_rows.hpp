#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/trace/csv.hpp"

namespace drv_gpu_lib::tools {

/// The first four are required.
enum class Column : std::uint8_t {
    Op,
    Id,
    Bytes,
    Stream,
    Time,
    Type,
    Tag,
    Pool,
    Route,
    From,
    To,
    Duration,
    Link,
    Reserved,
};
inline constexpr std::size_t kColumns = static_cast<std::size_t>(Column::Reserved) + 1;

/// The rows of a trace or of RMM's log, with their cells by column. What cannot be read throws
/// InvalidArgument, without the place.
class TraceRows {
public:
    TraceRows(std::istream& input, std::size_t limit) : lines_(input, limit) {}

    /// Gives the lines above it.
    [[nodiscard]] std::vector<std::string> FindHeader();
    [[nodiscard]] bool IsRmm() const noexcept { return header_.rmm; }

    /// False at the end.
    [[nodiscard]] bool Next() { return lines_.Next(); }
    /// Finds the cells of that line. False if all are empty.
    [[nodiscard]] bool Split();
    [[nodiscard]] const LineReader& GetLines() const noexcept { return lines_; }

    /// Empty if the file has no such column.
    [[nodiscard]] std::string_view GetCell(Column column) const noexcept {
        const std::size_t position = GetPosition(column);
        return position < cells_.size() ? cells_[position] : std::string_view();
    }
    /// Whether the row's last cell is filled, and in one of these columns.
    [[nodiscard]] bool EndsWith(std::initializer_list<Column> columns) const noexcept {
        return !cells_.back().empty() &&
               std::any_of(columns.begin(), columns.end(),
                           [&](Column column) { return GetPosition(column) == cells_.size() - 1; });
    }
    /// The cell in quotes, for a message.
    [[nodiscard]] std::string Show(Column column) const;
    [[nodiscard]] std::uint64_t GetNumber(Column column) const;
    [[nodiscard]] std::uint64_t GetNumberOrZero(Column column) const {
        return GetCell(column).empty() ? 0 : GetNumber(column);
    }
    [[nodiscard]] std::optional<std::uint64_t> GetTime() const;

private:
    struct Header {
        char separator = ',';
        bool rmm = false;
        std::size_t width = 0;
        /// The cells that a row needs to reach each required column.
        std::size_t least_width = 0;
        std::array<std::size_t, kColumns> positions{};
    };

    [[nodiscard]] std::optional<Header> MatchHeader(char separator, bool rmm) const;
    [[nodiscard]] std::size_t GetPosition(Column column) const noexcept {
        return header_.positions[static_cast<std::size_t>(column)];
    }

    LineReader lines_;
    Header header_;
    std::vector<std::string_view> cells_;
    std::string unquoted_;
};

}  // namespace drv_gpu_lib::tools
