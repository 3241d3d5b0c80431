#include "DrvGPU/memory/pipeline.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "DrvGPU/diagnostics/tags.hpp"
#include "src/memory/ordering.hpp"
#include "src/memory/pipeline_stage.hpp"

namespace drv_gpu_lib {
namespace {

detail::RootedRegion Locate(const detail::Operand& end) {
    if (end.foreign != nullptr) return {end.foreign, end.range.begin};
    return detail::Locate(end.endpoint.backend, end.endpoint.region);
}

/// Waits for the earlier work on an end. Memory on the host then becomes a plain pointer, so that
/// the copy of each chunk need not be ordered with the buffer's streams again.
template <typename HostPointer>
Place<HostPointer> Settle(IBackend& backend, const Place<HostPointer>& place,
                          const detail::Operand& end) {
    detail::WaitForEnd(backend, end);
    if (end.storage == nullptr || !end.endpoint.region.OnHost()) return place;
    return end.endpoint.region.Address();
}

}  // namespace

void RunPipeline(MemoryManager& memory, const Destination& output, const Source& input,
                 std::size_t bytes, const PipelineKernel& kernel, const PipelineOptions& options) {
    const detail::PipelineLayout layout(memory, options, bytes);
    if (!kernel) throw InvalidArgument("the pipeline's kernel is empty");
    if (bytes % layout.record != 0) {
        throw InvalidArgument(std::to_string(bytes) + " bytes are not whole records of " +
                              std::to_string(layout.record));
    }
    const std::size_t records = bytes / layout.record;
    const std::size_t result_bytes = detail::SaturatingMultiply(records, layout.result);
    const detail::Operand from = detail::Resolve(input, bytes);
    const detail::Operand to = detail::Resolve(output, result_bytes);
    const detail::RootedRegion read = Locate(from);
    const detail::RootedRegion written = Locate(to);
    const bool in_place = read.begin == written.begin && layout.result <= layout.record;
    if (!in_place && read.Overlaps(bytes, written, result_bytes)) {
        throw InvalidArgument("a pipeline's output would overwrite input that it has yet to read");
    }
    const Source source = Settle(memory.GetBackend(), input, from);
    const Destination target = Settle(memory.GetBackend(), output, to);
    // A download that blocks is put off until its stage is needed again.
    const bool late =
        to.foreign != nullptr || detail::IsPageable(memory.GetBackend(), to, result_bytes);

    const std::size_t chunks = (records + layout.records - 1) / layout.records;
    const auto copied = detail::GetState(memory).GetCopyCounter(detail::ChooseTag(options));
    std::optional<ScopedTag> tag(detail::ChooseTag(options));
    detail::ChunkLauncher launcher(memory, layout,
                                   [&](const PipelineChunk& chunk) { kernel(chunk); });
    std::vector<detail::PipelineStage> stages;
    stages.reserve(options.depth);
    while (stages.size() < std::min<std::size_t>(options.depth, chunks)) {
        stages.emplace_back(memory, layout, options.streams).stream.Synchronize();
    }
    tag.reset();
    // Each direction has a stream of its own, which keeps it on one copy engine and its copies
    // back to back. On the stages' streams, uploads and downloads get in each other's way.
    const detail::DrainingStream up(memory.GetBackend(), options.streams);
    const detail::DrainingStream down(memory.GetBackend(), options.streams);
    std::vector<Event> downloaded(stages.size());
    const auto download = [&](const detail::PipelineStage& stage) {
        return CopyAsync(target + (stage.first_record * layout.result),
                         {*stage.output, layout.GetOutputOffset()}, stage.records * layout.result,
                         down);
    };
    for (std::size_t chunk = 0; chunk < chunks + stages.size(); ++chunk) {
        detail::PipelineStage& stage = stages[chunk % stages.size()];
        Event& done = downloaded[chunk % stages.size()];
        if (chunk >= stages.size()) {
            (late ? download(stage) : done).Wait();
            if (options.on_progress) {
                options.on_progress({(stage.first_record + stage.records) * layout.record, bytes});
            }
        }
        if (chunk >= chunks) continue;
        stage.first_record = chunk * layout.records;
        stage.records = std::min(layout.records, records - stage.first_record);
        // The stage is idle, so the upload need not follow its stream. On NVIDIA's OpenCL that
        // would put it behind the running download.
        const DevicePointer room{memory.GetBackend(),
                                 detail::GetStorage(*stage.input)->GetBlock().pointer,
                                 layout.GetInputOffset()};
        stage.stream.WaitFor(CopyAsync(room, source + (stage.first_record * layout.record),
                                       stage.records * layout.record, up));
        launcher.Launch(stage);
        *copied += stage.records * (layout.record + layout.result);
        if (!late) done = download(stage);
    }
}

}  // namespace drv_gpu_lib
