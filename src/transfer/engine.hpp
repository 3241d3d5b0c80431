#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "src/system/file.hpp"

// The copy engine. It picks a route from the size and the kinds of memory; its callers have
// checked the ranges, and ordered the stream after the earlier users of both ends.

namespace drv_gpu_lib::detail {

/// One end of a copy.
struct Endpoint {
    /// Null for a caller's own host memory.
    IBackend* backend = nullptr;
    Region region;
    /// A stream of `backend`, for when the copy's own belongs to another device.
    std::shared_ptr<Timeline> stream;
    /// It came as a plain pointer, and the driver said that it is device memory: perhaps another's.
    bool recognised = false;

    [[nodiscard]] Endpoint operator+(std::size_t bytes) const {
        return {backend, region + bytes, stream, recognised};
    }
};

/// Where a copy runs. Both are null if no end has a backend.
struct Channel {
    IBackend* backend = nullptr;
    std::shared_ptr<Timeline> stream;
    /// The caller finishes the stream next, so pageable memory may stay in use until then.
    /// Otherwise a pageable source is consumed, and a pageable destination complete, on return.
    bool blocking = true;
    /// No end is a peer's device memory, which a kernel here might not reach.
    bool in_one_context = true;
};

/// True if the copy, and all before it on the stream, is already complete.
bool EnqueueCopy(const Channel& channel, Endpoint dst, Endpoint src, std::size_t bytes);

/// No pitch is 0, and no side of `extent`.
void EnqueuePitched(const Channel& channel, Endpoint dst, Pitch dst_pitch, Endpoint src,
                    Pitch src_pitch, Extent extent);

/// Neighbouring pieces of a batch that have the same two ends, from which their offsets count.
struct PieceRun {
    Endpoint dst;
    Endpoint src;
    std::size_t first = 0;
    std::size_t count = 0;
};

/// No piece is empty.
void EnqueueBatch(const Channel& channel, const std::vector<PieceRun>& runs,
                  const std::vector<MovePiece>& pieces);

/// `bytes` is a multiple of `pattern_bytes`.
void EnqueueFill(const Channel& channel, const Endpoint& dst, std::size_t bytes,
                 const void* pattern, std::size_t pattern_bytes);

/// The bytes from the start of a pitched box to its end, or kUnlimited if that overflows.
[[nodiscard]] inline std::size_t GetSpan(Pitch pitch, Extent extent) noexcept {
    return SaturatingAdd(SaturatingAdd(SaturatingMultiply(extent.depth - 1, pitch.slice),
                                       SaturatingMultiply(extent.height - 1, pitch.row)),
                         extent.width);
}

/// A range of a file, which is not empty, and its place on the host or in the channel's context.
struct FilePiece {
    Endpoint memory;
    std::size_t offset = 0;
    std::size_t bytes = 0;
};

/// Both block on the file; what is read is complete once the channel's stream is.
void EnqueueRead(const Channel& channel, const File& file, const std::vector<FilePiece>& pieces);
void WriteToFile(const Channel& channel, const File& file, const Endpoint& src, std::size_t bytes);

}  // namespace drv_gpu_lib::detail
