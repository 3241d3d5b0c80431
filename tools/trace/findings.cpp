#include "tools/trace/findings.hpp"

#include <algorithm>
#include <array>
#include <iomanip>
#include <optional>
#include <sstream>
#include <utility>

#include "src/diagnostics/escape.hpp"
#include "tools/trace/copy_summary.hpp"

namespace drv_gpu_lib::tools {
namespace {

/// Below this, a copy's time is mostly that of its call.
constexpr std::size_t kSmallCopy = 64 * kKiB;

/// The allocations of a trace are cut into this many equal windows.
constexpr std::size_t kWindows = 16;

std::string FormatSeconds(double seconds) {
    constexpr std::array<const char*, 3> kUnits = {" s", " ms", " us"};
    std::size_t unit = 0;
    for (; seconds < 1 && unit + 1 < kUnits.size(); ++unit) seconds *= 1e3;
    std::ostringstream text;
    text << std::fixed << std::setprecision(seconds < 10 ? 2 : 1) << seconds << kUnits.at(unit);
    return text.str();
}

/// Follows the floor of some blocks: in each window, the least that is live before an allocation.
class Floors {
public:
    void Allocate(std::size_t window, std::uint64_t time, std::size_t bytes) noexcept {
        if (!now_ || now_->window != window) {
            Close();
            now_ = {window, time, live_};
        }
        now_->floor = std::min(now_->floor, live_);
        if (live_ > most_) most_time_ = time;
        most_ = std::max(most_, live_);
        live_ += bytes;
    }
    void Free(std::size_t bytes) noexcept { live_ -= bytes; }

    /// The floors at both ends of a rise that goes on to the end, or two zeros. A rise that is over
    /// in the first half of the time that is left is the loading of something.
    [[nodiscard]] std::pair<std::size_t, std::size_t> Finish(std::uint64_t end_time) noexcept {
        Close();
        const bool lasts =
            rises_ >= 4 && last_.window >= kWindows * 3 / 4 &&
            last_.window - first_.window >= kWindows * 3 / 8 &&
            std::min(last_.time, most_time_) > first_.time + ((end_time - first_.time) / 2);
        return {lasts ? first_.floor : 0, lasts ? last_.floor : 0};
    }

private:
    struct Window {
        std::size_t window = 0;
        std::uint64_t time = 0;
        std::size_t floor = kUnlimited;
    };

    void Close() noexcept {
        if (!now_ || now_->floor == last_.floor) return;
        rises_ = now_->floor > last_.floor && now_->window >= kWindows / 2 ? rises_ + 1 : 0;
        last_ = *now_;
        if (rises_ == 0) first_ = last_;
    }

    std::size_t live_ = 0;
    std::size_t most_ = 0;
    std::uint64_t most_time_ = 0;
    std::optional<Window> now_;
    /// The ends of the latest run of windows in which the floor never fell, from the middle on.
    Window first_;
    Window last_;
    unsigned rises_ = 0;
};

/// What the second half of a trace frees of blocks from before the recording: whatever takes their
/// place only looks like growth. One of no stated size counts as the trace's largest block.
std::size_t MeasureReplaced(const Trace& trace, Side side) noexcept {
    if (trace.earlier_frees.empty()) return 0;
    std::size_t largest = 0;
    for (const TraceBlock& block : trace.blocks) {
        if (GetSide(block.type) == side) largest = std::max(largest, block.bytes);
    }
    std::size_t bytes = 0;
    for (const EarlierFree& free : trace.earlier_frees) {
        const bool counts = free.blocks_before >= trace.blocks.size() / 2 &&
                            free.blocks_before < trace.blocks.size() && GetSide(free.type) == side;
        if (counts) bytes = detail::SaturatingAdd(bytes, free.bytes == 0 ? largest : free.bytes);
    }
    return bytes;
}

/// Only allocations count, so it does not matter what the program frees as it exits.
std::optional<Finding> FindGrowth(const Trace& trace, Side side) {
    const bool timed = !trace.times_ns.empty();
    const std::uint64_t end_time = timed ? trace.duration_ns : trace.blocks.size();
    if (trace.blocks.size() < kWindows) return std::nullopt;
    Floors all;
    std::vector<Floors> by_tag(trace.tags.size());
    for (std::size_t i = 0; i < trace.events.size(); ++i) {
        const TraceEvent& event = trace.events[i];
        const TraceBlock& block = trace.blocks[event.block];
        if (GetSide(block.type) != side) continue;
        for (Floors* const floors : {&all, &by_tag[block.tag]}) {
            if (event.is_free) {
                floors->Free(block.bytes);
            } else {
                floors->Allocate(event.block * kWindows / trace.blocks.size(),
                                 timed ? trace.times_ns[i] : event.block, block.bytes);
            }
        }
    }
    std::pair<std::size_t, std::size_t> rise;
    std::string owner;
    for (std::size_t tag = 1; tag < by_tag.size(); ++tag) {
        const auto [from, to] = by_tag[tag].Finish(end_time);
        if (to - from <= rise.second - rise.first) continue;
        rise = {from, to};
        owner = " tagged " + detail::QuoteForMessage(trace.tags[tag]);
    }
    if (const auto whole = all.Finish(end_time);
        (whole.second - whole.first) / 2 > rise.second - rise.first) {
        rise = whole;
        owner.clear();
    }
    if (rise.second - rise.first < detail::SaturatingAdd(MeasureReplaced(trace, side), 64 * kKiB))
        return std::nullopt;
    return Finding{
        "growth", (side == Side::Host ? "Host memory" : "Device memory") + owner + " keeps growing",
        "What stays allocated rose from " + FormatBytes(rise.first) + " to " +
            FormatBytes(rise.second) + " over the second half of the trace.",
        std::string("Free these blocks after their use, or put a limit on what keeps them.") +
            (owner.empty() ? " A tag around each allocation would name their owner." : "")};
}

/// What the recording's allocator held at the start and never filled before its size changed. Work
/// from before the recording may have needed that, of our pool too.
std::size_t MeasureInherited(const Trace& trace) {
    const std::size_t first = trace.reserved_bytes.front();
    std::size_t live = 0;
    std::size_t most = 0;
    for (std::size_t i = 0; i < trace.events.size() && trace.reserved_bytes[i] == first; ++i) {
        const std::size_t bytes = trace.blocks[trace.events[i].block].bytes;
        most = std::max(most, live += trace.events[i].is_free ? -bytes : bytes);
    }
    return first - std::min(first, most);
}

std::optional<Finding> FindExcessReserved(const Trace& trace, std::size_t ours) {
    const std::size_t theirs = trace.FindPeakReserved().value_or(0);
    if (ours == 0 || theirs == 0 || ours >= (theirs - MeasureInherited(trace)) / 10 * 9)
        return std::nullopt;
    return Finding{"reserved", trace.allocator + " reserves more than these blocks need",
                   "It held " + FormatBytes(theirs) +
                       ". In simulation, DrvGPU's pool holds them in " + FormatBytes(ours) + ".",
                   "Try the program on DrvGPU's pool. For Python: drvgpu run script.py."};
}

/// Some of a trace's copies, and whose they are.
class Suspects {
public:
    explicit Suspects(const Trace& trace) : trace_(trace), by_tag_(trace.tags.size()) {}

    void Add(const TraceCopy& copy, std::size_t weight) {
        tally_.Add(copy);
        by_tag_[copy.tag] = detail::SaturatingAdd(by_tag_[copy.tag], weight);
    }

    [[nodiscard]] const CopyTally& GetTally() const noexcept { return tally_; }
    [[nodiscard]] double GetSecondsAtStake() const noexcept {
        return tally_.seconds - tally_.link_seconds;
    }

    [[nodiscard]] std::string Describe(const std::string& what) const {
        std::string text = std::to_string(tally_.count) + " copies " + what + " moved " +
                           FormatBytes(tally_.bytes) + ".";
        if (tally_.seconds > 0) {
            const bool all_timed = tally_.timed_bytes >= static_cast<double>(tally_.bytes);
            text += (all_timed ? " They took " : " Those with a time took ") +
                    FormatSeconds(tally_.seconds);
            if (tally_.compared_seconds >= tally_.seconds) {
                text += ", and the link needs " + FormatSeconds(tally_.link_seconds);
            }
            text += ".";
        }
        const auto most = std::max_element(by_tag_.begin(), by_tag_.end());
        if (most == by_tag_.begin()) return text;
        return text + " The largest share is tagged " +
               detail::QuoteForMessage(
                   trace_.tags[static_cast<std::size_t>(most - by_tag_.begin())]) +
               ".";
    }

private:
    const Trace& trace_;
    CopyTally tally_;
    std::vector<std::size_t> by_tag_;
};

bool CrossesLink(const TraceCopy& copy) noexcept {
    return copy.kind.IsUpload() || copy.kind.IsDownload();
}

Suspects FindPageableCopies(const Trace& trace) {
    Suspects suspects(trace);
    for (const TraceCopy& copy : trace.copies) {
        const bool pageable = copy.kind.from == detail::CopySpace::Pageable ||
                              copy.kind.to == detail::CopySpace::Pageable;
        if (pageable && CrossesLink(copy) && copy.bytes >= kSmallCopy)
            suspects.Add(copy, copy.bytes);
    }
    return suspects;
}

/// Small copies that go the same way, one right after another. Those with a pause or another copy
/// between them may depend on what happens there.
Suspects FindRunsOfSmallCopies(const Trace& trace) {
    constexpr std::size_t kLeastRun = 8;
    constexpr std::uint64_t kPauseNs = 1'000'000;
    const auto is_small = [](const TraceCopy& copy) {
        return copy.bytes < kSmallCopy && copy.kind.route != Route::Host &&
               copy.kind.from != detail::CopySpace::File && copy.kind.to != detail::CopySpace::File;
    };
    const auto ends_run = [&](const TraceCopy& copy, const TraceCopy& next) {
        return !is_small(copy) || !is_small(next) || copy.kind.IsUpload() != next.kind.IsUpload() ||
               copy.kind.IsDownload() != next.kind.IsDownload() ||
               next.time_ns - copy.time_ns > kPauseNs;
    };
    Suspects suspects(trace);
    for (auto begin = trace.copies.begin(); begin != trace.copies.end();) {
        auto end = std::adjacent_find(begin, trace.copies.end(), ends_run);
        if (end != trace.copies.end()) ++end;
        if (static_cast<std::size_t>(end - begin) >= kLeastRun) {
            std::for_each(begin, end, [&](const TraceCopy& copy) { suspects.Add(copy, 1); });
        }
        begin = end;
    }
    return suspects;
}

std::vector<Finding> FindSlowCopies(const Trace& trace) {
    const Suspects pageable = FindPageableCopies(trace);
    const Suspects small = FindRunsOfSmallCopies(trace);
    std::vector<Finding> findings;
    if (pageable.GetTally().count > 1 && pageable.GetTally().bytes >= 8 * kMiB) {
        findings.push_back({"pageable", "Pageable copies could be pinned",
                            pageable.Describe("between the device and pageable memory"),
                            "Allocate host memory that is copied more than once as "
                            "MemoryType::Shared, or pin it in place with a HostRegistration."});
    }
    if (small.GetTally().count >= 100) {
        const bool first = small.GetSecondsAtStake() > pageable.GetSecondsAtStake();
        findings.insert(
            first ? findings.begin() : findings.end(),
            {"small_copies", "Many small copies could be a batch",
             small.Describe("of under " + FormatBytes(kSmallCopy) + ", in runs,"),
             "Pass each run to CopyBatch or CopyBatchAsync, or keep its pieces in one buffer."});
    }
    return findings;
}

}  // namespace

std::vector<Finding> ListFindings(const Trace& trace, const PoolHistory& history) {
    std::vector<Finding> findings;
    const auto add = [&](std::optional<Finding> finding) {
        if (finding) findings.push_back(*std::move(finding));
    };
    for (const Side side : kSides) {
        if (history.sides[side].peak.live_bytes != 0) add(FindGrowth(trace, side));
    }
    add(FindExcessReserved(trace, history.sides.device.peak_reserved_bytes));
    for (Finding& finding : FindSlowCopies(trace)) add(std::move(finding));
    return findings;
}

}  // namespace drv_gpu_lib::tools
