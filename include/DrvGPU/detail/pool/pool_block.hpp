#pragma once

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/detail/pool/heap_nodes.hpp"

namespace drv_gpu_lib::detail {

/// What a pool hands out.
struct PoolBlock : Block {
    /// The block's record in its lane; 0 for one that was not carved.
    NodeId node = 0;
    /// Work on the allocation's stream may still be using it. Only the cache tells.
    bool busy = false;
};

}  // namespace drv_gpu_lib::detail
