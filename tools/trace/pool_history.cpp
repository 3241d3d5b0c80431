#include "tools/trace/pool_history.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include "tools/trace/address_backend.hpp"
#include "tools/workloads/allocation_workloads.hpp"

namespace drv_gpu_lib::tools {
namespace {

MemoryOptions GetPlainOptions() {
    MemoryOptions options;
    for (const MemoryType type : kMemoryTypes) {
        options.budget[type] = kUnlimited;
        options.release_threshold[type] = kUnlimited;
    }
    options.reserve = 0;
    options.pooling = true;
    options.checking = false;
    options.trace_path = "";
    return options;
}

class Slicer {
public:
    /// Positions run from 0 to `end`.
    Slicer(std::size_t slices, double end) : count_(slices), end_(end) {}

    /// Positions never go back. A slice in which nothing happens keeps the last state.
    void Add(double position, const HistorySlice& now) {
        const auto index = std::min(
            count_ - 1, static_cast<std::size_t>(position * static_cast<double>(count_) / end_));
        if (slices_.size() <= index) {
            slices_.resize(index, last_);
            slices_.push_back(now);
        }
        HistorySlice& slice = slices_.back();
        slice = {std::min(slice.least_live, now.least_live),
                 std::max(slice.most_live, now.most_live),
                 std::max(slice.most_reserved, now.most_reserved),
                 std::max(slice.most_recorded, now.most_recorded),
                 (now.most_live > slice.most_live ? now : slice).events_at_most};
        last_ = now;
    }

    [[nodiscard]] const std::vector<HistorySlice>& Get() const noexcept { return slices_; }

private:
    std::size_t count_;
    double end_;
    HistorySlice last_;
    std::vector<HistorySlice> slices_;
};

/// Adds an event to the live bytes, and gives its side.
Side Apply(const Trace& trace, std::size_t event, BySide<std::size_t>& live) noexcept {
    const TraceBlock& block = trace.blocks[trace.events[event].block];
    const Side side = GetSide(block.type);
    live[side] += trace.events[event].is_free ? -block.bytes : block.bytes;
    return side;
}

void FindPeaks(const Trace& trace, PoolHistory& history) {
    history.peak.event = trace.peak_event;
    history.peak.live_bytes = trace.peak_live_bytes;
    BySide<std::size_t> live;
    for (std::size_t event = 0; event < trace.events.size(); ++event) {
        const Side side = Apply(trace, event, live);
        PoolAtPeak& peak = history.sides[side].peak;
        if (live[side] <= peak.live_bytes) continue;
        peak.event = event;
        peak.live_bytes = live[side];
    }
}

/// The history of one side, event by event.
class SideWatch {
public:
    SideWatch(const Trace& trace, Side side)
        : trace_(trace),
          side_(side),
          by_event_(std::min(kMostHistorySlices, trace.events.size()),
                    static_cast<double>(trace.events.size())),
          by_time_(kMostHistorySlices, static_cast<double>(trace.duration_ns)) {}

    void Note(std::size_t event, std::size_t live, std::size_t reserved) {
        const bool recorded = side_ == Side::Device && !trace_.reserved_bytes.empty();
        const HistorySlice now{live, live, reserved, recorded ? trace_.reserved_bytes[event] : 0,
                               event + 1};
        peak_reserved_ = std::max(peak_reserved_, reserved);
        by_event_.Add(static_cast<double>(event), now);
        if (trace_.times_ns.empty() || trace_.duration_ns == 0) return;
        by_time_.Add(static_cast<double>(trace_.times_ns[event]), now);
        // Copies may go on after the last event.
        if (event + 1 == trace_.events.size())
            by_time_.Add(static_cast<double>(trace_.duration_ns), now);
    }

    void WriteTo(SideHistory& history) const {
        history.by_event = by_event_.Get();
        history.by_time = by_time_.Get();
        history.peak_reserved_bytes = peak_reserved_;
    }

private:
    const Trace& trace_;
    Side side_;
    Slicer by_event_;
    Slicer by_time_;
    std::size_t peak_reserved_ = 0;
};

/// The pool, with a look at its size after each event.
class WatchedPool final : public PoolAllocator {
public:
    /// `history` has the peaks of live bytes.
    WatchedPool(AddressBackend& backend, const Trace& trace, const PoolHistory& history)
        : PoolAllocator(backend, GetPlainOptions()), backend_(backend), trace_(trace) {
        for (const Side side : kSides) {
            if (history.sides[side].peak.live_bytes != 0) watches_[side].emplace(trace, side);
        }
    }

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return AllocateAs(MemoryType::Device, bytes, stream);
    }
    void* AllocateAs(MemoryType type, std::size_t bytes, const Stream& stream) override {
        // Host memory comes from the system and not from the backend, so it would be real.
        const MemoryType played = type == MemoryType::Host ? MemoryType::Shared : type;
        void* const pointer = type == MemoryType::Device
                                  ? PoolAllocator::Allocate(bytes, stream)
                                  : PoolAllocator::AllocateAs(played, bytes, stream);
        Note();
        return pointer;
    }
    void Free(void* pointer, std::size_t bytes, const Stream& stream) override {
        PoolAllocator::Free(pointer, bytes, stream);
        Note();
    }

    void WriteTo(PoolHistory& history) {
        for (const Side side : kSides) {
            if (const auto& watch = watches_[side]) watch->WriteTo(history.sides[side]);
        }
        history.peak_reserved_bytes = GetPeakReserved();
    }

private:
    void Note() {
        if (event_ == trace_.events.size()) return;  // the replay is clearing up
        Apply(trace_, event_, live_);
        for (const Side side : kSides) {
            if (auto& watch = watches_[side])
                watch->Note(event_, live_[side], backend_.GetHeldBytes(side));
        }
        ++event_;
    }

    const AddressBackend& backend_;
    const Trace& trace_;
    BySide<std::optional<SideWatch>> watches_;
    std::size_t event_ = 0;
    BySide<std::size_t> live_;
};

void SortByAddress(std::vector<AddressRange>& ranges) {
    std::sort(ranges.begin(), ranges.end(),
              [](const AddressRange& a, const AddressRange& b) { return a.begin < b.begin; });
}

std::vector<AddressRange> ListLive(const Trace& trace, const std::vector<void*>& pointers) {
    std::vector<AddressRange> live;
    for (std::size_t i = 0; i < pointers.size(); ++i) {
        if (pointers[i] == nullptr) continue;
        live.push_back({reinterpret_cast<std::uintptr_t>(pointers[i]),
                        detail::AlignUp(trace.blocks[i].bytes, kMinAlignment)});
    }
    SortByAddress(live);
    return live;
}

/// Takes a hole off the map. Its ends are counted in cells.
void ClearCells(std::vector<double>& map, double begin, double end) {
    for (auto cell = static_cast<std::size_t>(begin); cell < map.size(); ++cell) {
        const auto edge = static_cast<double>(cell);
        if (edge >= end) return;
        map[cell] = std::max(0.0, map[cell] - (std::min(end, edge + 1) - std::max(begin, edge)));
    }
}

/// Both lists are by address, and `live` may have blocks that lie elsewhere.
void FindHoles(const std::vector<AddressRange>& held, const std::vector<AddressRange>& live,
               PoolAtPeak& peak) {
    for (const AddressRange& range : held) peak.reserved_bytes += range.bytes;
    if (held.empty()) return;
    peak.map.assign(kPoolMapCells, 1);
    const double cells_per_byte =
        static_cast<double>(kPoolMapCells) / static_cast<double>(peak.reserved_bytes);
    auto block = live.begin();
    std::size_t before = 0;
    for (const AddressRange& range : held) {
        std::size_t covered = 0;
        const auto add_hole_up_to = [&](std::size_t offset) {
            if (offset <= covered) return;
            peak.holes.push_back(offset - covered);
            ClearCells(peak.map, static_cast<double>(before + covered) * cells_per_byte,
                       static_cast<double>(before + offset) * cells_per_byte);
        };
        for (; block != live.end() && block->begin < range.begin + range.bytes; ++block) {
            if (block->begin < range.begin) continue;
            add_hole_up_to(block->begin - range.begin);
            covered = block->begin - range.begin + block->bytes;
        }
        add_hole_up_to(range.bytes);
        before += range.bytes;
    }
    std::sort(peak.holes.begin(), peak.holes.end(), std::greater<>());
}

}  // namespace

PoolHistory SimulatePool(const Trace& trace) {
    PoolHistory history;
    history.device_bytes = std::max(80 * kGiB, detail::AlignUp(4 * trace.peak_live_bytes, kGiB));
    const auto backend = std::make_shared<AddressBackend>(history.device_bytes);
    Replayer replayer(trace, *backend);
    FindPeaks(trace, history);
    WatchedPool pool(*backend, trace, history);
    const auto look = [&](std::size_t event) {
        const std::vector<AddressRange> live = ListLive(trace, replayer.GetPointers());
        std::vector<AddressRange> both;
        for (const Side side : kSides) {
            const std::vector<AddressRange> held = backend->ListHeld(side);
            PoolAtPeak& peak = history.sides[side].peak;
            if (peak.event == event) FindHoles(held, live, peak);
            both.insert(both.end(), held.begin(), held.end());
        }
        SortByAddress(both);
        if (history.peak.event == event) FindHoles(both, live, history.peak);
    };
    replayer.Run(
        pool, {history.peak.event, history.sides.device.peak.event, history.sides.host.peak.event},
        look);
    pool.WriteTo(history);
    return history;
}

}  // namespace drv_gpu_lib::tools
