#include "tools/workloads/allocation_workloads.hpp"

#include <atomic>
#include <cmath>
#include <future>
#include <random>
#include <thread>

#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::tools {
namespace {

struct HeldBlock {
    void* pointer = nullptr;
    std::size_t bytes = 0;
};

/// Marks both ends of each block, and reads all marks back. Of very many blocks it takes a sample.
void VerifyBlocks(IBackend& backend, const std::vector<HeldBlock>& blocks) {
    constexpr std::size_t kMostBlocks = 1000;
    backend.Synchronize();
    std::vector<DevicePointer> spots;
    for (std::size_t i = 0; i < blocks.size(); i += 1 + (blocks.size() / (kMostBlocks + 1))) {
        if (blocks[i].bytes < 2 * sizeof(std::size_t)) continue;
        spots.push_back({backend, blocks[i].pointer, 0});
        spots.push_back({backend, blocks[i].pointer, blocks[i].bytes - sizeof(std::size_t)});
    }
    for (std::size_t i = 0; i < spots.size(); ++i) Copy(spots[i], &i, sizeof i);
    for (std::size_t i = 0; i < spots.size(); ++i) {
        std::size_t mark = kUnlimited;
        Copy(&mark, spots[i], sizeof mark);
        if (mark != i) throw DeviceError("two live blocks share memory");
    }
}

/// Blocks that are replaced one by one. The random numbers are drawn beforehand.
class Churner {
public:
    Churner(Allocator& allocator, IBackend& backend, std::size_t live, std::size_t largest,
            unsigned seed)
        : allocator_(allocator),
          stream_(backend),
          draws_(detail::FloorPowerOfTwo(8 * live + 8192)) {
        std::mt19937 random(seed);
        std::uniform_real_distribution<double> exponent(8, std::log2(static_cast<double>(largest)));
        const auto draw_size = [&] {
            return static_cast<std::uint32_t>(std::exp2(exponent(random)));
        };
        for (Draw& draw : draws_) draw = {static_cast<std::uint32_t>(random() % live), draw_size()};
        while (blocks_.size() < live) {
            const std::size_t bytes = draw_size();
            blocks_.push_back({allocator_.Allocate(bytes, stream_), bytes});
        }
    }
    Churner(const Churner&) = delete;
    Churner& operator=(const Churner&) = delete;
    ~Churner() {
        detail::Succeeds([&] {
            for (const HeldBlock& block : blocks_)
                allocator_.Free(block.pointer, block.bytes, stream_);
            stream_.Synchronize();
            allocator_.ForgetStream(stream_);
        });
    }

    /// It fetches its own table ahead, so that the cache misses that are timed are the allocator's.
    void Step() {
        __builtin_prefetch(&blocks_[draws_[(next_ + 4) & (draws_.size() - 1)].slot]);
        Replace(draws_[next_ & (draws_.size() - 1)].slot, stream_);
    }

    void Replace(std::size_t slot, const Stream& freeing) {
        HeldBlock& block = blocks_[slot];
        allocator_.Free(block.pointer, block.bytes, freeing);
        block = {nullptr, draws_[next_++ & (draws_.size() - 1)].bytes};
        block.pointer = allocator_.Allocate(block.bytes, stream_);
    }

    [[nodiscard]] const std::vector<HeldBlock>& GetBlocks() const noexcept { return blocks_; }

private:
    struct Draw {
        std::uint32_t slot;
        std::uint32_t bytes;
    };

    Allocator& allocator_;
    Stream stream_;
    std::vector<Draw> draws_;
    std::vector<HeldBlock> blocks_;
    std::size_t next_ = 0;
};

}  // namespace

double TimePair(Allocator& allocator, IBackend& backend, std::size_t bytes, double duration) {
    const Stream stream(backend);
    const double seconds = TimeSteps(
        duration, [&] { allocator.Free(allocator.Allocate(bytes, stream), bytes, stream); });
    const std::vector<HeldBlock> blocks = {{allocator.Allocate(bytes, stream), bytes},
                                           {allocator.Allocate(bytes, stream), bytes}};
    VerifyBlocks(backend, blocks);
    for (const HeldBlock& block : blocks) allocator.Free(block.pointer, bytes, stream);
    allocator.ForgetStream(stream);
    return seconds;
}

double TimeChurn(Allocator& allocator, IBackend& backend, std::size_t live, double duration) {
    Churner churner(allocator, backend, live, kMiB, 1);
    // A heap that was filled in order is tidier than one in use, so age it first.
    double aged = 0;
    for (std::size_t steps = 0; steps < 4 * live && aged < 2 * duration; steps += 100) {
        aged += TimeOnce([&] {
            for (int i = 0; i < 100; ++i) churner.Step();
        });
    }
    const double seconds = TimeSteps(duration, [&] { churner.Step(); });
    VerifyBlocks(backend, churner.GetBlocks());
    return seconds;
}

double TimeThreads(Allocator& allocator, IBackend& backend, unsigned threads, double duration) {
    struct alignas(128) Worker {
        std::unique_ptr<Churner> churner;
        std::atomic<std::size_t> steps{0};
        std::future<void> done;
    };
    std::atomic<bool> stop{false};
    std::atomic<unsigned> ready{0};
    std::vector<Worker> workers(threads);
    unsigned seed = 0;
    for (Worker& worker : workers) {
        worker.done = std::async(std::launch::async, [&, own = &worker, own_seed = ++seed] {
            auto* const device = backend.Find<ICurrentDevice>();
            const std::shared_ptr<void> current =
                device == nullptr ? nullptr : device->MakeCurrent();
            ++ready;
            own->churner = std::make_unique<Churner>(allocator, backend, 64, 64 * kKiB, own_seed);
            for (std::size_t steps = 1; !stop.load(std::memory_order_relaxed); ++steps) {
                own->churner->Step();
                own->steps.store(steps, std::memory_order_relaxed);
            }
        });
    }
    const auto count_steps = [&] {
        std::size_t steps = 0;
        for (const Worker& worker : workers) steps += worker.steps.load();
        return steps;
    };
    const auto measure = [&] {
        const std::size_t before = count_steps();
        const double seconds = TimeOnce(
            [&] { std::this_thread::sleep_for(std::chrono::duration<double>(duration / 5)); });
        return seconds / static_cast<double>(std::max<std::size_t>(count_steps() - before, 1));
    };
    static_cast<void>(MedianOf(3, measure));
    const double seconds = MedianOf(5, measure);
    stop = true;
    std::vector<HeldBlock> blocks;
    for (Worker& worker : workers) {
        worker.done.get();
        blocks.insert(blocks.end(), worker.churner->GetBlocks().begin(),
                      worker.churner->GetBlocks().end());
    }
    VerifyBlocks(backend, blocks);
    return seconds;
}

double TimeHandOver(Allocator& allocator, IBackend& backend, double duration) {
    constexpr std::size_t kInFlight = 16;
    const Stream consumer(backend);
    Churner producer(allocator, backend, kInFlight, kMiB, 1);
    std::size_t oldest = 0;
    const double seconds =
        TimeSteps(duration, [&] { producer.Replace(oldest++ % kInFlight, consumer); });
    VerifyBlocks(backend, producer.GetBlocks());
    return seconds;
}

Replayer::Replayer(const Trace& trace, IBackend& backend)
    : trace_(trace), backend_(backend), pointers_(trace.blocks.size()) {
    while (streams_.size() < trace.streams) streams_.emplace_back(backend);
}

void Replayer::Play(Allocator& allocator, std::size_t begin, std::size_t end) {
    for (position_ = begin; position_ < end; ++position_) {
        const TraceEvent& event = trace_.events[position_];
        const TraceBlock& block = trace_.blocks[event.block];
        const Stream& stream = streams_[event.stream];
        void*& pointer = pointers_[event.block];
        if (event.is_free) {
            allocator.Free(std::exchange(pointer, nullptr), block.bytes, stream);
        } else if (block.type == MemoryType::Device) {
            pointer = allocator.Allocate(block.bytes, stream);
        } else {
            pointer = allocator.AllocateAs(block.type, block.bytes, stream);
        }
    }
}

void Replayer::FreeRest(Allocator& allocator) {
    for (const TraceEvent& event : trace_.events) {
        if (void* const pointer = std::exchange(pointers_[event.block], nullptr)) {
            allocator.Free(pointer, trace_.blocks[event.block].bytes, streams_[event.stream]);
        }
    }
    backend_.Synchronize();
}

double Replayer::Run(Allocator& allocator, const std::function<void()>& at_peak) {
    const std::size_t peak = std::min(trace_.peak_event + 1, trace_.events.size());
    double seconds = 0;
    try {
        seconds = TimeOnce([&] {
            Play(allocator, 0, peak);
            if (at_peak) at_peak();
            Play(allocator, peak, trace_.events.size());
        });
    } catch (const OutOfMemory& error) {
        FreeRest(allocator);
        throw OutOfMemory("event " + std::to_string(position_ + 1) + ": " + error.what());
    } catch (...) {
        detail::Succeeds([&] { FreeRest(allocator); });
        throw;
    }
    FreeRest(allocator);
    return seconds;
}

void Replayer::Verify(Allocator& allocator) {
    Run(allocator, [&] {
        std::vector<HeldBlock> blocks;
        for (std::size_t i = 0; i < pointers_.size(); ++i) {
            if (pointers_[i] != nullptr && trace_.blocks[i].type == MemoryType::Device) {
                blocks.push_back({pointers_[i], trace_.blocks[i].bytes});
            }
        }
        VerifyBlocks(backend_, blocks);
    });
}

}  // namespace drv_gpu_lib::tools
