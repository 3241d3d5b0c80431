#pragma once

#include <memory>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"
#include "DrvGPU/memory/migration.hpp"

// Taking a buffer for a stream waits for all of the buffer's own stream, every time. These two give
// the buffer, or a part of it, another stream of its own. Both throw InvalidArgument for a stream
// that is capturing a graph.

namespace drv_gpu_lib {

/// Hands a buffer over to `stream` for good. That stream waits, once, for the work so far on the
/// buffer's streams. Those then no longer count as its streams: take it again to use it on one.
/// Only its release still follows the stream that it was allocated on. A buffer class of your own
/// is waited for, and nothing more.
DRVGPU_API void SetOwnStream(IMemoryBuffer& buffer, StreamRef stream);

/// A buffer for a part of another, with `stream` as its own. That stream waits, once, for the work
/// so far on the whole buffer's own. From then on the slice's copies, Wait and Map wait for no work
/// on other parts. Its streams count among the whole buffer's, whose Wait, Map and blocking copies
/// therefore come after every slice. A slice keeps the memory alive.
///
/// On OpenCL a slice of Device or Shared memory is a sub-buffer, and its offset must be a multiple
/// of 4096. Memory that is not coherent is mapped and unmapped as a whole, by any of its slices.
/// Throws InvalidArgument for an empty range, and Unsupported for a buffer class of your own.
[[nodiscard]] DRVGPU_API std::shared_ptr<IMemoryBuffer> MakeSlice(IMemoryBuffer& buffer,
                                                                  ByteRange range,
                                                                  StreamRef stream);

}  // namespace drv_gpu_lib
