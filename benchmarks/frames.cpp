// FramePipeline beside the same written by hand in CUDA. Each frame has every bit flipped.

#include <algorithm>
#include <cstring>
#include <optional>

#include "benchmarks/copy_rig.hpp"
#include "benchmarks/cuda_frames.hpp"
#include "benchmarks/paced.hpp"
#include "tools/workloads/kernels.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// Both pipelines, for frames of one size.
class FrameRig {
public:
    FrameRig(IBackend& backend, std::size_t bytes)
        : bytes_(bytes),
          kernels_(tools::Kernels::Compile(backend, R"(
              KERNEL void flip(GLOBAL u64* data, u64 count) {
                  if (GLOBAL_ID < count) data[GLOBAL_ID] = ~data[GLOBAL_ID];
              })")),
          memory_(&backend) {
        const auto flip = [this](void* device, void* stream) {
            const std::size_t words = bytes_ / sizeof(std::uint64_t);
            kernels_->Run("flip", {words, stream, 256},
                          {tools::KernelArgument::Memory(device), words});
        };
        const auto sink = [this](const void* results, std::size_t /*bytes*/) {
            last_ = static_cast<const std::byte*>(results);
        };
        PipelineOptions options;
        options.record_bytes = sizeof(std::uint64_t);
        options.chunk_bytes = bytes;
        const auto kernel = [flip](const PipelineChunk& chunk) {
            flip(chunk.input.Data(), chunk.stream.GetNative());
        };
        ours_ = std::make_unique<FramePipeline>(memory_, kernel, sink, options);
#ifdef DRVGPU_CUDA_PEERS
        if (backend.GetDeviceInfo().vendor == "NVIDIA" &&
            backend.GetType() != BackendType::OPENCL) {
            by_hand_.emplace(bytes, options.depth, flip, sink);
        }
#endif
    }

    void WarmKernel() {
        const auto word = memory_.AllocateBuffer(sizeof(std::uint64_t));
        kernels_->Run("flip", {1, nullptr, 256}, {*word, std::size_t{1}});
        word->Wait();
    }

    [[nodiscard]] FramePipeline& Ours() { return *ours_; }
    /// Pushes `count` frames, each from `next()`, and waits for them. Empty without CUDA.
    template <typename Next>
    [[nodiscard]] std::function<void()> ByHand([[maybe_unused]] bool pinned,
                                               [[maybe_unused]] std::size_t count,
                                               [[maybe_unused]] Next next) {
#ifdef DRVGPU_CUDA_PEERS
        if (by_hand_) {
            return [=, frames = &*by_hand_] {
                for (std::size_t i = 0; i < count; ++i) {
                    pinned ? frames->PushPinned(next()) : frames->PushPageable(next());
                }
                frames->Flush();
            };
        }
#endif
        return nullptr;
    }

    /// Throws unless a result has arrived since the last call, and is that of `frame`.
    void Check(const std::byte* frame) {
        const std::byte* const results = std::exchange(last_, nullptr);
        const auto is_flipped = [](std::byte a, std::byte b) { return a == ~b; };
        if (results == nullptr || !std::equal(frame, frame + bytes_, results, is_flipped)) {
            throw DeviceError("a frame's result is wrong");
        }
    }

private:
    std::size_t bytes_;
    std::unique_ptr<tools::Kernels> kernels_;
    MemoryManager memory_;
    const std::byte* last_ = nullptr;
    std::unique_ptr<FramePipeline> ours_;
    std::optional<CudaFrames> by_hand_;
};

/// Frames that differ, taken by turns from an arena.
class FrameSource {
public:
    FrameSource(const tools::HostArena& arena, std::size_t bytes)
        : data_(arena.data), bytes_(bytes), count_(std::min(arena.size, 256 * kMiB) / bytes) {
        tools::WritePattern(data_, count_ * bytes, 13);
    }

    const std::byte* Next() noexcept {
        index_ = (index_ + 1) % count_;
        return GetLast();
    }
    [[nodiscard]] const std::byte* GetLast() const noexcept { return data_ + (index_ * bytes_); }

private:
    std::byte* data_;
    std::size_t bytes_;
    std::size_t count_;
    std::size_t index_ = 0;
};

void PollUntilEmpty(FramePipeline& pipeline) {
    while (pipeline.GetChunksInFlight() != 0) pipeline.Poll();
}

/// From the push of a frame of 1 MiB to its result.
Result TimeFrameLatency(CopyRig& rig, bool pinned) {
    FrameRig frames(rig.GetBackend(), kMiB);
    FramePipeline& pipeline = frames.Ours();
    FrameSource source(pinned ? rig.GetPinned(true) : rig.GetPageable(), kMiB);
    const auto next = [&] { return source.Next(); };
    const auto nothing = [] {};
    const auto check = [&] { frames.Check(source.GetLast()); };
    const auto push = [&] {
        pipeline.PushFrame(next(), kMiB);
        PollUntilEmpty(pipeline);
    };
    std::vector<PacedStep> steps = {{"DrvGPU", push, nothing, check}};
    if (auto by_hand = frames.ByHand(pinned, 1, next)) {
        steps.push_back({"by-hand", by_hand, nothing, check});
    }
    return TimePaced(500, steps);
}

/// The same for a producer that writes each frame into pinned memory.
Result TimeBorrowedLatency(CopyRig& rig) {
    FrameRig frames(rig.GetBackend(), kMiB);
    FramePipeline& pipeline = frames.Ours();
    FrameSource source(rig.GetPageable(), kMiB);
    std::byte* const own_slot = rig.GetPinned(true).data;
    const auto check = [&] { frames.Check(source.GetLast()); };
    const auto submit = [&] {
        pipeline.SubmitFrame(kMiB);
        PollUntilEmpty(pipeline);
    };
    std::vector<PacedStep> steps = {
        {"DrvGPU", submit, [&] { std::memcpy(pipeline.BorrowFrame(), source.Next(), kMiB); },
         check}};
    if (auto by_hand = frames.ByHand(/*pinned=*/true, 1, [&] { return own_slot; })) {
        steps.push_back(
            {"by-hand", by_hand, [&] { std::memcpy(own_slot, source.Next(), kMiB); }, check});
    }
    return TimePaced(500, steps);
}

/// Pinned frames of 16 MiB, back to back.
Result TimeFrameRate(CopyRig& rig) {
    constexpr std::size_t kFrame = 16 * kMiB;
    constexpr std::size_t kCount = 64;
    FrameRig frames(rig.GetBackend(), kFrame);
    FrameSource source(rig.GetPinned(true), kFrame);
    const auto next = [&] { return source.Next(); };
    std::vector<std::function<void()>> steps = {[&] {
        for (std::size_t i = 0; i < kCount; ++i) frames.Ours().PushFrame(next(), kFrame);
        frames.Ours().Flush();
    }};
    if (auto by_hand = frames.ByHand(/*pinned=*/true, kCount, next)) steps.push_back(by_hand);
    const std::vector<double> seconds = tools::TimeInTurns(2 * kDuration, steps);
    for (const std::function<void()>& step : steps) {
        step();
        frames.Check(source.GetLast());
    }
    Result result = WithRate(kCount * kFrame, seconds[0]);
    if (steps.size() > 1) result.AddPeer("by-hand", WithRate(kCount * kFrame, seconds[1]));
    return result;
}

/// The first frame of a new pipeline, whose kernel has run before.
Result TimeFirstFrame(CopyRig& rig) {
    FrameSource source(rig.GetPageable(), kMiB);
    FrameRig frames(rig.GetBackend(), kMiB);
    frames.WarmKernel();
    const double seconds = tools::TimeOnce([&] {
        frames.Ours().PushFrame(source.Next(), kMiB);
        frames.Ours().Flush();
    });
    frames.Check(source.GetLast());
    return {seconds};
}

}  // namespace

void RegisterFrames(const std::shared_ptr<CopyRig>& rig) {
    const std::shared_ptr<IBackend>& backend = rig->Share();
    if (backend->GetType() == BackendType::CPU) return;
    Register(backend, "frames/pinned/1MiB/DrvGPU", [=] { return TimeFrameLatency(*rig, true); });
    Register(backend, "frames/pageable/1MiB/DrvGPU", [=] { return TimeFrameLatency(*rig, false); });
    Register(backend, "frames/borrowed/1MiB/DrvGPU", [=] { return TimeBorrowedLatency(*rig); });
    Register(backend, "frames/pinned/16MiB/DrvGPU", [=] { return TimeFrameRate(*rig); });
    Register(backend, "frames/first/1MiB/DrvGPU", [=] { return TimeFirstFrame(*rig); });
}

}  // namespace drv_gpu_lib::benchmarks
