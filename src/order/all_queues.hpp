#pragma once

#include <memory>

#include "src/order/shared_context.hpp"

namespace drv_gpu_lib::detail {

/// The whole device as one queue, for a driver that has no wait for it. Its events and waits cover
/// every known stream of `context`, and `witness`, which may be null. It takes no work.
[[nodiscard]] std::shared_ptr<IQueue> MakeAllQueues(const std::shared_ptr<SharedContext>& context,
                                                    std::shared_ptr<IQueue> witness);

}  // namespace drv_gpu_lib::detail
