#pragma once

#include <atomic>
#include <cstdint>

#include "DrvGPU/detail/order/timeline.hpp"

// The one place that asks whether a stream is capturing a graph, and says what it may then not do.

namespace drv_gpu_lib::detail {

/// Whether using the stream now would join or break a capture. Its handle must be alive.
[[nodiscard]] inline bool IsCapturing(const Timeline& stream) {
    return stream.GetQueue().IsCapturing();
}

/// Whether an allocation or a free that names the stream is outside any graph. They enqueue
/// nothing, so a stream that cannot capture by itself need not be asked.
[[nodiscard]] inline bool AdmitsAllocation(const Timeline& stream) {
    return !stream.CanCapture() || !stream.GetQueue().IsCapturingAsNamed();
}

/// A backend sets this after the flag of a graph, so that its memory goes at the next allocation.
DRVGPU_API extern std::atomic<bool> graph_has_ended;

/// What a capture rules out.
enum class Uncapturable : std::uint8_t {
    Allocation,
    Zeroing,
    Wait,
    DeviceWait,
    BlockingCopy,
    PageableCopy,
    OverlappingCopy,
    WaitForOwnStream,
    OwnStream,
    SharedEvent,
};

/// Throws InvalidArgument with the reason.
[[noreturn]] void ThrowInCapture(Uncapturable operation);

inline void RefuseInCapture(const Timeline& stream, Uncapturable operation) {
    if (operation == Uncapturable::Allocation ? !AdmitsAllocation(stream) : IsCapturing(stream)) {
        ThrowInCapture(operation);
    }
}

}  // namespace drv_gpu_lib::detail
