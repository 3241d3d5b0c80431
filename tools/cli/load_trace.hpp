#pragma once

#include <string>

#include "tools/cli/output.hpp"
#include "tools/trace/trace.hpp"

// What `report` and `replay` share.

namespace drv_gpu_lib::cli {

/// Reads a trace, and passes its warnings on to standard error. For a PyTorch snapshot it reads the
/// trace that the Python package's command has made of it, and named in DRVGPU_SNAPSHOT_TRACE.
[[nodiscard]] tools::Trace LoadTrace(const std::string& path);

/// What the allocator that made the recording had reserved. Null, or empty, unless the trace says.
[[nodiscard]] Json DescribeRecorded(const tools::Trace& trace);
[[nodiscard]] std::string FormatRecorded(const tools::Trace& trace);

}  // namespace drv_gpu_lib::cli
