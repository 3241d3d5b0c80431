#pragma once

#include <memory>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib {

namespace detail {

/// IEvent::Wait; if it `sleeps`, by polls with sleeps between them.
DRVGPU_API void WaitOnHost(IEvent& event, bool sleeps);

}  // namespace detail

/// A point in a stream's work. Copies name the same point, and may outlive the stream.
class Event {
public:
    /// An event that is already complete.
    Event() = default;
    /// With `sleeps`, Wait is as for StreamOptions::sleeping_waits.
    explicit Event(std::shared_ptr<IEvent> event, bool sleeps = false) noexcept
        : event_(std::move(event)), sleeps_(sleeps) {}

    /// Blocks until the work before the event is done. Throws DeviceError if it failed.
    void Wait() const {
        detail::RequireRunningProcess();
        if (event_) detail::WaitOnHost(*event_, sleeps_);
    }

    /// Never blocks; polling alone makes progress. Throws DeviceError if the work failed.
    [[nodiscard]] bool IsReady() const {
        detail::RequireRunningProcess();
        return !event_ || event_->Query();
    }

    /// Waits for both events and gives the device's time between them. Both must come from
    /// streams made with `StreamOptions::timing`, on one device.
    [[nodiscard]] double GetSecondsSince(const Event& start) const {
        if (!event_ || !start.event_) throw InvalidArgument("an empty Event has no time");
        start.Wait();
        Wait();
        return event_->GetSecondsSince(*start.event_);
    }

    /// The backend's own event, or null for an empty one.
    [[nodiscard]] IEvent* Get() const noexcept { return event_.get(); }

private:
    std::shared_ptr<IEvent> event_;
    bool sleeps_ = false;
};

}  // namespace drv_gpu_lib
