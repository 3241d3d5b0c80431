// Suspending and resuming a model, and growing a buffer in place.

#include <algorithm>
#include <random>
#include <vector>

#include "benchmarks/cuda_graph.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/kernels.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

constexpr std::size_t kModelBytes = 8 * kGiB;

/// 288 tensors of unequal sizes in a pool, and a graph that sums each into a word.
class PooledModel {
public:
    explicit PooledModel(IBackend& backend)
        : kernels_(tools::Kernels::Compile(backend, R"(
              KERNEL void number(GLOBAL u32* words, u64 count, u32 seed) {
                  if (GLOBAL_ID < count) words[GLOBAL_ID] = (u32)GLOBAL_ID * 2654435761u + seed;
              }
              KERNEL void sum(GLOBAL u32* total, GLOBAL u32* words, u64 count) {
                  u32 part = 0;
                  for (u64 i = GLOBAL_ID; i < count; i += GLOBAL_SIZE) part += words[i] * (u32)(2 * i + 1);
                  atomicAdd(total, part);
              })")),
          memory_(&backend),
          stream_(backend),
          tensors_(MakeTensors()),
          sums_(memory_, tensors_.size(), {MemoryType::Device, stream_}),
          graph_(stream_, [&] { EnqueueSums(); }),
          first_sums_(Sum()) {}

    [[nodiscard]] MemoryPool& GetPool() noexcept { return pool_; }

    /// Replays the graph, and throws unless the weights are as they were made, or else all zero.
    void Verify(bool discarded) {
        if (first_sums_.front() == 0 ||
            Sum() != (discarded ? std::vector<std::uint32_t>(tensors_.size()) : first_sums_)) {
            throw DeviceError("the graph gave another result after Resume");
        }
    }

private:
    [[nodiscard]] std::vector<std::shared_ptr<IMemoryBuffer>> MakeTensors() {
        std::mt19937_64 random(1);
        std::vector<std::size_t> cuts = {0, kModelBytes};
        while (cuts.size() <= 288) cuts.push_back(random() % (kModelBytes / 256) * 256);
        std::sort(cuts.begin(), cuts.end());
        std::vector<std::shared_ptr<IMemoryBuffer>> tensors;
        for (std::uint32_t i = 1; i < cuts.size(); ++i) {
            const std::size_t count = (cuts[i] - cuts[i - 1]) / 4;
            tensors.push_back(pool_.AllocateBuffer(4 * count, stream_));
            kernels_->Run("number", {count, stream_.GetNative(), 256}, {*tensors.back(), count, i});
        }
        return tensors;
    }

    void EnqueueSums() {
        const Buffer<std::uint32_t> temporary(pool_, tensors_.size(),
                                              {MemoryType::Device, stream_, MemoryFlags::Zeroed});
        for (std::size_t i = 0; i < tensors_.size(); ++i) {
            kernels_->Run("sum", {1 << 16, stream_.GetNative(), 256},
                          {tools::KernelArgument::Memory(temporary.Data() + i), *tensors_[i],
                           tensors_[i]->GetSize() / 4});
        }
        CopyAsync(sums_, temporary, sums_.GetSize(), stream_);
    }

    [[nodiscard]] std::vector<std::uint32_t> Sum() {
        graph_.Replay();
        std::vector<std::uint32_t> sums(tensors_.size());
        Copy(sums.data(), sums_, sums_.GetSize());
        return sums;
    }

    std::unique_ptr<tools::Kernels> kernels_;
    MemoryManager memory_;
    MemoryPool pool_{memory_};
    Stream stream_;
    std::vector<std::shared_ptr<IMemoryBuffer>> tensors_;
    Buffer<std::uint32_t> sums_;
    CudaGraph graph_;
    std::vector<std::uint32_t> first_sums_;
};

std::shared_ptr<void> AllocateWithCuda(std::size_t bytes, bool pinned) {
    void* pointer = nullptr;
    CheckRuntime(pinned ? cudaHostAlloc(&pointer, bytes, cudaHostAllocDefault)
                        : cudaMalloc(&pointer, bytes));
    return {pointer, pinned ? cudaFreeHost : cudaFree};
}

void CopyWithCuda(void* dst, const void* src, std::size_t bytes) {
    CheckRuntime(cudaMemcpy(dst, src, bytes, cudaMemcpyDefault));
    CheckRuntime(cudaStreamSynchronize(nullptr));
}

double GetMedian(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

/// One way of a pool's round trip, from the second time on, in turns with a copy of as many bytes.
Result TimeTrip(IBackend& backend, SuspendMode mode, bool resume) {
    PooledModel model(backend);
    MemoryPool& pool = model.GetPool();
    const auto held = static_cast<double>(pool.GetSnapshot().reserved_bytes);
    const std::size_t free_before = backend.GetFreeMemory().value_or(0);
    const double first = tools::TimeOnce([&] { pool.Suspend(mode); });
    const double returned =
        static_cast<double>(backend.GetFreeMemory().value_or(0) - free_before) / held;
    if (mode == SuspendMode::OnHost) model.Verify(/*discarded=*/false);
    pool.Resume();

    const std::shared_ptr<void> device = AllocateWithCuda(kModelBytes, /*pinned=*/false);
    std::shared_ptr<void> host;
    const double their_first = tools::TimeOnce([&] {
        host = AllocateWithCuda(kModelBytes, /*pinned=*/true);
        CopyWithCuda(host.get(), device.get(), kModelBytes);
    });
    std::vector<double> ours;
    std::vector<double> link;
    for (int turn = 0; turn < 3; ++turn) {
        const double out = tools::TimeOnce([&] { pool.Suspend(mode); });
        const double back = tools::TimeOnce([&] { pool.Resume(); });
        ours.push_back(resume ? back : out);
        link.push_back(tools::TimeOnce([&] {
            CopyWithCuda((resume ? device : host).get(), (resume ? host : device).get(),
                         kModelBytes);
        }));
    }
    model.Verify(/*discarded=*/false);

    Result result{GetMedian(ours)};
    Result peer{GetMedian(link)};
    if (!resume) {
        result.counters = {{"first_ns", first * 1e9}, {"returned", returned}};
        peer.counters = {{"first_ns", their_first * 1e9}};
    }
    result.AddPeer("cudaHostAlloc-and-copy", peer);
    return result;
}

Result TimeDiscard(IBackend& backend) {
    PooledModel model(backend);
    const auto trip = [&] {
        model.GetPool().Suspend(SuspendMode::Discard);
        model.GetPool().Resume();
    };
    const double first = tools::TimeOnce(trip);
    model.Verify(/*discarded=*/true);
    return {tools::TimeInTurns(3 * kDuration, {trip}).front(), {{"first_ns", first * 1e9}}};
}

/// Each step writes a word to its new bytes. `grow(before, bytes)` gives the buffer's address.
template <typename Grow>
double TimeGrowing(Grow grow) {
    constexpr std::size_t kStep = 64 * kMiB;
    std::byte* start = nullptr;
    const double seconds = tools::TimeOnce([&] {
        for (std::size_t bytes = kStep; bytes <= kModelBytes; bytes += kStep) {
            start = static_cast<std::byte*>(grow(bytes - kStep, bytes));
            CopyWithCuda(start + bytes - sizeof bytes, &bytes, sizeof bytes);
        }
    });
    for (std::size_t bytes = kStep; bytes <= kModelBytes; bytes += kStep) {
        std::size_t word = 0;
        CopyWithCuda(&word, start + bytes - sizeof word, sizeof word);
        if (word != bytes) throw DeviceError("the buffer lost its contents as it grew");
    }
    return seconds;
}

Result TimeGrowth(IBackend& backend) {
    const auto footprint = [](std::size_t bytes) {
        return static_cast<double>(bytes) / static_cast<double>(kModelBytes);
    };
    MemoryManager memory(&backend);
    const auto growable = memory.AllocateGrowable(kModelBytes);
    Result result{TimeGrowing([&](std::size_t /*before*/, std::size_t bytes) {
        growable->Resize(bytes);
        return growable->Data();
    })};
    result.counters["footprint"] = footprint(memory.GetSnapshot().total.peak_reserved_bytes);

    std::shared_ptr<void> block;
    std::size_t peak = 0;
    const double seconds = TimeGrowing([&](std::size_t before, std::size_t bytes) {
        const std::shared_ptr<void> old =
            std::exchange(block, AllocateWithCuda(bytes, /*pinned=*/false));
        CopyWithCuda(block.get(), old.get(), before);
        peak = before + bytes;
        return block.get();
    });
    result.AddPeer("cudaMalloc-copy-free", {seconds, {{"footprint", footprint(peak)}}});
    return result;
}

}  // namespace

void RegisterPages(const std::shared_ptr<IBackend>& backend) {
    if (backend->GetDeviceInfo().total_memory < 4 * kModelBytes) return;
    for (const SuspendMode mode : {SuspendMode::Keep, SuspendMode::OnHost}) {
        for (const bool resume : {false, true}) {
            Register(backend,
                     std::string(resume ? "resume/" : "suspend/") + ToString(mode) + "/8GiB/DrvGPU",
                     [=] { return TimeTrip(*backend, mode, resume); });
        }
    }
    Register(backend, "suspend-and-resume/Discard/8GiB/DrvGPU",
             [=] { return TimeDiscard(*backend); });
    Register(backend, "grow/8GiB/DrvGPU", [=] { return TimeGrowth(*backend); });
}

}  // namespace drv_gpu_lib::benchmarks
