#pragma once

#include <cstddef>
#include <functional>
#include <memory>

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
    /// The input of a chunk, rounded down to whole records. With 0, up to 16 MiB, and less if the
    /// budget or the device has less room.
    std::size_t chunk_bytes = 0;
    /// The chunks in flight, from 1 to 64.
    unsigned depth = 4;
    std::function<void(const PipelineProgress&)> on_progress;
};

/// One chunk, on the device. Enqueue the kernel on `stream`, and do not wait for it.
struct PipelineChunk {
    IMemoryBuffer& input;
    IMemoryBuffer& output;  ///< The same as `input` for a kernel that works in place.
    const Stream& stream;
    std::size_t records;
    std::size_t first_record;
};

using PipelineKernel = std::function<void(const PipelineChunk&)>;

/// Runs `kernel` over `bytes` of `input`, which may be more than the device holds, and returns when
/// all results are in `output`. The two may be the same memory unless results are larger than
/// records, but must not overlap otherwise. If it throws, no work is left running.
DRVGPU_API void RunPipeline(MemoryManager& memory, const Destination& output, const Source& input,
                            std::size_t bytes, const PipelineKernel& kernel,
                            const PipelineOptions& options = {});

/// The same for a source with no end. It allocates everything when it is made. One thread at a time
/// may use it. After a callback or the device has failed, every call throws.
class DRVGPU_API FramePipeline {
public:
    /// Gets the results of each chunk. They are valid until it returns.
    using Sink = std::function<void(const void* results, std::size_t bytes)>;

    FramePipeline(MemoryManager& memory, PipelineKernel kernel, Sink sink,
                  const PipelineOptions& options = {});
    FramePipeline(FramePipeline&&) noexcept;
    FramePipeline& operator=(FramePipeline&&) noexcept;
    /// Drops what Flush has not delivered.
    ~FramePipeline();

    /// Copies in any number of bytes, and starts each chunk that they fill. Blocks while `depth`
    /// chunks are in flight.
    void Push(const void* data, std::size_t bytes);
    /// Starts the whole records that are waiting, and delivers all results. A part of a record
    /// stays for the next Push.
    void Flush();

private:
    class DRVGPU_PRIVATE State;
    [[nodiscard]] State& GetState() const;
    std::unique_ptr<State> state_;
};

}  // namespace drv_gpu_lib
