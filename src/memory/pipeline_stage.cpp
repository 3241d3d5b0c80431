#include "src/memory/pipeline_stage.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/diagnostics/tags.hpp"

namespace drv_gpu_lib::detail {

PipelineLayout::PipelineLayout(MemoryManager& memory, const PipelineOptions& options,
                               std::size_t total_bytes)
    : record(options.record_bytes),
      result(options.result_bytes == 0 ? record : options.result_bytes),
      overlap(options.overlap_records),
      in_place(options.result_bytes == 0) {
    if (record == 0 || options.depth == 0 || options.depth > 64) {
        throw InvalidArgument("a pipeline needs records of 1 byte or more, and a depth of 1 to 64");
    }
    if (options.chunk_bytes != 0 && options.chunk_bytes < record) {
        throw InvalidArgument("a chunk of " + std::to_string(options.chunk_bytes) +
                              " bytes holds no record of " + std::to_string(record));
    }
    records = options.chunk_bytes / record;
    if (records == 0) {
        // Half of the room, which leaves the kernel some, and the pool its rounding.
        const auto fit = [&](MemoryType type, std::size_t bytes_each) {
            const std::size_t share = memory.GetAvailableMemory(type) / 2 / options.depth;
            const std::size_t taken = type == MemoryType::Device ? GetInputOffset() : 0;
            return (share - std::min(share, taken)) / bytes_each;
        };
        const std::size_t both = SaturatingAdd(record, result);
        const std::size_t chunk =
            std::clamp(total_bytes / (std::size_t{4} * options.depth), kMiB, 16 * kMiB);
        records = std::min(chunk / record, fit(MemoryType::Device, in_place ? record : both));
        if (total_bytes == kUnlimited) records = std::min(records, fit(MemoryType::Shared, both));
    }
    records = std::max<std::size_t>(1, std::min(records, total_bytes / record));
}

std::string ChooseTag(const PipelineOptions& options) {
    if (!options.tag.empty()) return options.tag;
    return ScopedTag::GetCurrent() != nullptr ? *ScopedTag::GetCurrent() : "pipeline";
}

PipelineStage::PipelineStage(MemoryManager& memory, const PipelineLayout& layout,
                             StreamOptions options)
    : stream(memory.GetBackend(), options),
      input(memory.AllocateBuffer(SaturatingAdd(layout.GetInputOffset(), layout.GetChunkBytes()),
                                  stream)),
      output(layout.in_place ? input
                             : memory.AllocateBuffer(
                                   SaturatingMultiply(layout.records, layout.result), stream)) {}

ChunkLauncher::ChunkLauncher(MemoryManager& memory, const PipelineLayout& layout,
                             PipelineKernel kernel)
    : record_bytes_(layout.record), overlap_(layout.overlap), kernel_(std::move(kernel)) {
    if (overlap_ == 0) return;
    // On a stream of its own, it follows no work of the application's.
    const Stream& stream = stream_.emplace(memory.GetBackend());
    tail_ = memory.AllocateBuffer(layout.GetInputOffset(),
                                  {MemoryType::Device, stream, MemoryFlags::Zeroed});
    tail_->Wait();
}

void ChunkLauncher::Launch(const PipelineStage& stage) {
    if (tail_) {
        const Region tail = GetStorage(*tail_)->GetRegion();
        const Region input = GetStorage(*stage.input)->GetRegion();
        IQueue& queue = stage.stream.Get().GetQueue();
        stage.stream.WaitFor(saved_);
        queue.Copy(input, tail, tail_->GetSize());
        queue.Copy(tail, input + (stage.records * record_bytes_), tail_->GetSize());
        saved_ = stage.stream.Record();
    }
    kernel_(
        {*stage.input, *stage.output, stage.stream, stage.records, stage.first_record, overlap_});
}

}  // namespace drv_gpu_lib::detail
