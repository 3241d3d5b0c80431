#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/version.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/page.hpp"
#include "tools/trace/pool_history.hpp"

namespace drv_gpu_lib::cli {
namespace {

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
        if (__builtin_add_overflow(bytes, size, &bytes)) bytes = kUnlimited;
    }
};

/// The greatest power of two in `value`, or 0.
std::size_t GetClass(std::size_t value) {
    return value == 0 ? 0 : detail::FloorPowerOfTwo(value);
}

Json ListClasses(const std::map<std::size_t, Tally>& classes) {
    Json rows = Json::array();
    for (const auto& [from, tally] : classes)
        rows.push_back({{"from", from}, {"count", tally.count}, {"bytes", tally.bytes}});
    return rows;
}

std::vector<Life> FindLives(const Trace& trace) {
    std::vector<Life> lives(trace.blocks.size());
    for (std::size_t i = 0; i < trace.events.size(); ++i) {
        Life& life = lives[trace.events[i].block];
        (trace.events[i].is_free ? life.end : life.begin) = i;
    }
    return lives;
}

/// The first kMostListed of `items`, by falling weight and then by rising value.
template <typename Weigh>
void KeepHeaviest(std::vector<std::size_t>& items, const Weigh& weigh) {
    const std::size_t kept = std::min(items.size(), kMostListed);
    std::partial_sort(items.begin(), items.begin() + static_cast<std::ptrdiff_t>(kept), items.end(),
                      [&](std::size_t a, std::size_t b) {
                          return weigh(a) != weigh(b) ? weigh(a) > weigh(b) : a < b;
                      });
    items.resize(kept);
}

/// Who holds the blocks that are live just after `event`.
Json DescribeHolders(const Trace& trace, const std::vector<Life>& lives, std::size_t event) {
    Tally all;
    std::vector<Tally> by_tag(trace.tags.size());
    std::map<MemoryType, Tally> by_type;
    std::map<std::size_t, Tally> by_size;
    std::vector<std::size_t> blocks;
    std::vector<std::size_t> tags;
    for (std::size_t i = 0; i < lives.size(); ++i) {
        if (lives[i].begin > event || lives[i].end <= event) continue;
        const tools::TraceBlock& block = trace.blocks[i];
        if (by_tag[block.tag].count == 0) tags.push_back(block.tag);
        blocks.push_back(i);
        for (Tally* const tally :
             {&all, &by_tag[block.tag], &by_type[block.type], &by_size[GetClass(block.bytes)]}) {
            tally->Add(block.bytes);
        }
    }
    Json holders = {{"count", all.count},       {"bytes", all.bytes},
                    {"tag_count", tags.size()}, {"tags", Json::array()},
                    {"types", Json::array()},   {"sizes", ListClasses(by_size)},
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
    std::map<std::size_t, Tally> by_size;
    for (const std::size_t bytes : peak.holes) {
        all.Add(bytes);
        by_size[GetClass(bytes)].Add(bytes);
    }
    return {{"count", all.count},
            {"bytes", all.bytes},
            {"largest_bytes", peak.holes.empty() ? 0 : peak.holes.front()},
            {"sizes", ListClasses(by_size)}};
}

Json ListSlices(const std::vector<tools::HistorySlice>& slices) {
    Json rows = Json::array();
    for (const tools::HistorySlice& slice : slices)
        rows.push_back({slice.least_live, slice.most_live, slice.most_reserved});
    return rows;
}

/// What only the page shows.
Json DescribePlots(const Trace& trace, const std::vector<Life>& lives,
                   const tools::PoolHistory& history) {
    const bool timed = !history.by_time.empty();
    std::map<std::size_t, Tally> sizes;
    std::map<std::size_t, Tally> lifetimes;
    for (std::size_t i = 0; i < lives.size(); ++i) {
        const auto [begin, end] = lives[i];
        const std::size_t bytes = trace.blocks[i].bytes;
        sizes[GetClass(bytes)].Add(bytes);
        if (end == kNever) continue;
        lifetimes[GetClass(timed ? trace.times_ns[end] - trace.times_ns[begin] : end - begin)].Add(
            bytes);
    }
    Json map = Json::array();
    for (const double share : history.peak.map) map.push_back(std::lround(100 * share));
    return {{"by_event", ListSlices(history.by_event)},
            {"by_time", ListSlices(history.by_time)},
            {"peak_time_ns", timed ? trace.times_ns[trace.peak_event] : 0},
            {"sizes", ListClasses(sizes)},
            {"lifetimes", ListClasses(lifetimes)},
            {"map", map}};
}

std::string ChooseOutput(const ReportArguments& arguments) {
    std::string output = arguments.output.value_or(
        std::filesystem::path(arguments.file).filename().replace_extension(".html").string());
    std::error_code error;
    if (std::filesystem::equivalent(arguments.file, output, error))
        throw InvalidArgument(output + ": that is the trace itself; name another file with -o");
    CheckPagePath(output);
    return output;
}

}  // namespace

void RunReport(const ReportArguments& arguments) {
    const std::string output = ChooseOutput(arguments);
    const Trace trace = LoadTrace(arguments.file);
    const tools::PoolHistory history = tools::SimulatePool(trace);
    const std::vector<Life> lives = FindLives(trace);
    const Json summary = {
        {"version", GetVersion()},
        {"file", arguments.file},
        {"output", output},
        {"events", trace.events.size()},
        {"blocks", trace.blocks.size()},
        {"streams", trace.named_streams},
        {"duration_ns", trace.times_ns.empty() ? Json() : Json(trace.times_ns.back())},
        {"peak_live_bytes", trace.peak_live_bytes},
        {"peak_event", std::min(trace.peak_event + 1, trace.events.size())},
        {"peak_reserved_bytes", history.peak_reserved_bytes},
        {"reserved_at_peak_bytes", history.peak.reserved_bytes},
        {"simulated_device_bytes", history.device_bytes},
        {"at_peak", DescribeHolders(trace, lives, trace.peak_event)},
        {"holes_at_peak", DescribeHoles(history.peak)},
        {"never_freed", DescribeHolders(trace, lives, trace.events.size())},
        {"warnings", trace.warnings}};
    WritePage(output, Page::Report,
              {{"summary", summary}, {"plots", DescribePlots(trace, lives, history)}});
    if (arguments.json) {
        Print(summary);
        return;
    }
    const Json& left = summary.at("never_freed");
    std::cout << arguments.file << ": " << trace.events.size() << " events; peak "
              << FormatBytes(trace.peak_live_bytes) << " live, "
              << FormatBytes(history.peak_reserved_bytes)
              << " reserved; blocks never freed: " << left.at("count") << " ("
              << FormatBytes(left.at("bytes")) << ")\nWrote " << output << '\n';
}

}  // namespace drv_gpu_lib::cli
