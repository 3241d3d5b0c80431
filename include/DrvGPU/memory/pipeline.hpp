#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/memory_manager.hpp"
#include "DrvGPU/memory/place.hpp"

// Streams data through a kernel in chunks, each on one of several streams, so that the upload of
// one, the kernel of another and the download of a third overlap. All callbacks run on the
// caller's thread, in the order of the data.

namespace drv_gpu_lib {

struct PipelineProgress {
    std::size_t done_bytes = 0;   ///< Input whose results have arrived.
    std::size_t total_bytes = 0;  ///< All the input; for a FramePipeline, what was pushed so far.
};

struct PipelineOptions {
    /// No chunk splits a record.
    std::size_t record_bytes = 1;
    /// The size of each record's result. With 0 the kernel works in place.
    std::size_t result_bytes = 0;
    /// The new input of a chunk, rounded down to whole records. With 0, up to 16 MiB, and less if
    /// the budget or the device has less room.
    std::size_t chunk_bytes = 0;
    /// The chunks in flight, from 1 to 64.
    unsigned depth = 4;
    std::function<void(const PipelineProgress&)> on_progress;
    /// Each chunk's input begins with this many records from before it, as they were before any
    /// kernel ran: the history of a filter or a sliding window. Before the first record are zeros.
    std::size_t overlap_records = 0;
    /// For all the pipeline's streams.
    StreamOptions streams{};
    /// What its memory and its copies are counted under in MemoryStatistics::tags. If it is empty,
    /// the open ScopedTag, or else "pipeline".
    std::string tag{};
};

/// One chunk, on the device. Enqueue the kernel on `stream`, and do not wait for it.
struct PipelineChunk {
    IMemoryBuffer& input;
    IMemoryBuffer& output;  ///< The same as `input` for a kernel that works in place.
    const Stream& stream;
    /// The new records, each of which has a result, and the index of the first in the whole input.
    std::size_t records;
    std::size_t first_record;
    /// The records that come before those in `input`. They have no results: in place, each result
    /// replaces its own record; else the results begin at the start of `output`.
    std::size_t overlap_records = 0;
};

using PipelineKernel = std::function<void(const PipelineChunk&)>;

/// Runs `kernel` over `bytes` of `input`, which may be more than the device holds, and returns when
/// all results are in `output`. The two may be the same memory unless results are larger than
/// records, but must not overlap otherwise. If it throws, no work is left running.
DRVGPU_API void RunPipeline(MemoryManager& memory, const Destination& output, const Source& input,
                            std::size_t bytes, const PipelineKernel& kernel,
                            const PipelineOptions& options = {});

/// In seconds, from the call that brought a chunk's first byte to the call of the sink. Each is
/// rounded up by 2% at most, and is 0 before the first chunk.
struct PipelineLatency {
    double median = 0;
    double p90 = 0;
    double p99 = 0;
    double p999 = 0;
    double longest = 0;
};

/// Since the pipeline was made, or since ResetStatistics.
struct PipelineStatistics {
    std::size_t delivered_chunks = 0;
    /// The calls of TryPushFrame and TryBorrowFrame that found the pipeline full.
    std::size_t refused_frames = 0;
    PipelineLatency latency;
};

/// The same for a source with no end. It allocates and warms up everything when it is made. One
/// thread at a time may use it. A call with bad arguments throws InvalidArgument and changes
/// nothing; after a callback or the device has failed, every call that moves data throws.
///
/// It has no thread of its own: results reach the sink during Poll, Flush, and every call that
/// brings input or borrows a frame. Input may be reused once the call that brought it has returned.
/// The device reads pinned input where it lies, and the call waits for that.
class DRVGPU_API FramePipeline {
public:
    /// Gets the results of each chunk. They are valid until it returns.
    using Sink = std::function<void(const void* results, std::size_t bytes)>;

    FramePipeline(MemoryManager& memory, PipelineKernel kernel, Sink sink,
                  const PipelineOptions& options = {});
    FramePipeline(FramePipeline&&) noexcept;
    FramePipeline& operator=(FramePipeline&&) noexcept;
    /// Flushes, unless the pipeline has failed or an exception is ending its scope. So does an
    /// assignment to it. A failure goes to the error handler.
    ~FramePipeline();

    /// Copies in any number of bytes, and starts each chunk that they fill. Blocks while `depth`
    /// chunks are in flight.
    void Push(const void* data, std::size_t bytes);

    /// Starts a frame at once, as one chunk. It is whole records and fits GetFrameCapacity, and no
    /// bytes of Push are waiting. Blocks while `depth` chunks are in flight.
    /// A buffer or a DevicePointer is read after the work so far on it, as by Copy.
    void PushFrame(const Source& frame, std::size_t bytes) { Offer(frame, bytes, /*wait=*/true); }
    /// Where PushFrame would block for a free slot, this gives false and counts a refusal.
    [[nodiscard]] bool TryPushFrame(const Source& frame, std::size_t bytes) {
        return Offer(frame, bytes, /*wait=*/false);
    }

    /// Lends the pinned memory of the next frame, GetFrameCapacity bytes, for the producer to fill.
    /// Blocks as PushFrame does. Until SubmitFrame, it gives the same memory and no push is
    /// accepted.
    [[nodiscard]] void* BorrowFrame() { return Borrow(/*wait=*/true); }
    /// The same, but gives null, and counts a refusal, where that would block.
    [[nodiscard]] void* TryBorrowFrame() { return Borrow(/*wait=*/false); }
    /// Takes that memory back, and starts its first `bytes` as PushFrame would. It waits for
    /// nothing.
    void SubmitFrame(std::size_t bytes);

    /// Delivers the chunks that have finished, and gives their number. It never blocks.
    std::size_t Poll();
    /// Starts the whole records that are waiting, and delivers all results. A part of a record
    /// stays for the next Push.
    void Flush();

    /// The bytes of a full chunk.
    [[nodiscard]] std::size_t GetFrameCapacity() const;
    /// Those that have started and are not delivered yet.
    [[nodiscard]] std::size_t GetChunksInFlight() const;
    [[nodiscard]] PipelineStatistics GetStatistics() const;
    void ResetStatistics();

private:
    class DRVGPU_PRIVATE State;
    [[nodiscard]] State& GetState() const;
    bool Offer(const Source& frame, std::size_t bytes, bool wait);
    [[nodiscard]] void* Borrow(bool wait);

    std::unique_ptr<State> state_;
};

}  // namespace drv_gpu_lib
