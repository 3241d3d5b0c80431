#include "DrvGPU/memory/pipeline.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "src/memory/ordering.hpp"

namespace drv_gpu_lib {
namespace detail {

/// The sizes that follow from the options.
struct PipelineLayout {
    /// With `total_bytes` unlimited it is for frames, whose chunks also need Shared memory.
    PipelineLayout(MemoryManager& memory, const PipelineOptions& options, std::size_t total_bytes)
        : record(options.record_bytes),
          result(options.result_bytes == 0 ? record : options.result_bytes),
          in_place(options.result_bytes == 0) {
        if (record == 0 || options.depth == 0 || options.depth > 64) {
            throw InvalidArgument(
                "a pipeline needs records of 1 byte or more, and a depth of 1 to 64");
        }
        if (options.chunk_bytes != 0 && options.chunk_bytes < record) {
            throw InvalidArgument("a chunk of " + std::to_string(options.chunk_bytes) +
                                  " bytes holds no record of " + std::to_string(record));
        }
        records = options.chunk_bytes / record;
        if (records == 0) {
            // Half of the room, which leaves the kernel some, and the pool its rounding.
            const auto fit = [&](MemoryType type, std::size_t bytes_each) {
                return memory.GetAvailableMemory(type) / 2 / options.depth / bytes_each;
            };
            const std::size_t both = SaturatingAdd(record, result);
            const std::size_t chunk =
                std::clamp(total_bytes / (std::size_t{4} * options.depth), kMiB, 16 * kMiB);
            records = std::min(chunk / record, fit(MemoryType::Device, in_place ? record : both));
            if (total_bytes == kUnlimited)
                records = std::min(records, fit(MemoryType::Shared, both));
        }
        records = std::max<std::size_t>(1, std::min(records, total_bytes / record));
    }

    std::size_t record;
    std::size_t result;
    bool in_place;
    std::size_t records = 0;  // in a full chunk
};

/// A stream that is waited for at its end, since its work may be using the caller's memory.
class DrainingStream : public Stream {
public:
    explicit DrainingStream(IBackend& backend) : Stream(backend) {}
    DrainingStream(DrainingStream&&) noexcept = default;
    DrainingStream& operator=(DrainingStream&&) = delete;
    ~DrainingStream() {
        // If the wait fails, the device runs nothing more.
        if (StreamRef(*this).Peek() != nullptr) Succeeds([&] { Synchronize(); });
    }
};

/// A stream, and the device's side of the chunk that is on it.
struct PipelineStage {
    PipelineStage(MemoryManager& memory, const PipelineLayout& layout)
        : stream(memory.GetBackend()),
          input(memory.AllocateBuffer(SaturatingMultiply(layout.records, layout.record), stream)),
          output(layout.in_place ? input
                                 : memory.AllocateBuffer(
                                       SaturatingMultiply(layout.records, layout.result), stream)) {
    }

    void Launch(const PipelineKernel& kernel) const {
        kernel({*input, *output, stream, records, first_record});
    }

    DrainingStream stream;
    std::shared_ptr<IMemoryBuffer> input;
    std::shared_ptr<IMemoryBuffer> output;
    std::size_t records = 0;
    std::size_t first_record = 0;
};

}  // namespace detail

namespace {

/// Whether an asynchronous download to `end` would block.
bool Blocks(IBackend& backend, const detail::Operand& end, std::size_t bytes) {
    if (end.foreign != nullptr) return true;
    if (end.endpoint.region.space != Space::Pageable || bytes == 0) return false;
    auto* const driver = backend.Find<IPointerImport>();
    return driver == nullptr ||
           driver->ClassifyHostRange(end.endpoint.region.Address(), bytes) == Space::Pageable;
}

detail::RootedRegion Locate(const detail::Operand& end) {
    if (end.foreign != nullptr) return {end.foreign, end.range.begin};
    return detail::Locate(end.endpoint.backend, end.endpoint.region);
}

/// Waits for the earlier work on an end. Memory on the host then becomes a plain pointer, so that
/// the copy of each chunk need not be ordered with the buffer's streams again.
template <typename HostPointer>
Place<HostPointer> Settle(IBackend& backend, const Place<HostPointer>& place,
                          const detail::Operand& end) {
    if (end.storage == nullptr) {
        IBackend* const owner = end.endpoint.backend;
        detail::DeviceContext::Of(owner != nullptr ? *owner : backend).GetDefaultStream()->Finish();
        return place;
    }
    end.storage->Wait();
    if (!end.endpoint.region.OnHost()) return place;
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
    const bool late = Blocks(memory.GetBackend(), to, result_bytes);

    const std::size_t chunks = (records + layout.records - 1) / layout.records;
    std::vector<detail::PipelineStage> stages;
    stages.reserve(options.depth);
    while (stages.size() < std::min<std::size_t>(options.depth, chunks)) {
        stages.emplace_back(memory, layout).stream.Synchronize();
    }
    // Each direction has a stream of its own, which keeps it on one copy engine and its copies
    // back to back. On the stages' streams, uploads and downloads get in each other's way.
    const detail::DrainingStream up(memory.GetBackend());
    const detail::DrainingStream down(memory.GetBackend());
    std::vector<Event> downloaded(stages.size());
    const auto download = [&](const detail::PipelineStage& stage) {
        return CopyAsync(target + (stage.first_record * layout.result), *stage.output,
                         stage.records * layout.result, down);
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
        const DevicePointer room{memory.GetBackend(), stage.input->Data()};
        stage.stream.WaitFor(CopyAsync(room, source + (stage.first_record * layout.record),
                                       stage.records * layout.record, up));
        stage.Launch(kernel);
        if (!late) done = download(stage);
    }
}

class FramePipeline::State {
public:
    State(MemoryManager& memory, PipelineKernel kernel, Sink sink, const PipelineOptions& options)
        : layout_(memory, options, kUnlimited),
          kernel_(std::move(kernel)),
          sink_(std::move(sink)),
          on_progress_(options.on_progress) {
        if (!kernel_ || !sink_) throw InvalidArgument("the pipeline's kernel or sink is empty");
        slots_.reserve(options.depth);
        while (slots_.size() < options.depth) {
            detail::PipelineStage stage(memory, layout_);
            auto frames = memory.AllocateBuffer(stage.input->GetSize(), MemoryType::Shared);
            auto results = memory.AllocateBuffer(stage.output->GetSize(), MemoryType::Shared);
            slots_.push_back({std::move(frames), std::move(results), std::move(stage)});
        }
    }

    /// Runs a step. If it fails, chunks may have been lost, so nothing more is accepted.
    template <typename Step>
    void Guard(Step step) {
        if (busy_) throw InvalidArgument("the pipeline has failed, or is in one of its callbacks");
        detail::RequireRunningProcess();
        busy_ = true;
        step();
        busy_ = false;
    }

    void Push(const std::byte* data, std::size_t bytes) {
        const std::size_t capacity = layout_.records * layout_.record;
        pushed_bytes_ += bytes;
        while (bytes != 0) {
            if (started_ - delivered_ == slots_.size()) Deliver();
            const std::size_t part = std::min(bytes, capacity - filled_);
            Copy(GetSlot(started_).frames->Data<std::byte>() + filled_, data, part);
            filled_ += part;
            data += part;
            bytes -= part;
            if (filled_ == capacity) Start();
        }
        while (delivered_ < started_ && IsDone(GetSlot(delivered_))) Deliver();
    }

    void Flush() {
        const std::byte* const frames = GetSlot(started_).frames->Data<std::byte>();
        const std::size_t rest = filled_ % layout_.record;
        const std::size_t whole = filled_ - rest;
        if (whole != 0) Start();
        while (delivered_ < started_) Deliver();
        std::memmove(GetSlot(started_).frames->Data(), frames + whole, rest);
        filled_ = rest;
    }

private:
    struct Slot {
        std::shared_ptr<IMemoryBuffer> frames;
        std::shared_ptr<IMemoryBuffer> results;
        detail::PipelineStage
            stage;  // last, so that it waits for its stream before the rest is freed
    };

    [[nodiscard]] Slot& GetSlot(std::size_t chunk) noexcept {
        return slots_[chunk % slots_.size()];
    }

    [[nodiscard]] static IQueue& GetQueue(const Slot& slot) noexcept {
        return (*StreamRef(slot.stage.stream).Peek())->GetQueue();
    }

    [[nodiscard]] static bool IsDone(const Slot& slot) {
        return GetQueue(slot).HasQuickIdleQuery() && slot.stage.stream.IsIdle();
    }

    /// The slots are ours alone, so the copies go straight to the queue and need no event.
    void Start() {
        Slot& slot = GetSlot(started_);
        detail::PipelineStage& stage = slot.stage;
        stage.first_record = started_records_;
        stage.records = filled_ / layout_.record;
        IQueue& queue = GetQueue(slot);
        queue.Copy(detail::GetStorage(*stage.input)->GetRegion(),
                   detail::GetStorage(*slot.frames)->GetRegion(), stage.records * layout_.record);
        stage.Launch(kernel_);
        queue.Copy(detail::GetStorage(*slot.results)->GetRegion(),
                   detail::GetStorage(*stage.output)->GetRegion(), stage.records * layout_.result);
        queue.Flush();
        started_records_ += stage.records;
        filled_ = 0;
        ++started_;
    }

    void Deliver() {
        const Slot& slot = GetSlot(delivered_++);
        const detail::PipelineStage& stage = slot.stage;
        stage.stream.Synchronize();
        sink_(slot.results->Data(), stage.records * layout_.result);
        if (on_progress_) {
            on_progress_({(stage.first_record + stage.records) * layout_.record, pushed_bytes_});
        }
    }

    detail::PipelineLayout layout_;
    PipelineKernel kernel_;
    Sink sink_;
    std::function<void(const PipelineProgress&)> on_progress_;
    std::vector<Slot> slots_;
    std::size_t started_ = 0;
    std::size_t delivered_ = 0;
    std::size_t started_records_ = 0;
    std::size_t filled_ = 0;  // in the slot that is next to start
    std::size_t pushed_bytes_ = 0;
    bool busy_ = false;
};

FramePipeline::FramePipeline(MemoryManager& memory, PipelineKernel kernel, Sink sink,
                             const PipelineOptions& options)
    : state_(std::make_unique<State>(memory, std::move(kernel), std::move(sink), options)) {}
FramePipeline::FramePipeline(FramePipeline&&) noexcept = default;
FramePipeline& FramePipeline::operator=(FramePipeline&&) noexcept = default;
FramePipeline::~FramePipeline() = default;

FramePipeline::State& FramePipeline::GetState() const {
    if (!state_) throw InvalidArgument("the FramePipeline was moved from");
    return *state_;
}

void FramePipeline::Push(const void* data, std::size_t bytes) {
    static_cast<void>(detail::Resolve(Source(data), bytes));
    GetState().Guard([&] { state_->Push(static_cast<const std::byte*>(data), bytes); });
}

void FramePipeline::Flush() {
    GetState().Guard([&] { state_->Flush(); });
}

}  // namespace drv_gpu_lib
