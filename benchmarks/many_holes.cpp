// A heap with many holes: the cost of asking about it and of trimming it, and the slowest
// allocation while it is being made or trimmed.

#include <future>

#include "DrvGPU/interop/device_guard.hpp"
#include "benchmarks/contenders.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// Blocks of 1 KiB on an idle stream, of which every other one has been freed.
template <typename Interface>
class Holes {
public:
    static constexpr std::size_t kBytes = kKiB;

    /// An allocator that slows down with each block is given a few seconds, and then has fewer
    /// holes than `wanted`.
    Holes(Interface& allocator, const tools::StreamsOf<Interface>& streams, std::size_t wanted)
        : backend_(streams.backend), table_(allocator, streams, 2 * wanted) {
        constexpr double kMostSeconds = 3;
        std::size_t blocks = 0;
        for (const tools::Deadline end(kMostSeconds); blocks < 2 * wanted && !end.HasPassed();) {
            times_.Time([&] { table_.Allocate(blocks++, kBytes); });
        }
        for (const tools::Deadline end(kMostSeconds); count_ < blocks / 2 && !end.HasPassed();) {
            table_.Free(2 * count_++);
        }
        table_.Synchronize();
    }

    [[nodiscard]] double GetCount() const noexcept { return static_cast<double>(count_); }
    [[nodiscard]] const tools::CallTimes& GetAllocationTimes() const noexcept { return times_; }

    /// Checks the blocks between the holes together with `others`.
    void Verify(std::vector<tools::LiveBlock> others = {}) const {
        tools::VerifyBlocks(backend_, table_.ListLive(std::move(others)));
    }

private:
    IBackend& backend_;
    tools::BlockTable<Interface> table_;
    tools::CallTimes times_;
    std::size_t count_ = 0;
};

/// The allocations on the way to the holes, and then some that fit in none of them. The time is
/// their mean.
template <typename Interface>
Result TimeMakingHoles(const Contender<Interface>& contender, std::size_t count) {
    constexpr std::size_t kLarger = 100;
    const std::unique_ptr<Interface> allocator = contender.make();
    const Holes<Interface> holes(*allocator, contender.streams, count);
    tools::CallTimes times = holes.GetAllocationTimes();
    tools::BlockTable<Interface> larger(*allocator, contender.streams, kLarger);
    for (std::size_t slot = 0; slot < kLarger; ++slot) {
        times.Time([&] { larger.Allocate(slot, 64 * kKiB); });
    }
    holes.Verify(larger.ListLive());
    return {times.GetMean(),
            {{"slowest_ns", times.GetSlowest() * 1e9}, {"holes", holes.GetCount()}}};
}

struct ManagerCall {
    const char* name;
    void (*run)(MemoryManager&);
};

/// The first call may have work to do that later ones do not, so it is timed apart.
Result TimeCallAmongHoles(IBackend& backend, const ManagerCall& call, std::size_t count) {
    tools::PoolAllocator pool(backend);
    const Holes<tools::Allocator> holes(pool, backend, count);
    const auto run = [&] { call.run(pool.GetManager()); };
    const double first = tools::TimeOnce(run);
    const double later =
        first > kDuration ? tools::TimeOnce(run) : tools::TimeSteps(kDuration, run);
    holes.Verify();
    return {later, {{"first_ns", first * 1e9}, {"holes", holes.GetCount()}}};
}

/// One thread churns 1,000 blocks, while another grows the pool by 256 MiB and trims it, again and
/// again. The time is the mean for an allocation of the first.
template <typename Interface>
Result TimeBesideTrimming(const Contender<Interface>& contender, std::size_t hole_count) {
    constexpr std::size_t kLive = 1'000;
    constexpr int kLeastTrims = 5;
    const std::unique_ptr<Interface> allocator = contender.make();
    const Holes<Interface> holes(*allocator, contender.streams, hole_count);
    tools::Churner<Interface> churner(*allocator, contender.streams, {kLive});
    for (std::size_t i = 0; i < 4 * kLive; ++i) churner.Step();
    tools::BlockTable<Interface> bulk(*allocator, contender.streams, 0);

    std::future<int> trims = std::async(std::launch::async, [&] {
        const DeviceGuard current(contender.streams.backend);
        int count = 0;
        for (const tools::Deadline end(2 * kDuration); count < kLeastTrims || !end.HasPassed();) {
            bulk.AllocateAndFree(256 * kMiB);
            bulk.Synchronize();
            allocator->Trim();
            ++count;
        }
        return count;
    });
    tools::CallTimes times;
    while (trims.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
        for (int i = 0; i < 100; ++i) {
            const std::size_t slot = churner.FreeOne();
            times.Time([&] { churner.Refill(slot); });
        }
    }
    const int trim_count = trims.get();
    holes.Verify(churner.GetTable().ListLive());
    return {times.GetMean(), {{"slowest_ns", times.GetSlowest() * 1e9}, {"trims", trim_count}}};
}

}  // namespace

void RegisterManyHoles(const std::shared_ptr<IBackend>& backend, const Contenders& contenders) {
    if (!backend->IsDivisible(MemoryType::Device)) return;
    if (backend->GetDeviceInfo().total_memory < 2 * kGiB) return;
    const std::vector<ManagerCall> calls = {
        {"GetAvailableMemory",
         [](MemoryManager& memory) { static_cast<void>(memory.GetAvailableMemory()); }},
        {"GetSnapshot", [](MemoryManager& memory) { static_cast<void>(memory.GetSnapshot()); }},
        {"Trim", [](MemoryManager& memory) { memory.Trim(); }}};
    for (const std::size_t count : {5'000U, 500'000U}) {
        const std::string name = "holes/" + std::to_string(count) + "/";
        for (const ManagerCall& call : calls) {
            Register(backend, name + call.name + "/DrvGPU",
                     [=] { return TimeCallAmongHoles(*backend, call, count); });
        }
        contenders.ForEachAtScale([&](const auto& one) {
            Register(backend, name + "allocate/" + one.name,
                     [=] { return TimeMakingHoles(one, count); });
        });
    }
    for (const std::size_t count : {0U, 50'000U}) {
        contenders.ForEachAtScale([&](const auto& one) {
            Register(backend, "trimming/" + std::to_string(count) + "-holes/" + one.name,
                     [=] { return TimeBesideTrimming(one, count); });
        });
    }
}

}  // namespace drv_gpu_lib::benchmarks
