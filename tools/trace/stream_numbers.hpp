#pragma once

#include <cstdint>
#include <deque>

#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::tools {

/// Sets TraceEvent::stream and Trace::streams. `named` has each event's stream, of
/// Trace::named_streams, by order of appearance. Throws InvalidArgument past kMostTraceStreams.
void NumberStreams(Trace& trace, const std::deque<std::uint32_t>& named);

}  // namespace drv_gpu_lib::tools
