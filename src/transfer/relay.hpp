#pragma once

#include <cstddef>
#include <functional>

#include "src/transfer/engine.hpp"

namespace drv_gpu_lib::detail {

/// A copy of any shape with an end that the channel cannot reach, seen as one packed run of bytes.
struct RemoteCopy {
    /// Moves `size` bytes of the run from `offset`, on a channel that reaches the device's end.
    using Side = std::function<void(const Channel& channel, std::size_t offset, const Region& slot,
                                    std::size_t size)>;

    const Endpoint& dst;
    const Endpoint& src;
    std::size_t bytes;
    /// Makes the whole copy, on a channel that reaches both ends.
    std::function<void(const Channel&)> copy_all;
    /// Enqueues a copy into a slot.
    Side download;
    /// Takes the slot as pageable memory, and has read it on return.
    Side upload;
};

/// It is complete on return.
void CopyRemotely(const Channel& channel, const RemoteCopy& copy);

}  // namespace drv_gpu_lib::detail
