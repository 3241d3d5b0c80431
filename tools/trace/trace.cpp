#include "tools/trace/trace.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <optional>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "DrvGPU/core/errors.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/system/text.hpp"
#include "tools/trace/stream_numbers.hpp"
#include "tools/trace/trace_rows.hpp"

namespace drv_gpu_lib::tools {
namespace {

/// Gives each tag, or each pool, its index in a list that starts with the empty name.
class Names {
public:
    explicit Names(std::vector<std::string>& list) : list_(list) {}

    std::uint32_t Add(std::string_view cell) {
        if (cell.empty()) return 0;
        if (cell == last_cell_) return last_index_;
        last_cell_ = cell;
        if (cell[0] == '\'' && detail::NeedsApostrophe(cell.substr(1))) cell.remove_prefix(1);
        const auto [known, fresh] = indexes_.try_emplace(detail::MakePrintable(cell), list_.size());
        if (fresh) list_.push_back(known->first);
        return last_index_ = static_cast<std::uint32_t>(known->second);
    }

private:
    std::vector<std::string>& list_;
    std::unordered_map<std::string, std::size_t> indexes_;
    std::string last_cell_;
    std::uint32_t last_index_ = 0;
};

class TraceParser {
public:
    TraceParser(std::istream& input, const std::string& name)
        : rows_(input, kLargestTraceFile), name_(name) {}

    Trace Parse() {
        try {
            for (const std::string& line : rows_.FindHeader()) ParseTitle(line);
            while (rows_.Next()) ParseLine();
        } catch (const InvalidArgument& error) {
            throw InvalidArgument(Locate(error.what()));
        }
        RefuseDoubleFrees();
        trace_.named_streams = streams_.size();
        try {
            NumberStreams(trace_, named_);
        } catch (const InvalidArgument& error) {
            throw InvalidArgument(name_ + ": " + error.what());
        }
        if (!strays_.empty()) {
            trace_.warnings.push_back(name_ + ": left out " + std::to_string(strays_.size()) +
                                      " frees of blocks from before the recording began");
        }
        if (failures_ != 0) {
            trace_.warnings.push_back(name_ + ": left out " + std::to_string(failures_) +
                                      " allocations that had failed");
        }
        if (trace_.times_ns.size() != trace_.events.size()) trace_.times_ns.clear();
        if (trace_.reserved_bytes.size() != trace_.events.size()) trace_.reserved_bytes.clear();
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
                rows_.IsRmm() ? detail::FormatAddress(reinterpret_cast<const void*>(stray.id))
                              : std::to_string(stray.id);
            throw InvalidArgument(name_ + ":" + std::to_string(stray.line) + ": " +
                                  detail::QuoteForMessage(id) + " is freed a second time");
        }
    }

    [[nodiscard]] std::string Locate(const std::string& cause) const {
        return name_ + ":" + std::to_string(rows_.GetLines().GetNumber()) + ": " + cause;
    }

    void ParseTitle(std::string_view line) {
        const auto after = [&](std::string_view key) {
            return line.substr(0, key.size()) == key
                       ? detail::MakePrintable(line.substr(key.size()), 400)
                       : std::string();
        };
        if (const std::string warning = after("# warning: "); !warning.empty())
            trace_.warnings.push_back(name_ + ": " + warning);
        if (trace_.allocator.empty()) trace_.allocator = after("# allocator: ");
    }

    void ParseLine() {
        if (!rows_.GetLines().IsUnfinished()) {
            ParseRow();
            return;
        }
        try {
            ParseRow();
            if (rows_.EndsWith({Column::Id, Column::Bytes, Column::Duration, Column::Link,
                                Column::Reserved})) {
                trace_.warnings.push_back(
                    Locate("the last line has no end, so its last number may be cut short"));
            }
        } catch (const InvalidArgument& error) {
            trace_.warnings.push_back(Locate(
                std::string("left out the last line, which seems cut off: ") + error.what()));
        }
    }

    /// Changes the trace only once the whole row is known to be good.
    void ParseRow() {
        if (!rows_.Split()) return;
        const std::string op = detail::ToLower(detail::TrimSpace(rows_.GetCell(Column::Op)));
        const bool rmm = rows_.IsRmm();
        const std::string_view alloc = rmm ? "allocate" : "alloc";
        if (op == alloc || op == "free") {
            ParseEvent(op != alloc);
        } else if (rmm && op == "allocate failure") {
            ++failures_;
        } else if (!rmm && op == "copy") {
            ParseCopy();
        } else if (!rmm && op == "copied") {
            ParseCopied();
        } else {
            throw InvalidArgument(
                "the operation is " + rows_.Show(Column::Op) + ", not " +
                (rmm ? "'allocate' or 'free'" : "'alloc', 'free', 'copy' or 'copied'"));
        }
    }

    void RequireRoom() const {
        if (trace_.events.size() + trace_.copies.size() + strays_.size() == kMostTraceEvents)
            throw InvalidArgument("more than 100 million events");
    }

    void ParseEvent(bool is_free) {
        const std::uint64_t id = rows_.GetNumber(Column::Id);
        const std::uint64_t stream = rows_.GetNumber(Column::Stream);
        if (rows_.IsRmm() && id == 0 && rows_.GetNumber(Column::Bytes) == 0)
            return;  // its empty allocations are null
        RequireRoom();
        const std::optional<std::uint64_t> time = rows_.GetTime();
        const bool has_reserved =
            !trace_.allocator.empty() && !rows_.GetCell(Column::Reserved).empty();
        const std::size_t reserved = has_reserved ? rows_.GetNumber(Column::Reserved) : 0;
        const std::optional<std::uint32_t> block = is_free ? Free(id) : Allocate(id);
        if (!block) return;
        const std::size_t index = streams_.try_emplace(stream, streams_.size()).first->second;
        named_.push_back(static_cast<std::uint32_t>(index));
        trace_.events.push_back({*block, 0, is_free});
        if (time) trace_.times_ns.push_back(AdvanceTo(*time));
        if (has_reserved) trace_.reserved_bytes.push_back(reserved);
    }

    void ParseCopy() {
        RequireRoom();
        TraceCopy copy;
        copy.kind = {Choose(Column::Route, "the route", kRoutes),
                     Choose(Column::From, "the source", detail::kCopySpaces),
                     Choose(Column::To, "the destination", detail::kCopySpaces)};
        copy.bytes = rows_.GetNumber(Column::Bytes);
        copy.duration_ns = rows_.GetNumberOrZero(Column::Duration);
        copy.link_bytes_per_s = rows_.GetNumberOrZero(Column::Link);
        const std::optional<std::uint64_t> time = rows_.GetTime();
        if (!rows_.GetCell(Column::Id).empty())
            untimed_[rows_.GetNumber(Column::Id)] = trace_.copies.size();
        if (time) copy.time_ns = AdvanceTo(*time);
        copy.tag = tags_.Add(rows_.GetCell(Column::Tag));
        trace_.copies.push_back(copy);
    }

    /// Its copy may be from before the recording began.
    void ParseCopied() {
        const std::uint64_t duration = rows_.GetNumber(Column::Duration);
        const auto copy = untimed_.extract(rows_.GetNumber(Column::Id));
        if (copy) trace_.copies[copy.mapped()].duration_ns = duration;
    }

    /// Gives the time since the first row. A step back, between threads or at midnight, counts as
    /// no time.
    std::uint64_t AdvanceTo(std::uint64_t time) {
        constexpr std::uint64_t kHour = 3'600'000'000'000;
        if (!latest_ || (time < *latest_ && *latest_ - time > kHour)) latest_ = time;
        trace_.duration_ns += std::max(time, *latest_) - *latest_;
        latest_ = std::max(*latest_, time);
        return trace_.duration_ns;
    }

    /// The value that a cell names, in any letter case.
    template <typename Value, std::size_t kCount>
    [[nodiscard]] Value Choose(Column column, const char* what,
                               const std::array<Value, kCount>& values) const {
        const std::string_view cell = rows_.GetCell(column);
        for (const Value value : values) {
            if (cell == ToString(value)) return value;
        }
        std::string names;
        for (const Value value : values) {
            if (detail::ToLower(cell) == detail::ToLower(ToString(value))) return value;
            if (!names.empty()) names += value == values.back() ? " or " : ", ";
            names += ToString(value);
        }
        throw InvalidArgument(std::string(what) + " is " + rows_.Show(column) + ", not " + names);
    }

    [[nodiscard]] MemoryType ParseType() const {
        return rows_.GetCell(Column::Type).empty() ? MemoryType::Device
                                                   : Choose(Column::Type, "the type", kMemoryTypes);
    }

    std::uint32_t Allocate(std::uint64_t id) {
        TraceBlock block{rows_.GetNumber(Column::Bytes), 0, ParseType()};
        if (live_.count(id) != 0)
            throw InvalidArgument(rows_.Show(Column::Id) + " is allocated while it is live");
        std::size_t live_bytes = 0;
        if (__builtin_add_overflow(live_bytes_, block.bytes, &live_bytes) ||
            live_bytes > detail::kLargestRequest) {
            throw InvalidArgument("the live bytes pass 2^56, which no machine can address");
        }
        block.tag = tags_.Add(rows_.GetCell(Column::Tag));
        block.pool = pools_.Add(rows_.GetCell(Column::Pool));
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
        const std::uint64_t stated = rows_.GetNumberOrZero(Column::Bytes);
        const auto live = live_.find(id);
        if (live == live_.end()) {
            if (rows_.GetLines().IsUnfinished())
                throw InvalidArgument(rows_.Show(Column::Id) + " is freed, but is not live");
            strays_.push_back({id, rows_.GetLines().GetNumber(), ids_.size()});
            trace_.earlier_frees.push_back({ids_.size(), stated, ParseType()});
            return std::nullopt;
        }
        const std::uint32_t index = live->second;
        const std::size_t bytes = trace_.blocks[index].bytes;
        if (stated != 0 && stated != bytes) {
            throw InvalidArgument(rows_.Show(Column::Id) + " is freed with " +
                                  std::to_string(stated) + " bytes, but was allocated with " +
                                  std::to_string(bytes));
        }
        live_.erase(live);
        live_bytes_ -= bytes;
        return index;
    }

    TraceRows rows_;
    const std::string& name_;
    Trace trace_;
    Names tags_{trace_.tags};
    Names pools_{trace_.pools};
    std::unordered_map<std::uint64_t, std::uint32_t, Scatter> live_;
    std::unordered_map<std::uint64_t, std::size_t, Scatter> streams_;
    std::unordered_map<std::uint64_t, std::size_t, Scatter> untimed_;  // copies by their ids
    std::deque<std::uint64_t> ids_;                                    // of each block
    std::deque<std::uint32_t> named_;  // of each event, its stream by order of appearance
    std::vector<Stray> strays_;
    std::size_t live_bytes_ = 0;
    std::size_t failures_ = 0;
    std::optional<std::uint64_t> latest_;
};

}  // namespace

Trace ReadTrace(std::istream& input, const std::string& name) {
    if (input.peek() == kPickleMark) {
        throw InvalidArgument(name +
                              ": it is a pickle. A PyTorch memory snapshot is read from a plain "
                              "file: python -m drvgpu report FILE");
    }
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
