#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "DrvGPU/memory/pipeline.hpp"

// What RunPipeline and FramePipeline share.

namespace drv_gpu_lib::detail {

/// The sizes that follow from the options.
struct PipelineLayout {
    /// With `total_bytes` unlimited it is for frames, whose chunks also need Shared memory.
    PipelineLayout(MemoryManager& memory, const PipelineOptions& options, std::size_t total_bytes);

    /// The most new input of a chunk.
    [[nodiscard]] std::size_t GetChunkBytes() const noexcept {
        return SaturatingMultiply(records, record);
    }
    /// Where a chunk's new records begin in its input, and their results in its output.
    [[nodiscard]] std::size_t GetInputOffset() const noexcept {
        return SaturatingMultiply(overlap, record);
    }
    [[nodiscard]] std::size_t GetOutputOffset() const noexcept {
        return in_place ? GetInputOffset() : 0;
    }

    std::size_t record;
    std::size_t result;
    std::size_t overlap;
    bool in_place;
    std::size_t records = 0;  // the new ones of a full chunk
};

/// The name that a pipeline's memory and copies are counted under.
[[nodiscard]] std::string ChooseTag(const PipelineOptions& options);

/// A stream that is waited for at its end, since its work may be using the caller's memory.
class DrainingStream : public Stream {
public:
    DrainingStream(IBackend& backend, StreamOptions options) : Stream(backend, options) {}
    DrainingStream(DrainingStream&&) noexcept = default;
    DrainingStream& operator=(DrainingStream&&) = delete;
    ~DrainingStream() {
        // If the wait fails, the device runs nothing more.
        if (StreamRef(*this).Peek() != nullptr) Succeeds([&] { Synchronize(); });
    }

    [[nodiscard]] Timeline& Get() const noexcept { return **StreamRef(*this).Peek(); }
};

/// A stream, and the device's side of the chunk that is on it.
struct PipelineStage {
    PipelineStage(MemoryManager& memory, const PipelineLayout& layout, StreamOptions options);

    DrainingStream stream;
    std::shared_ptr<IMemoryBuffer> input;
    std::shared_ptr<IMemoryBuffer> output;
    std::size_t records = 0;
    std::size_t first_record = 0;
};

/// Starts the kernel on chunk after chunk, and carries the overlap from each to the next. That
/// stays on the device, so it works whatever memory the input came from.
class ChunkLauncher {
public:
    /// It must outlive the work of the stages.
    ChunkLauncher(MemoryManager& memory, const PipelineLayout& layout, PipelineKernel kernel);

    /// The stage's new records are uploaded, in the order of its stream.
    void Launch(const PipelineStage& stage);

private:
    std::size_t record_bytes_;
    std::size_t overlap_;
    PipelineKernel kernel_;
    std::optional<Stream> stream_;
    std::shared_ptr<IMemoryBuffer> tail_;
    Event saved_;
};

}  // namespace drv_gpu_lib::detail
