#include "tools/cli/trace_json.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <optional>

#include "tools/cli/load_trace.hpp"
#include "tools/trace/copy_summary.hpp"
#include "tools/trace/findings.hpp"
#include "tools/trace/ranking.hpp"
#include "tools/trace/stacks.hpp"

namespace drv_gpu_lib::cli {
namespace {

using tools::Side;
using tools::Trace;

constexpr std::size_t kMostListed = 50;
constexpr std::size_t kNever = kUnlimited;

/// The events that allocate and free a block.
struct Life {
    std::size_t begin = 0;
    std::size_t end = kNever;
};

struct Tally {
    std::size_t count = 0;
    std::size_t bytes = 0;

    void Add(std::size_t size) noexcept {
        ++count;
        bytes = detail::SaturatingAdd(bytes, size);
    }
};

/// A tally for 0, and one from each power of two up to the next.
class Histogram {
public:
    [[nodiscard]] Tally& operator[](std::size_t value) noexcept {
        return tallies_[value == 0 ? 0 : 1 + detail::FloorLog2(value)];
    }

    /// Those that are not empty.
    [[nodiscard]] Json List() const {
        Json rows = Json::array();
        for (std::size_t i = 0; i < tallies_.size(); ++i) {
            const auto [count, bytes] = tallies_[i];
            const std::size_t from = i == 0 ? 0 : std::size_t{1} << (i - 1);
            if (count != 0) rows.push_back({{"from", from}, {"count", count}, {"bytes", bytes}});
        }
        return rows;
    }

private:
    std::array<Tally, 1 + std::numeric_limits<std::size_t>::digits> tallies_{};
};

std::vector<Life> FindLives(const Trace& trace) {
    std::vector<Life> lives(trace.blocks.size());
    for (std::size_t i = 0; i < trace.events.size(); ++i) {
        Life& life = lives[trace.events[i].block];
        (trace.events[i].is_free ? life.end : life.begin) = i;
    }
    return lives;
}

template <typename Weigh>
void KeepHeaviest(std::vector<std::size_t>& items, const Weigh& weigh) {
    tools::SortHeaviestFirst(items, kMostListed, weigh);
    items.resize(std::min(items.size(), kMostListed));
}

/// Who holds the blocks that are live just after `event`, on one side or on both.
Json DescribeHolders(const Trace& trace, const std::vector<Life>& lives, std::size_t event,
                     std::optional<Side> side) {
    Tally all;
    std::vector<Tally> by_tag(trace.tags.size());
    std::map<MemoryType, Tally> by_type;
    Histogram by_size;
    std::vector<std::size_t> blocks;
    std::vector<std::size_t> tags;
    for (std::size_t i = 0; i < lives.size(); ++i) {
        if (lives[i].begin > event || lives[i].end <= event) continue;
        const tools::TraceBlock& block = trace.blocks[i];
        if (side && tools::GetSide(block.type) != side) continue;
        if (by_tag[block.tag].count == 0) tags.push_back(block.tag);
        blocks.push_back(i);
        for (Tally* const tally :
             {&all, &by_tag[block.tag], &by_type[block.type], &by_size[block.bytes]}) {
            tally->Add(block.bytes);
        }
    }
    Json holders = {{"count", all.count},      {"bytes", all.bytes},     {"tag_count", tags.size()},
                    {"tags", Json::array()},   {"types", Json::array()}, {"sizes", by_size.List()},
                    {"largest", Json::array()}};
    KeepHeaviest(tags, [&](std::size_t tag) { return by_tag[tag].bytes; });
    for (const std::size_t tag : tags) {
        holders["tags"].push_back(
            {{"tag", trace.tags[tag]}, {"count", by_tag[tag].count}, {"bytes", by_tag[tag].bytes}});
    }
    for (const auto& [type, tally] : by_type) {
        holders["types"].push_back(
            {{"type", ToString(type)}, {"count", tally.count}, {"bytes", tally.bytes}});
    }
    KeepHeaviest(blocks, [&](std::size_t block) { return trace.blocks[block].bytes; });
    for (const std::size_t i : blocks) {
        const tools::TraceBlock& block = trace.blocks[i];
        holders["largest"].push_back(
            {{"bytes", block.bytes},
             {"tag", trace.tags[block.tag]},
             {"type", ToString(block.type)},
             {"allocated_at", lives[i].begin + 1},
             {"freed_at", lives[i].end == kNever ? Json() : Json(lives[i].end + 1)}});
    }
    return holders;
}

Json DescribeHoles(const tools::PoolAtPeak& peak) {
    Tally all;
    Histogram by_size;
    for (const std::size_t bytes : peak.holes) {
        all.Add(bytes);
        by_size[bytes].Add(bytes);
    }
    return {{"count", all.count},
            {"bytes", all.bytes},
            {"largest_bytes", peak.holes.empty() ? 0 : peak.holes.front()},
            {"sizes", by_size.List()}};
}

Json DescribeMemory(const Trace& trace, const std::vector<Life>& lives, std::optional<Side> side,
                    const tools::PoolAtPeak& peak, std::size_t peak_reserved) {
    return {{"peak_live_bytes", peak.live_bytes},
            {"peak_event", std::min(peak.event + 1, trace.events.size())},
            {"peak_reserved_bytes", peak_reserved},
            {"reserved_at_peak_bytes", peak.reserved_bytes},
            {"at_peak", DescribeHolders(trace, lives, peak.event, side)},
            {"holes_at_peak", DescribeHoles(peak)},
            {"never_freed", DescribeHolders(trace, lives, trace.events.size(), side)}};
}

Json Divide(double part, double whole) {
    return whole > 0 ? Json(part / whole) : Json();
}

Json DescribeCopies(const tools::CopyTally& copies) {
    return {{"count", copies.count},
            {"bytes", copies.bytes},
            {"seconds", copies.seconds > 0 ? Json(copies.seconds) : Json()},
            {"gb_per_s", Divide(copies.timed_bytes / 1e9, copies.seconds)},
            {"share_of_link", Divide(copies.link_seconds, copies.compared_seconds)}};
}

Json ListCopies(const Trace& trace) {
    Json rows = Json::array();
    for (const tools::CopyGroup& group : tools::GroupCopies(trace)) {
        const auto link = static_cast<double>(group.link_bytes_per_s);
        Json row = {{"route", ToString(group.kind.route)},
                    {"from", ToString(group.kind.from)},
                    {"to", ToString(group.kind.to)},
                    {"direction", Json()},
                    {"link_gb_per_s", link > 0 ? Json(link / 1e9) : Json()}};
        if (group.kind.IsUpload()) row["direction"] = "upload";
        if (group.kind.IsDownload()) row["direction"] = "download";
        row.update(DescribeCopies(group.all));
        row["sizes"] = Json::array();
        for (const auto& entry : group.by_size)
            row["sizes"].push_back(DescribeCopies(entry.second));
        rows.push_back(std::move(row));
    }
    return rows;
}

Json ListSlices(const std::vector<tools::HistorySlice>& slices) {
    Json rows = Json::array();
    for (const tools::HistorySlice& slice : slices)
        rows.push_back(
            {slice.least_live, slice.most_live, slice.most_reserved, slice.most_recorded});
    return rows;
}

Json ListBands(const std::vector<tools::Band>& bands) {
    Json rows = Json::array();
    for (const tools::Band& band : bands) {
        rows.push_back({{"name", band.name ? Json(*band.name) : Json()},
                        {"by_event", band.by_event},
                        {"by_time", band.by_time}});
    }
    return rows;
}

Json DescribePlots(const Trace& trace, const std::vector<Life>& lives, Side side,
                   const tools::SideHistory& history) {
    const bool timed = !history.by_time.empty();
    Histogram sizes;
    Histogram lifetimes;
    for (std::size_t i = 0; i < lives.size(); ++i) {
        if (tools::GetSide(trace.blocks[i].type) != side) continue;
        const auto [begin, end] = lives[i];
        const std::size_t bytes = trace.blocks[i].bytes;
        sizes[bytes].Add(bytes);
        if (end == kNever) continue;
        lifetimes[timed ? trace.times_ns[end] - trace.times_ns[begin] : end - begin].Add(bytes);
    }
    Json map = Json::array();
    for (const double share : history.peak.map) map.push_back(std::lround(100 * share));
    return {{"by_event", ListSlices(history.by_event)},
            {"by_time", ListSlices(history.by_time)},
            {"tags", ListBands(StackLiveBytes(trace, side, history, tools::StackBy::Tag))},
            {"pools", ListBands(StackLiveBytes(trace, side, history, tools::StackBy::Pool))},
            {"peak_time_ns", timed ? trace.times_ns[history.peak.event] : 0},
            {"sizes", sizes.List()},
            {"lifetimes", lifetimes.List()},
            {"map", map}};
}

}  // namespace

TraceJson DescribeTrace(const Trace& trace, const tools::PoolHistory& history) {
    const std::vector<Life> lives = FindLives(trace);
    Json summary = {{"events", trace.events.size()},
                    {"blocks", trace.blocks.size()},
                    {"streams", trace.named_streams},
                    {"duration_ns", trace.times_ns.empty() ? Json() : Json(trace.duration_ns)},
                    {"simulated_device_bytes", history.device_bytes},
                    {"recorded", DescribeRecorded(trace)},
                    {"findings", Json::array()}};
    for (const tools::Finding& finding : tools::ListFindings(trace, history)) {
        summary["findings"].push_back({{"kind", finding.kind},
                                       {"title", finding.title},
                                       {"evidence", finding.evidence},
                                       {"fix", finding.fix}});
    }
    summary.update(
        DescribeMemory(trace, lives, std::nullopt, history.peak, history.peak_reserved_bytes));
    Json plots = Json::object();
    for (const Side side : tools::kSides) {
        const tools::SideHistory& own = history.sides[side];
        summary[ToString(side)] =
            DescribeMemory(trace, lives, side, own.peak, own.peak_reserved_bytes);
        if (own.peak.live_bytes != 0)
            plots[ToString(side)] = DescribePlots(trace, lives, side, own);
    }
    summary["copies"] = ListCopies(trace);
    summary["warnings"] = trace.warnings;
    return {std::move(summary), std::move(plots)};
}

}  // namespace drv_gpu_lib::cli
