#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace drv_gpu_lib::benchmarks {

/// A frame pipeline as it is written by hand in CUDA: a ring of streams, each with a device buffer
/// and pinned memory. The device reads a frame where it lies, which must stay until its delivery.
class CudaFrames {
public:
    using Launch = std::function<void(void* device, void* stream)>;
    using Sink = std::function<void(const void* results, std::size_t bytes)>;

    CudaFrames(std::size_t frame_bytes, std::size_t depth, Launch launch, Sink sink);

    void PushPinned(const void* frame);
    /// By way of memcpy.
    void PushPageable(const void* frame);
    void Flush();

private:
    struct Slot {
        std::shared_ptr<void> device;
        std::shared_ptr<void> input;
        std::shared_ptr<void> results;
        std::shared_ptr<void> stream;
    };

    [[nodiscard]] const Slot& MakeRoom();
    void Deliver();

    std::size_t bytes_;
    Launch launch_;
    Sink sink_;
    std::vector<Slot> slots_;
    std::size_t started_ = 0;
    std::size_t delivered_ = 0;
};

}  // namespace drv_gpu_lib::benchmarks
