#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "tools/workloads/allocators.hpp"
#include "tools/trace/trace.hpp"

// Each workload gives the seconds for one allocation with its free, over about `duration` seconds.
// It then writes a different value to each block that it holds and reads them all back, and throws
// DeviceError if any has changed.

namespace drv_gpu_lib::tools {

/// Allocates and frees one size.
[[nodiscard]] double TimePair(Allocator& allocator, IBackend& backend, std::size_t bytes,
                              double duration);

/// Frees a random one of `live` blocks, and allocates 256 B to 1 MiB, log-uniform, in its place.
[[nodiscard]] double TimeChurn(Allocator& allocator, IBackend& backend, std::size_t live,
                               double duration);

/// Churn on `threads` threads, each with a stream and 64 blocks of 256 B to 64 KiB. The result is
/// the inverse of the throughput of all together.
[[nodiscard]] double TimeThreads(Allocator& allocator, IBackend& backend, unsigned threads,
                                 double duration);

/// Allocates 256 B to 1 MiB on one stream, and frees each block on another, 16 blocks later.
[[nodiscard]] double TimeHandOver(Allocator& allocator, IBackend& backend, double duration);

/// Plays a trace into an allocator.
class Replayer {
public:
    Replayer(const Trace& trace, IBackend& backend);

    /// Gives the seconds for all events; the blocks that are live at the end are then freed.
    /// `at_peak` is called, inside the timing, when the most bytes are live.
    double Run(Allocator& allocator, const std::function<void()>& at_peak = nullptr);

    /// Runs once more, untimed, and checks the data of the blocks that are live at the peak.
    void Verify(Allocator& allocator);

    /// Each block's pointer while it is live, else null.
    [[nodiscard]] const std::vector<void*>& GetPointers() const noexcept { return pointers_; }

private:
    void Play(Allocator& allocator, std::size_t begin, std::size_t end);
    void FreeRest(Allocator& allocator);

    const Trace& trace_;
    IBackend& backend_;
    std::vector<Stream> streams_;
    std::vector<void*> pointers_;
    std::size_t position_ = 0;
};

}  // namespace drv_gpu_lib::tools
