#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "tools/trace/trace.hpp"

// What libFuzzer and the tests run on each input. These throw only for a fault.
namespace drv_gpu_lib::test {

inline void Require(bool holds, const char* rule) {
    if (!holds) throw std::logic_error(rule);
}

/// False if it is refused.
inline bool FuzzSize(const std::string& text) {
    constexpr std::size_t kWhole = 80 * kGiB;
    std::size_t bytes = 0;
    try {
        bytes = ParseSize(text, kWhole);
    } catch (const InvalidArgument& error) {
        Require(*error.what() != 0, "a refusal has a reason");
        return false;
    }
    Require(ParseSize(std::to_string(bytes)) == bytes, "a size reads back the same");
    Require(ParseSize(" " + text + " ", kWhole) == bytes, "spaces around it change nothing");
    return true;
}

inline bool FuzzTrace(const std::string& text) {
    std::istringstream input(text);
    tools::Trace trace;
    try {
        trace = tools::ReadTrace(input, "input.csv");
    } catch (const InvalidArgument& error) {
        Require(std::string(error.what()).find("input.csv") != std::string::npos,
                "a refusal names the file");
        return false;
    }
    std::vector<int> times_seen(trace.blocks.size());
    for (const tools::TraceEvent& event : trace.events) {
        Require(event.block < times_seen.size() && event.stream < trace.streams,
                "an event has a block and a stream");
        Require(times_seen[event.block]++ == (event.is_free ? 1 : 0),
                "a block is allocated once, and then freed at most once");
    }
    for (const tools::TraceBlock& block : trace.blocks) {
        Require(block.tag < trace.tags.size() && block.pool < trace.pools.size(),
                "a block has a tag and a pool");
    }
    for (const tools::TraceCopy& copy : trace.copies)
        Require(copy.tag < trace.tags.size(), "a copy has a tag");
    for (const std::size_t count : {trace.times_ns.size(), trace.reserved_bytes.size()})
        Require(count == 0 || count == trace.events.size(), "a column is whole or absent");
    return true;
}

}  // namespace drv_gpu_lib::test
