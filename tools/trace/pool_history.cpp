#include "tools/trace/pool_history.hpp"

#include <algorithm>
#include <functional>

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
    void Add(double position, std::size_t live, std::size_t reserved) {
        const auto index = std::min(
            count_ - 1, static_cast<std::size_t>(position * static_cast<double>(count_) / end_));
        const HistorySlice now{live, live, reserved};
        if (slices_.size() <= index) {
            slices_.resize(index, last_);
            slices_.push_back(now);
        }
        HistorySlice& slice = slices_.back();
        slice = {std::min(slice.least_live, live), std::max(slice.most_live, live),
                 std::max(slice.most_reserved, reserved)};
        last_ = now;
    }

    [[nodiscard]] const std::vector<HistorySlice>& Get() const noexcept { return slices_; }

private:
    std::size_t count_;
    double end_;
    HistorySlice last_;
    std::vector<HistorySlice> slices_;
};

/// The pool, with a look at its size after each event.
class WatchedPool final : public PoolAllocator {
public:
    WatchedPool(IBackend& backend, const Trace& trace)
        : PoolAllocator(backend, GetPlainOptions()),
          trace_(trace),
          duration_(trace.times_ns.empty() ? 0 : trace.times_ns.back()),
          by_event_(std::min(kMostHistorySlices, trace.events.size()),
                    static_cast<double>(trace.events.size())),
          by_time_(kMostHistorySlices, static_cast<double>(duration_)) {}

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return AllocateAs(MemoryType::Device, bytes, stream);
    }
    void* AllocateAs(MemoryType type, std::size_t bytes, const Stream& stream) override {
        // Host memory comes from the system and not from the backend, so it would be real.
        const MemoryType played = type == MemoryType::Host ? MemoryType::Shared : type;
        void* const pointer = type == MemoryType::Device
                                  ? PoolAllocator::Allocate(bytes, stream)
                                  : PoolAllocator::AllocateAs(played, bytes, stream);
        live_ += bytes;
        Note();
        return pointer;
    }
    void Free(void* pointer, std::size_t bytes, const Stream& stream) override {
        PoolAllocator::Free(pointer, bytes, stream);
        live_ -= bytes;
        Note();
    }

    void WriteTo(PoolHistory& history) {
        history.by_event = by_event_.Get();
        history.by_time = by_time_.Get();
        history.peak_reserved_bytes = GetPeakReserved();
    }

private:
    void Note() {
        if (event_ == trace_.events.size()) return;  // the replay is clearing up
        const std::size_t reserved = GetManager().GetReservedMemory();
        by_event_.Add(static_cast<double>(event_), live_, reserved);
        if (duration_ != 0)
            by_time_.Add(static_cast<double>(trace_.times_ns[event_]), live_, reserved);
        ++event_;
    }

    const Trace& trace_;
    std::uint64_t duration_;
    Slicer by_event_;
    Slicer by_time_;
    std::size_t event_ = 0;
    std::size_t live_ = 0;
};

std::vector<AddressRange> ListLive(const Trace& trace, const std::vector<void*>& pointers) {
    std::vector<AddressRange> live;
    for (std::size_t i = 0; i < pointers.size(); ++i) {
        if (pointers[i] == nullptr) continue;
        live.push_back({reinterpret_cast<std::uintptr_t>(pointers[i]),
                        detail::AlignUp(trace.blocks[i].bytes, kMinAlignment)});
    }
    std::sort(live.begin(), live.end(),
              [](const AddressRange& a, const AddressRange& b) { return a.begin < b.begin; });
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

PoolAtPeak FindHoles(const std::vector<AddressRange>& held, const std::vector<AddressRange>& live) {
    PoolAtPeak peak;
    for (const AddressRange& range : held) peak.reserved_bytes += range.bytes;
    if (held.empty()) return peak;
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
            add_hole_up_to(block->begin - range.begin);
            covered = block->begin - range.begin + block->bytes;
        }
        add_hole_up_to(range.bytes);
        before += range.bytes;
    }
    std::sort(peak.holes.begin(), peak.holes.end(), std::greater<>());
    return peak;
}

}  // namespace

PoolHistory SimulatePool(const Trace& trace) {
    PoolHistory history;
    history.device_bytes = std::max(80 * kGiB, detail::AlignUp(4 * trace.peak_live_bytes, kGiB));
    const auto backend = std::make_shared<AddressBackend>(history.device_bytes);
    Replayer replayer(trace, *backend);
    WatchedPool pool(*backend, trace);
    replayer.Run(pool, [&] {
        history.peak = FindHoles(backend->ListHeld(), ListLive(trace, replayer.GetPointers()));
    });
    pool.WriteTo(history);
    return history;
}

}  // namespace drv_gpu_lib::tools
