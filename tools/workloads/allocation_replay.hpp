#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "tools/trace/trace.hpp"
#include "tools/workloads/allocation_blocks.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::tools {

/// Plays a trace into an allocator. Only an Allocator is told the type of each block; the other
/// interfaces give Device memory for all.
template <typename Interface>
class BasicReplayer {
public:
    using Block = typename Interface::Block;

    BasicReplayer(const Trace& trace, const StreamsOf<Interface>& streams)
        : trace_(trace), backend_(streams.backend), blocks_(trace.blocks.size()) {
        while (streams_.size() < trace.streams) streams_.push_back(streams.open());
    }

    /// Gives the seconds for all events; the blocks that are live at the end are then freed.
    /// `visit` is called, inside the timing, after each of the events in `stops`.
    double Run(Interface& allocator, const std::set<std::size_t>& stops = {},
               const std::function<void(std::size_t event)>& visit = nullptr);

    /// Runs once more, untimed, and checks the data of the blocks that are live at the peak.
    void Verify(Interface& allocator);

    /// Each block of the trace while it is live, else an empty one.
    [[nodiscard]] const std::vector<Block>& GetPointers() const noexcept { return blocks_; }

private:
    void PlayUpTo(Interface& allocator, std::size_t end);
    void FreeRest(Interface& allocator);

    const Trace& trace_;
    IBackend& backend_;
    std::vector<typename Interface::StreamType> streams_;
    std::vector<Block> blocks_;
    std::size_t position_ = 0;
};

template <typename Interface>
double BasicReplayer<Interface>::Run(Interface& allocator, const std::set<std::size_t>& stops,
                                     const std::function<void(std::size_t event)>& visit) {
    double seconds = 0;
    try {
        seconds = TimeOnce([&] {
            position_ = 0;
            for (const std::size_t stop : stops) {
                PlayUpTo(allocator, std::min(stop + 1, trace_.events.size()));
                visit(stop);
            }
            PlayUpTo(allocator, trace_.events.size());
        });
    } catch (const OutOfMemory& error) {
        FreeRest(allocator);
        throw OutOfMemory("event " + std::to_string(position_ + 1) + ": " + error.what());
    } catch (...) {
        // The first failure is the one to report.
        detail::Succeeds([&] { FreeRest(allocator); });
        throw;
    }
    FreeRest(allocator);
    return seconds;
}

template <typename Interface>
void BasicReplayer<Interface>::Verify(Interface& allocator) {
    Run(allocator, {trace_.peak_event}, [&](std::size_t /*event*/) {
        std::vector<LiveBlock> live;
        for (std::size_t i = 0; i < blocks_.size(); ++i) {
            void* const address = AddressOf(blocks_[i]);
            if (address != nullptr && trace_.blocks[i].type == MemoryType::Device) {
                live.push_back({address, trace_.blocks[i].bytes});
            }
        }
        VerifyBlocks(backend_, std::move(live));
    });
}

template <typename Interface>
void BasicReplayer<Interface>::PlayUpTo(Interface& allocator, std::size_t end) {
    for (; position_ < end; ++position_) {
        const TraceEvent& event = trace_.events[position_];
        const TraceBlock& request = trace_.blocks[event.block];
        const auto& stream = streams_[event.stream];
        Block& block = blocks_[event.block];
        if (event.is_free) {
            ReleaseBlock(allocator, block, request.bytes, stream);
            continue;
        }
        if constexpr (std::is_same_v<Interface, Allocator>) {
            if (request.type != MemoryType::Device) {
                block = allocator.AllocateAs(request.type, request.bytes, stream);
                continue;
            }
        }
        block = allocator.Allocate(request.bytes, stream);
    }
}

template <typename Interface>
void BasicReplayer<Interface>::FreeRest(Interface& allocator) {
    for (const TraceEvent& event : trace_.events) {
        Block& block = blocks_[event.block];
        if (AddressOf(block) == nullptr) continue;
        ReleaseBlock(allocator, block, trace_.blocks[event.block].bytes, streams_[event.stream]);
    }
    backend_.Synchronize();
}

extern template class BasicReplayer<Allocator>;
using Replayer = BasicReplayer<Allocator>;

}  // namespace drv_gpu_lib::tools
