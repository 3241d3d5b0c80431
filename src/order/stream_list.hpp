#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/detail/order/fence.hpp"

namespace drv_gpu_lib::detail {

/// The streams of a native context, whichever backend named them. Thread-safe.
class StreamList {
public:
    /// Lists a timeline for as long as it lives.
    void Add(const TimelinePtr& timeline);
    /// Keeps a closed stream in the list until its work is done.
    void KeepUntilDone(TimelinePtr timeline);
    /// Lets go of those that are.
    void DropDone() noexcept;

    /// A fence with no ticket for each stream.
    [[nodiscard]] std::vector<Fence> GetAll();

private:
    std::mutex mutex_;
    std::vector<std::weak_ptr<Timeline>> all_;
    std::size_t next_to_check_ = 0;
    std::vector<TimelinePtr> closed_;
};

}  // namespace drv_gpu_lib::detail
