#pragma once

#include <memory>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::check {

/// Keeps a stream busy with long uploads, so that the work behind them stays pending.
class Ballast {
public:
    /// Times the uploads, and finds out what they can show on this device.
    explicit Ballast(IBackend& backend);

    /// Enqueues about `length` times 20 ms of them, and gives the event of the last.
    [[nodiscard]] Event Enqueue(StreamRef stream, unsigned length) const;

    /// False if the device finishes work inside the call that enqueues it.
    [[nodiscard]] bool StaysPending() const { return stays_pending_; }
    /// Whether a copy on another stream was seen to finish first. If it cannot, a missing wait
    /// between two streams gives the right data all the same.
    [[nodiscard]] bool CanBeOvertaken() const { return can_be_overtaken_; }

private:
    void Calibrate(const Stream& stream);
    void TryToOvertake(const Stream& stream, unsigned length);

    MemoryManager memory_;
    std::shared_ptr<IMemoryBuffer> host_;
    std::shared_ptr<IMemoryBuffer> device_;
    unsigned uploads_ = 1;
    bool stays_pending_ = false;
    bool can_be_overtaken_ = false;
};

}  // namespace drv_gpu_lib::check
