#include "tools/trace/stream_numbers.hpp"

#include <queue>
#include <string>
#include <vector>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::tools {

namespace {

/// A stream is in use until `last_use`. From then until `last_event` it only frees its own blocks.
struct StreamEnd {
    std::size_t last_use = 0;
    std::size_t last_event = 0;
};

std::vector<StreamEnd> FindEnds(const Trace& trace, const std::deque<std::uint32_t>& named) {
    std::vector<StreamEnd> ends(trace.named_streams);
    std::vector<std::uint32_t> allocated_on(trace.blocks.size());
    for (std::size_t i = 0; i < named.size(); ++i) {
        const TraceEvent& event = trace.events[i];
        if (!event.is_free) allocated_on[event.block] = named[i];
        if (!event.is_free || allocated_on[event.block] != named[i]) ends[named[i]].last_use = i;
        ends[named[i]].last_event = i;
    }
    return ends;
}

}  // namespace

// A replay has a Stream for each number, and its time grows with the square of their count.
void NumberStreams(Trace& trace, const std::deque<std::uint32_t>& named) {
    constexpr std::size_t kUnshared = 64;
    if (trace.named_streams <= kUnshared) {
        trace.streams = trace.named_streams;
        for (std::size_t i = 0; i < named.size(); ++i)
            trace.events[i].stream = static_cast<std::uint16_t>(named[i]);
        return;
    }
    const std::vector<StreamEnd> ends = FindEnds(trace, named);
    std::vector<std::uint16_t> numbers;
    std::vector<std::uint32_t> holders;  // of each number, the stream that took it last
    std::queue<std::uint32_t> over;
    std::queue<std::uint32_t> unused;
    const auto take_number = [&](std::size_t event) {
        for (std::queue<std::uint32_t>* const streams : {&over, &unused}) {
            while (holders.size() >= kUnshared && !streams->empty()) {
                const std::uint32_t stream = streams->front();
                streams->pop();
                if (holders[numbers[stream]] == stream) return numbers[stream];
            }
        }
        if (holders.size() == kMostTraceStreams) {
            throw InvalidArgument("more than " + std::to_string(kMostTraceStreams) +
                                  " streams are in use at event " + std::to_string(event + 1));
        }
        holders.emplace_back();
        return static_cast<std::uint16_t>(holders.size() - 1);
    };
    for (std::size_t i = 0; i < named.size(); ++i) {
        const std::uint32_t stream = named[i];
        if (stream == numbers.size()) {
            numbers.push_back(take_number(i));
            holders[numbers.back()] = stream;
        }
        trace.events[i].stream = numbers[stream];
        if (ends[stream].last_use == i) unused.push(stream);
        if (ends[stream].last_event == i) over.push(stream);
    }
    trace.streams = holders.size();
}

}  // namespace drv_gpu_lib::tools
