#include "tools/trace/trace.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <deque>
#include <filesystem>
#include <fstream>
#include <optional>
#include <queue>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "DrvGPU/core/errors.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/system/text.hpp"
#include "tools/trace/csv.hpp"

namespace drv_gpu_lib::tools {
namespace {

using Cells = std::vector<std::string>;

constexpr std::size_t kAbsent = kUnlimited;
constexpr std::size_t kMostLinesAboveHeader = 100;

enum Column : std::uint8_t { kOp, kId, kBytes, kStream, kTime, kType, kTag, kColumns };
constexpr std::size_t kRequiredColumns = 4;
using ColumnNames = std::array<std::string_view, kColumns>;
constexpr ColumnNames kOwnNames = {"op", "id", "bytes", "stream", "time_ns", "type", "tag"};
constexpr ColumnNames kRmmNames = {"action", "pointer", "size", "stream", "time", "", ""};

struct Header {
    char separator = ',';
    bool rmm = false;
    std::size_t width = 0;
    std::array<std::size_t, kColumns> positions{};
};

std::string Show(std::string_view cell) {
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
    throw InvalidArgument(std::string(column) + " is " + (cell.empty() ? "empty" : Show(cell)) +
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

std::optional<Header> MatchHeader(const Cells& cells, char separator, bool rmm) {
    const ColumnNames& names = rmm ? kRmmNames : kOwnNames;
    Header header{separator, rmm, cells.size(), {}};
    header.positions.fill(kAbsent);
    std::string_view repeated;
    for (std::size_t at = 0; at < cells.size(); ++at) {
        std::string name = detail::ToLower(detail::TrimSpace(cells[at]));
        std::replace(name.begin(), name.end(), ' ', '_');
        const auto* const known = std::find(names.begin(), names.end(), name);
        if (name.empty() || known == names.end()) continue;
        std::size_t& position =
            header.positions.at(static_cast<std::size_t>(known - names.begin()));
        if (position != kAbsent) repeated = *known;
        position = at;
    }
    const auto* const required_end = header.positions.cbegin() + kRequiredColumns;
    const auto* const missing = std::find(header.positions.cbegin(), required_end, kAbsent);
    const auto absent = std::count(missing, required_end, kAbsent);
    if (absent > 1) return std::nullopt;
    if (absent == 1) {
        throw InvalidArgument(
            "the header has no column " +
            Show(names.at(static_cast<std::size_t>(missing - header.positions.cbegin()))));
    }
    if (!repeated.empty()) throw InvalidArgument("the header has two columns " + Show(repeated));
    return header;
}

class TraceParser {
public:
    TraceParser(std::istream& input, const std::string& name)
        : lines_(input, kLargestTraceFile), name_(name) {}

    Trace Parse() {
        try {
            FindHeader();
            while (lines_.Next()) ParseLine();
        } catch (const InvalidArgument& error) {
            throw InvalidArgument(Locate(error.what()));
        }
        RefuseDoubleFrees();
        NumberStreams();
        if (!strays_.empty()) {
            trace_.warnings.push_back(name_ + ": left out " + std::to_string(strays_.size()) +
                                      " frees of blocks from before the recording began");
        }
        if (failures_ != 0) {
            trace_.warnings.push_back(name_ + ": left out " + std::to_string(failures_) +
                                      " allocations that had failed");
        }
        if (trace_.times_ns.size() != trace_.events.size()) trace_.times_ns.clear();
        return std::move(trace_);
    }

private:
    /// The standard hash of a number is the number, and addresses share their low bits.
    struct Scatter {
        std::size_t operator()(std::uint64_t key) const noexcept {
            return (key ^ (key >> 29U)) * 0x9E3779B97F4A7C15U;
        }
    };

    /// The free of an id that is not live.
    struct Stray {
        std::uint64_t id = 0;
        std::size_t line = 0;
        std::size_t blocks_before = 0;
    };

    /// Done at the end, so that a trace without strays needs no set of all its ids.
    void RefuseDoubleFrees() const {
        if (strays_.empty()) return;
        std::unordered_set<std::uint64_t, Scatter> unseen;
        for (const Stray& stray : strays_) unseen.insert(stray.id);
        std::size_t block = 0;
        for (const Stray& stray : strays_) {
            for (; block < stray.blocks_before; ++block) unseen.erase(ids_[block]);
            if (unseen.erase(stray.id) != 0) continue;
            const std::string id =
                header_.rmm ? detail::FormatAddress(reinterpret_cast<const void*>(stray.id))
                            : std::to_string(stray.id);
            throw InvalidArgument(name_ + ":" + std::to_string(stray.line) + ": " + Show(id) +
                                  " is freed a second time");
        }
    }

    /// A replay has a Stream for each number, and its time grows with the square of their count.
    void NumberStreams() {
        constexpr std::size_t kUnshared = 64;
        std::vector<std::size_t> last_event(streams_.size());
        for (std::size_t i = 0; i < named_.size(); ++i) last_event[named_[i]] = i;
        std::vector<std::uint16_t> numbers;
        std::queue<std::uint16_t> over;
        for (std::size_t i = 0; i < named_.size(); ++i) {
            if (named_[i] == numbers.size()) {
                if (over.empty() && trace_.streams == kMostTraceStreams) {
                    throw InvalidArgument(name_ + ": more than " +
                                          std::to_string(kMostTraceStreams) +
                                          " streams are in use at event " + std::to_string(i + 1));
                }
                const bool fresh = over.empty() || trace_.streams < kUnshared;
                numbers.push_back(fresh ? static_cast<std::uint16_t>(trace_.streams++)
                                        : over.front());
                if (!fresh) over.pop();
            }
            trace_.events[i].stream = numbers[named_[i]];
            if (last_event[named_[i]] == i) over.push(numbers[named_[i]]);
        }
        trace_.named_streams = numbers.size();
    }

    [[nodiscard]] std::string Locate(const std::string& cause) const {
        return name_ + ":" + std::to_string(lines_.GetNumber()) + ": " + cause;
    }

    void FindHeader() {
        while (lines_.GetNumber() < kMostLinesAboveHeader && lines_.Next()) {
            for (const char separator : {',', ';', '\t'}) {
                if (!SplitCells(lines_.GetLine(), separator, cells_)) continue;
                for (const bool rmm : {false, true}) {
                    if (const std::optional<Header> header = MatchHeader(cells_, separator, rmm)) {
                        header_ = *header;
                        return;
                    }
                }
                const bool is_event =
                    std::any_of(cells_.begin(), cells_.end(), [](const std::string& cell) {
                        return cell == "alloc" || cell == "allocate" || cell == "free";
                    });
                if (is_event && cells_.size() >= 3) {
                    throw InvalidArgument(
                        "an event comes before any header: expected op,id,bytes,stream");
                }
            }
        }
        throw InvalidArgument(
            "no header so far: expected op,id,bytes,stream or RMM's "
            "Thread,Time,Action,Pointer,Size,Stream");
    }

    void ParseLine() {
        if (!lines_.IsUnfinished()) {
            ParseRow();
            return;
        }
        try {
            ParseRow();
            const std::size_t last = cells_.size() - 1;
            if (header_.positions[kBytes] == last || header_.positions[kId] == last) {
                trace_.warnings.push_back(
                    Locate("the last line has no end, so its last number may be cut short"));
            }
        } catch (const InvalidArgument& error) {
            trace_.warnings.push_back(Locate(
                std::string("left out the last line, which seems cut off: ") + error.what()));
        }
    }

    [[nodiscard]] std::string_view GetCell(Column column) const {
        const std::size_t position = header_.positions.at(column);
        return position < cells_.size() ? std::string_view(cells_[position]) : std::string_view();
    }

    [[nodiscard]] std::uint64_t GetNumber(Column column) const {
        return ParseNumber(detail::TrimSpace(GetCell(column)),
                           (header_.rmm ? kRmmNames : kOwnNames).at(column),
                           header_.rmm && column != kBytes);
    }

    /// Changes the trace only once the whole row is known to be good.
    void ParseRow() {
        if (!SplitCells(lines_.GetLine(), header_.separator, cells_)) {
            throw InvalidArgument("a quote is not closed, or text follows it");
        }
        const auto filled = std::find_if(cells_.rbegin(), cells_.rend(),
                                         [](const std::string& cell) { return !cell.empty(); });
        const auto used = static_cast<std::size_t>(cells_.rend() - filled);
        if (used == 0) return;
        const std::size_t needed =
            lines_.IsUnfinished()
                ? header_.width
                : 1 + *std::max_element(header_.positions.begin(),
                                        header_.positions.begin() + kRequiredColumns);
        if (used > header_.width || cells_.size() < needed) {
            throw InvalidArgument("the row has " + std::to_string(cells_.size()) +
                                  " cells, and the header " + std::to_string(header_.width));
        }
        const std::string op = detail::ToLower(detail::TrimSpace(GetCell(kOp)));
        if (header_.rmm && op == "allocate failure") {
            ++failures_;
            return;
        }
        const std::string_view alloc = header_.rmm ? "allocate" : "alloc";
        if (op != alloc && op != "free") {
            throw InvalidArgument("the operation is " + Show(GetCell(kOp)) + ", not " +
                                  Show(alloc) + " or 'free'");
        }
        const std::uint64_t id = GetNumber(kId);
        const std::uint64_t stream = GetNumber(kStream);
        if (header_.rmm && id == 0 && GetNumber(kBytes) == 0)
            return;  // its empty allocations are null
        if (trace_.events.size() + strays_.size() == kMostTraceEvents)
            throw InvalidArgument("more than 100 million events");
        const std::optional<std::uint64_t> time = GetTime();
        const std::optional<std::uint32_t> block = op == "free" ? Free(id) : Allocate(id);
        if (!block) return;
        const std::size_t index = streams_.try_emplace(stream, streams_.size()).first->second;
        named_.push_back(static_cast<std::uint32_t>(index));
        trace_.events.push_back({*block, 0, op == "free"});
        if (time) AddTime(*time);
    }

    [[nodiscard]] std::optional<std::uint64_t> GetTime() const {
        if (GetCell(kTime).empty()) return std::nullopt;
        return header_.rmm ? ParseClock(GetCell(kTime)) : GetNumber(kTime);
    }

    /// A step back, between threads or at midnight, counts as no time.
    void AddTime(std::uint64_t time) {
        std::vector<std::uint64_t>& times = trace_.times_ns;
        constexpr std::uint64_t kHour = 3'600'000'000'000;
        if (times.empty() || (time < latest_ && latest_ - time > kHour)) latest_ = time;
        times.push_back((times.empty() ? 0 : times.back()) + (std::max(time, latest_) - latest_));
        latest_ = std::max(latest_, time);
    }

    [[nodiscard]] MemoryType GetType() const {
        const std::string_view cell = GetCell(kType);
        if (cell.empty() || cell == "Device") return MemoryType::Device;
        const std::string name = detail::ToLower(cell);
        for (const MemoryType type : kMemoryTypes) {
            if (name == detail::ToLower(ToString(type))) return type;
        }
        throw InvalidArgument("the type is " + Show(GetCell(kType)) +
                              ", not Device, Host, Shared, SVM or Unified");
    }

    std::uint32_t Allocate(std::uint64_t id) {
        TraceBlock block{GetNumber(kBytes), 0, GetType()};
        if (live_.count(id) != 0)
            throw InvalidArgument(Show(GetCell(kId)) + " is allocated while it is live");
        std::size_t live_bytes = 0;
        if (__builtin_add_overflow(live_bytes_, block.bytes, &live_bytes) ||
            live_bytes > detail::kLargestRequest) {
            throw InvalidArgument("the live bytes pass 2^56, which no machine can address");
        }
        std::string_view tag = GetCell(kTag);
        if (tag.size() > 1 && tag[0] == '\'' && detail::NeedsApostrophe(tag.substr(1)))
            tag.remove_prefix(1);
        if (!tag.empty()) {
            const auto [known, fresh] =
                tags_.try_emplace(detail::MakePrintable(tag), trace_.tags.size());
            if (fresh) trace_.tags.push_back(known->first);
            block.tag = static_cast<std::uint32_t>(known->second);
        }
        const auto index = static_cast<std::uint32_t>(trace_.blocks.size());
        trace_.blocks.push_back(block);
        ids_.push_back(id);
        live_.emplace(id, index);
        live_bytes_ = live_bytes;
        if (live_bytes_ > trace_.peak_live_bytes) {
            trace_.peak_live_bytes = live_bytes_;
            trace_.peak_event = trace_.events.size();
        }
        return index;
    }

    std::optional<std::uint32_t> Free(std::uint64_t id) {
        const std::uint64_t stated = GetCell(kBytes).empty() ? 0 : GetNumber(kBytes);
        const auto live = live_.find(id);
        if (live == live_.end()) {
            if (lines_.IsUnfinished())
                throw InvalidArgument(Show(GetCell(kId)) + " is freed, but is not live");
            strays_.push_back({id, lines_.GetNumber(), ids_.size()});
            return std::nullopt;
        }
        const std::uint32_t index = live->second;
        const std::size_t bytes = trace_.blocks[index].bytes;
        if (stated != 0 && stated != bytes) {
            throw InvalidArgument(Show(GetCell(kId)) + " is freed with " + std::to_string(stated) +
                                  " bytes, but was allocated with " + std::to_string(bytes));
        }
        live_.erase(live);
        live_bytes_ -= bytes;
        return index;
    }

    LineReader lines_;
    const std::string& name_;
    Header header_;
    Cells cells_;
    Trace trace_;
    std::unordered_map<std::uint64_t, std::uint32_t, Scatter> live_;
    std::unordered_map<std::uint64_t, std::size_t, Scatter> streams_;
    std::unordered_map<std::string, std::size_t> tags_;
    std::deque<std::uint64_t> ids_;    // of each block
    std::deque<std::uint32_t> named_;  // of each event, its stream by order of appearance
    std::vector<Stray> strays_;
    std::size_t live_bytes_ = 0;
    std::size_t failures_ = 0;
    std::uint64_t latest_ = 0;
};

}  // namespace

Trace ReadTrace(std::istream& input, const std::string& name) {
    return TraceParser(input, name).Parse();
}

Trace ReadTrace(const std::string& path) {
    std::error_code error;
    if (std::filesystem::is_directory(path, error))
        throw InvalidArgument(path + ": it is a directory");
    const std::uintmax_t size = std::filesystem::file_size(path, error);
    if (!error && size > kLargestTraceFile) {
        throw InvalidArgument(path + ": " + FormatBytes(size) + " is more than the limit of " +
                              FormatBytes(kLargestTraceFile));
    }
    std::ifstream file(path, std::ios::binary);
    if (!file) throw InvalidArgument(path + ": " + std::generic_category().message(errno));
    return ReadTrace(file, path);
}

}  // namespace drv_gpu_lib::tools
