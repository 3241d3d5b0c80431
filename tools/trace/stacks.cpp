#include "tools/trace/stacks.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "tools/trace/ranking.hpp"

namespace drv_gpu_lib::tools {
namespace {

/// Numbers the tags, or the manager's pools and then the private ones.
class Owners {
public:
    Owners(const Trace& trace, Side side, StackBy by) : trace_(trace), side_(side), by_(by) {}

    [[nodiscard]] std::size_t GetCount() const noexcept {
        return by_ == StackBy::Tag ? trace_.tags.size() : kMemoryTypes.size() + trace_.pools.size();
    }
    [[nodiscard]] std::string GetName(std::size_t owner) const {
        if (by_ == StackBy::Tag) return trace_.tags[owner];
        if (owner >= kMemoryTypes.size()) return trace_.pools[owner - kMemoryTypes.size()];
        return std::string("the manager's ") + ToString(kMemoryTypes.at(owner)) + " pool";
    }

    /// Calls `add(owner, bytes)` for the side's events in a range. A free adds the negative.
    template <typename Add>
    void ForEachEvent(std::size_t begin, std::size_t end, Add add) const {
        for (std::size_t i = begin; i < end; ++i) {
            const TraceBlock& block = trace_.blocks[trace_.events[i].block];
            if (GetSide(block.type) != side_) continue;
            const std::size_t pool = block.pool == 0 ? static_cast<std::size_t>(block.type)
                                                     : kMemoryTypes.size() + block.pool;
            add(by_ == StackBy::Tag ? block.tag : pool,
                trace_.events[i].is_free ? -block.bytes : block.bytes);
        }
    }

private:
    const Trace& trace_;
    Side side_;
    StackBy by_;
};

/// Those that ever hold a byte. The first kMostBands come by falling peak.
std::vector<std::size_t> RankOwners(const Owners& owners, std::size_t events) {
    std::vector<std::size_t> live(owners.GetCount());
    std::vector<std::size_t> peaks(owners.GetCount());
    owners.ForEachEvent(0, events, [&](std::size_t owner, std::size_t bytes) {
        peaks[owner] = std::max(peaks[owner], live[owner] += bytes);
    });
    std::vector<std::size_t> ranked;
    for (std::size_t owner = 0; owner < peaks.size(); ++owner) {
        if (peaks[owner] != 0) ranked.push_back(owner);
    }
    SortHeaviestFirst(ranked, kMostBands, [&](std::size_t owner) { return peaks[owner]; });
    return ranked;
}

}  // namespace

std::vector<Band> StackLiveBytes(const Trace& trace, Side side, const SideHistory& history,
                                 StackBy by) {
    const Owners owners(trace, side, by);
    const std::vector<std::size_t> ranked = RankOwners(owners, trace.events.size());
    std::vector<Band> bands(std::min(ranked.size(), kMostBands));
    std::vector<std::uint8_t> band_of(owners.GetCount(), kMostBands - 1);
    const std::size_t named = ranked.size() > kMostBands ? kMostBands - 1 : ranked.size();
    for (std::size_t band = 0; band < named; ++band) {
        bands[band].name = owners.GetName(ranked[band]);
        band_of[ranked[band]] = static_cast<std::uint8_t>(band);
    }
    for (const auto& [slices, column] : {std::pair(&history.by_event, &Band::by_event),
                                         std::pair(&history.by_time, &Band::by_time)}) {
        std::array<std::size_t, kMostBands> live{};
        std::size_t passed = 0;
        for (const HistorySlice& slice : *slices) {
            owners.ForEachEvent(
                std::exchange(passed, slice.events_at_most), slice.events_at_most,
                [&](std::size_t owner, std::size_t bytes) { live[band_of[owner]] += bytes; });
            for (std::size_t band = 0; band < bands.size(); ++band) {
                (bands[band].*column).push_back(live[band]);
            }
        }
    }
    return bands;
}

}  // namespace drv_gpu_lib::tools
