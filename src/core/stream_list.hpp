#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/core/timeline.hpp"

namespace drv_gpu_lib::detail {

/// The streams of a native context, whichever backend named them. Thread-safe.
class StreamList : public std::enable_shared_from_this<StreamList> {
public:
    using TimelinePtr = std::shared_ptr<Timeline>;

    /// The one list of a native context, for as long as anyone holds it.
    [[nodiscard]] static std::shared_ptr<StreamList> Share(const void* context);

    /// A new timeline, which is listed for as long as it lives. With `lasting` it also keeps the
    /// list, since a later backend's Synchronize may be all that can reach a ticket from a graph
    /// capture. Such a timeline is not for KeepUntilDone.
    [[nodiscard]] TimelinePtr Add(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                  const void* context, bool lasting);
    /// Keeps a closed stream in the list until its work is done.
    void KeepUntilDone(TimelinePtr timeline);
    /// Lets go of those that are.
    void DropDone() noexcept;

    /// A fence with no ticket for each stream.
    [[nodiscard]] std::vector<Fence> GetAll();

private:
    std::mutex mutex_;
    std::vector<std::weak_ptr<Timeline>> all_;
    std::vector<TimelinePtr> closed_;
};

}  // namespace drv_gpu_lib::detail
