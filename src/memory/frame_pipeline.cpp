#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/diagnostics/tags.hpp"
#include "DrvGPU/memory/pipeline.hpp"
#include "src/diagnostics/latency_histogram.hpp"
#include "src/memory/ordering.hpp"
#include "src/memory/pipeline_stage.hpp"
#include "src/transfer/copy_team.hpp"
#include "src/transfer/routing.hpp"
#include "src/transfer/stream_copy.hpp"

namespace drv_gpu_lib {
namespace {

/// Refuses a bad source before the pipeline changes. For 0 bytes any pointer will do.
Source CheckSource(const Source& data, std::size_t bytes, detail::PointerOwners& owners) {
    static_cast<void>(detail::Resolve(data, bytes));
    return bytes != 0 ? detail::Identify(data, owners) : data;
}

}  // namespace

class FramePipeline::State {
public:
    using Clock = std::chrono::steady_clock;

    State(MemoryManager& memory, PipelineKernel kernel, Sink sink, const PipelineOptions& options)
        : backend_(memory.GetBackend()),
          layout_(memory, options, kUnlimited),
          sink_(std::move(sink)),
          on_progress_(options.on_progress),
          copied_(detail::GetState(memory).GetCopyCounter(detail::ChooseTag(options))) {
        if (!kernel || !sink_) throw InvalidArgument("the pipeline's kernel or sink is empty");
        const ScopedTag tag(detail::ChooseTag(options));
        launcher_ = std::make_unique<detail::ChunkLauncher>(memory, layout_, std::move(kernel));
        slots_.reserve(options.depth);
        while (slots_.size() < options.depth) {
            detail::PipelineStage stage(memory, layout_, options.streams);
            auto frames = memory.AllocateBuffer(layout_.GetChunkBytes(), MemoryType::Shared);
            auto results =
                memory.AllocateBuffer(layout_.records * layout_.result, MemoryType::Shared);
            slots_.push_back({std::move(frames), std::move(results), std::move(stage)});
        }
        Guard([this] { WarmUp(); });
    }
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State() {
        if (busy_ || std::uncaught_exceptions() > exceptions_ || detail::IsProcessHalted()) return;
        if (filled_ == 0 && CountInFlight() == 0) return;
        detail::Attempt("~FramePipeline", [this] {
            Guard([this] { Flush(); });
            if (filled_ == 0) return;
            throw InvalidArgument("the last " + std::to_string(filled_) +
                                  " bytes are not a whole record");
        });
    }

    /// Throws unless the pipeline can be used. With `borrowed`, a slot must be lent or must not.
    void RequireUsable(std::optional<bool> borrowed = std::nullopt) const {
        if (busy_) throw InvalidArgument("the pipeline has failed, or is in one of its callbacks");
        detail::RequireRunningProcess();
        if (borrowed.value_or(borrowed_) == borrowed_) return;
        throw InvalidArgument(borrowed_ ? "the borrowed frame must be submitted first"
                                        : "no frame has been borrowed");
    }

    /// Throws unless `bytes` can be the next chunk.
    void RequireFrame(std::size_t bytes) const {
        if (filled_ != 0) {
            throw InvalidArgument("a frame cannot follow the " + std::to_string(filled_) +
                                  " bytes of Push that are waiting: Flush, after whole records");
        }
        if (bytes % layout_.record == 0 && bytes <= GetCapacity()) return;
        throw InvalidArgument("a frame is whole records of " + std::to_string(layout_.record) +
                              " bytes, and " + std::to_string(GetCapacity()) +
                              " bytes at most (chunk_bytes), not " + std::to_string(bytes));
    }

    /// Runs a step. If it fails, chunks may have been lost, so nothing more is accepted.
    template <typename Step>
    void Guard(Step step) {
        EnterPool();
        busy_ = true;
        try {
            step();
        } catch (...) {
            // The device may be reading the caller's memory. The first failure is the one to
            // report.
            for (Slot& slot : slots_) detail::Succeeds([&] { slot.read.Wait(); });
            pass_.Leave();
            throw;
        }
        pass_.Leave();
        busy_ = false;
    }

    [[nodiscard]] std::size_t GetCapacity() const noexcept { return layout_.GetChunkBytes(); }

    [[nodiscard]] std::size_t CountInFlight() const noexcept { return started_ - delivered_; }

    void Push(Source data, std::size_t bytes) {
        const Clock::time_point now = Clock::now();
        pushed_bytes_ += bytes;
        while (bytes != 0) {
            MakeRoom(/*wait=*/true);
            if (filled_ == 0) GetNext().since = now;
            const std::size_t part = std::min(bytes, GetCapacity() - filled_);
            Append(data, part);
            data = data + part;
            bytes -= part;
            if (filled_ == GetCapacity()) Start();
        }
        Settle();
    }

    bool PushFrame(const Source& frame, std::size_t bytes, bool wait) {
        const Clock::time_point now = Clock::now();
        if (bytes != 0) {
            if (!MakeRoom(wait)) return false;
            GetNext().since = now;
            pushed_bytes_ += bytes;
            Append(frame, bytes);
            Start();
        }
        Settle();
        return true;
    }

    void* Borrow(bool wait) {
        Poll();
        borrowed_ = MakeRoom(wait);
        return borrowed_ ? GetRegion(*GetNext().frames).Address() : nullptr;
    }

    void Submit(std::size_t bytes) {
        borrowed_ = false;
        GetNext().since = Clock::now();
        pushed_bytes_ += bytes;
        filled_ = bytes;
        if (bytes != 0) Start();
        Poll();
    }

    std::size_t Poll() {
        const std::size_t before = delivered_;
        while (delivered_ < started_ && GetSlot(delivered_).done.IsReady()) Deliver();
        return delivered_ - before;
    }

    void Flush() {
        const Slot& last = GetNext();
        const std::size_t rest = filled_ % layout_.record;
        const std::size_t whole = filled_ - rest;
        filled_ = whole;
        if (whole != 0) Start();
        while (delivered_ < started_) Deliver();
        if (rest == 0) return;
        std::memmove(GetRegion(*GetNext().frames).Address(),
                     GetRegion(*last.frames).Address() + whole, rest);
        GetNext().since = last.since;
        filled_ = rest;
    }

    [[nodiscard]] PipelineStatistics GetStatistics() const {
        return {
            latencies_.GetCount(),
            refused_,
            {latencies_.GetQuantile(0.5), latencies_.GetQuantile(0.9), latencies_.GetQuantile(0.99),
             latencies_.GetQuantile(0.999), latencies_.GetQuantile(1)}};
    }

    void ResetStatistics() noexcept {
        refused_ = 0;
        latencies_ = {};
    }

private:
    /// A shorter part joins its neighbours in the slot, sooner than get a copy of its own.
    static constexpr std::size_t kLeastUpload = 64 * kKiB;

    struct Slot {
        std::shared_ptr<IMemoryBuffer> frames;
        std::shared_ptr<IMemoryBuffer> results;
        /// After the buffers, so that it waits for its stream before they are freed.
        detail::PipelineStage stage;
        Clock::time_point since{};
        /// The last upload from the caller's own memory, and the download.
        Event read{};
        Event done{};
    };

    [[nodiscard]] Slot& GetSlot(std::size_t chunk) noexcept {
        return slots_[chunk % slots_.size()];
    }
    [[nodiscard]] Slot& GetNext() noexcept { return GetSlot(started_); }

    [[nodiscard]] static Region GetRegion(const IMemoryBuffer& buffer) noexcept {
        return detail::GetStorage(buffer)->GetRegion();
    }

    void EnterPool() { pass_.Enter(GetRegion(*slots_.front().stage.input).base); }

    /// These two go straight to the queue: the slots are ours alone.
    void Upload(const Slot& slot, std::size_t offset, std::size_t bytes) const {
        slot.stage.stream.Get().GetQueue().Copy(
            GetRegion(*slot.stage.input) + layout_.GetInputOffset() + offset,
            GetRegion(*slot.frames) + offset, bytes);
    }
    void Download(Slot& slot, std::size_t bytes) const {
        slot.stage.stream.Get().GetQueue().Copy(
            GetRegion(*slot.results), GetRegion(*slot.stage.output) + layout_.GetOutputOffset(),
            bytes);
        slot.done = slot.stage.stream.Record();
    }

    /// Drivers prepare a stream, its events and its memory at their first use.
    void WarmUp() {
        detail::StartCopyThreads(GetCapacity());
        for (Slot& slot : slots_) {
            Upload(slot, 0, GetCapacity());
            slot.read = slot.stage.stream.Record();
            Download(slot, slot.results->GetSize());
        }
        for (Slot& slot : slots_) {
            slot.done.Wait();
            std::exchange(slot.read, {}).Wait();
        }
    }

    /// False if the next slot is in flight and `wait` is false, which counts as a refusal.
    bool MakeRoom(bool wait) {
        if (CountInFlight() < slots_.size()) return true;
        if (!wait && !GetSlot(delivered_).done.IsReady()) {
            ++refused_;
            return false;
        }
        Deliver();
        return true;
    }

    /// Puts a copy on the next slot's stream in the statistics and the trace.
    template <typename Enqueue>
    void Counted(detail::CopyKind kind, std::size_t bytes, Enqueue enqueue) {
        const detail::TracedCopy traced(&backend_, &GetNext().stage.stream.Get(),
                                        /*blocking=*/false);
        enqueue();
        detail::Count({&backend_, nullptr}, kind, bytes);
    }

    /// Uploads what is waiting in the next slot.
    void Send() {
        if (sent_ == filled_) return;
        Counted({Route::Direct, detail::CopySpace::Pinned, detail::CopySpace::Device},
                filled_ - sent_, [&] { Upload(GetNext(), sent_, filled_ - sent_); });
        sent_ = filled_;
    }

    /// Adds to the next chunk, which has room. A part of a record stays in the slot, for Flush.
    void Append(const Source& data, std::size_t bytes) {
        Slot& slot = GetNext();
        const bool plain = detail::IsPlainPointer(data);
        std::size_t whole = bytes - std::min(bytes, (filled_ + bytes) % layout_.record);
        const detail::Operand from = detail::Resolve(data, bytes);
        detail::PoolPass pass;
        pass.Enter(from.endpoint.region.base);
        if (from.foreign != nullptr || (plain && whole < kLeastUpload)) whole = 0;
        if (whole != 0) {
            Send();
            // A buffer is not taken for the slot's stream: it would then wait for our kernels.
            if (!plain) detail::WaitForEnd(backend_, from);
            if (detail::IsPageable(backend_, from, whole)) {
                SendPageable(from.endpoint.region.Address(), whole);
            } else {
                const Region room =
                    GetRegion(*slot.stage.input) + layout_.GetInputOffset() + filled_;
                const detail::Channel channel{
                    &backend_, StreamRef(slot.stage.stream).Resolve(backend_), /*blocking=*/false};
                detail::FinishIfThrows(channel.stream.get(), [&] {
                    const detail::TracedCopy traced(&backend_, channel.stream.get(),
                                                    channel.blocking);
                    detail::EnqueueCopy(channel, {&backend_, room, nullptr}, from.endpoint, whole);
                    slot.read = slot.stage.stream.Record();
                });
            }
            sent_ = filled_ += whole;
        }
        if (whole == bytes) return;
        std::byte* const room = GetRegion(*slot.frames).Address() + filled_;
        if (plain) {
            std::memcpy(room, from.endpoint.region.Address() + whole, bytes - whole);
        } else {
            Copy(room, data + whole, bytes - whole);
        }
        filled_ += bytes - whole;
    }

    /// The device starts on the first bytes while the host copies the rest.
    void SendPageable(const std::byte* data, std::size_t bytes) {
        const Slot& slot = GetNext();
        const detail::PumpJob job{
            detail::Direction::Upload, bytes,
            [data](std::size_t at, std::byte* staging, std::size_t size) {
                detail::StreamCopy(staging, data + at, size);
            },
            [this](std::size_t at, const Region& /*staging*/, std::size_t size) {
                Upload(GetNext(), filled_ + at, size);
            }};
        Counted({Route::Staged, detail::CopySpace::Pageable, detail::CopySpace::Device}, bytes,
                [&] {
                    detail::PumpThrough(slot.stage.stream.Get(), job,
                                        {GetRegion(*slot.frames) + filled_},
                                        2 * detail::FloorPowerOfTwo(bytes));
                });
    }

    void Start() {
        Slot& slot = GetNext();
        detail::PipelineStage& stage = slot.stage;
        Send();
        stage.first_record = started_records_;
        stage.records = filled_ / layout_.record;
        launcher_->Launch(stage);
        const std::size_t result_bytes = stage.records * layout_.result;
        Counted({Route::Direct, detail::CopySpace::Device, detail::CopySpace::Pinned}, result_bytes,
                [&] { Download(slot, result_bytes); });
        *copied_ += filled_ + result_bytes;
        started_records_ += stage.records;
        sent_ = filled_ = 0;
        ++started_;
    }

    /// Delivers what has finished, and waits until the caller's memory has been read. Earlier
    /// chunks go to the sink first, so that it works while the device reads.
    void Settle() {
        Poll();
        bool waited = false;
        for (Slot& slot : slots_) {
            if (slot.read.Get() == nullptr) continue;
            slot.read.Wait();
            slot.read = {};
            waited = true;
        }
        if (waited) Poll();
    }

    void Deliver() {
        const Slot& slot = GetSlot(delivered_);
        const detail::PipelineStage& stage = slot.stage;
        slot.done.Wait();
        ++delivered_;
        latencies_.Add(Clock::now() - slot.since);
        pass_.Leave();  // The sink may wait for a thread that is suspending our pool.
        sink_(GetRegion(*slot.results).Address(), stage.records * layout_.result);
        if (on_progress_) {
            on_progress_({(stage.first_record + stage.records) * layout_.record, pushed_bytes_});
        }
        EnterPool();
    }

    IBackend& backend_;
    detail::PipelineLayout layout_;
    Sink sink_;
    std::function<void(const PipelineProgress&)> on_progress_;
    std::shared_ptr<std::atomic<std::size_t>> copied_;
    std::unique_ptr<detail::ChunkLauncher> launcher_;
    std::vector<Slot> slots_;
    std::size_t started_ = 0;
    std::size_t delivered_ = 0;
    std::size_t started_records_ = 0;
    /// The bytes of the chunk that is next to start, and those of them that are uploaded.
    std::size_t filled_ = 0;
    std::size_t sent_ = 0;
    std::size_t pushed_bytes_ = 0;
    bool borrowed_ = false;
    bool busy_ = false;
    detail::PoolPass pass_;
    int exceptions_ = std::uncaught_exceptions();
    std::size_t refused_ = 0;
    detail::LatencyHistogram latencies_;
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
    detail::PointerOwners owners;
    const Source source = CheckSource(data, bytes, owners);
    GetState().RequireUsable(/*borrowed=*/false);
    state_->Guard([&] { state_->Push(source, bytes); });
}

bool FramePipeline::Offer(const Source& frame, std::size_t bytes, bool wait) {
    detail::PointerOwners owners;
    const Source source = CheckSource(frame, bytes, owners);
    GetState().RequireUsable(/*borrowed=*/false);
    state_->RequireFrame(bytes);
    bool taken = false;
    state_->Guard([&] { taken = state_->PushFrame(source, bytes, wait); });
    return taken;
}

void* FramePipeline::Borrow(bool wait) {
    GetState().RequireUsable();
    state_->RequireFrame(0);
    void* frame = nullptr;
    state_->Guard([&] { frame = state_->Borrow(wait); });
    return frame;
}

void FramePipeline::SubmitFrame(std::size_t bytes) {
    GetState().RequireUsable(/*borrowed=*/true);
    state_->RequireFrame(bytes);
    state_->Guard([&] { state_->Submit(bytes); });
}

std::size_t FramePipeline::Poll() {
    GetState().RequireUsable();
    std::size_t chunks = 0;
    state_->Guard([&] { chunks = state_->Poll(); });
    return chunks;
}

void FramePipeline::Flush() {
    GetState().RequireUsable();
    state_->Guard([&] { state_->Flush(); });
}

std::size_t FramePipeline::GetFrameCapacity() const {
    return GetState().GetCapacity();
}

std::size_t FramePipeline::GetChunksInFlight() const {
    return GetState().CountInFlight();
}

PipelineStatistics FramePipeline::GetStatistics() const {
    return GetState().GetStatistics();
}

void FramePipeline::ResetStatistics() {
    GetState().ResetStatistics();
}

}  // namespace drv_gpu_lib
