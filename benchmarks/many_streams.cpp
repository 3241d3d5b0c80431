// Many streams: the cost of taking them in turn, and the memory that idle ones strand.

#include <deque>

#include "benchmarks/contenders.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

template <typename Interface>
using Tables = std::deque<tools::BlockTable<Interface>>;

template <typename Interface>
void VerifyTables(IBackend& backend, const Tables<Interface>& tables) {
    std::vector<tools::LiveBlock> live;
    for (const auto& table : tables) live = table.ListLive(std::move(live));
    tools::VerifyBlocks(backend, std::move(live));
}

/// One thread makes a pair of 64 KiB on each stream in turn.
template <typename Interface>
Result TimeStreamsInTurn(const Contender<Interface>& contender, std::size_t streams) {
    constexpr std::size_t kBytes = 64 * kKiB;
    constexpr int kWarmRounds = 20;
    const std::unique_ptr<Interface> allocator = contender.make();
    Tables<Interface> tables;
    while (tables.size() < streams) tables.emplace_back(*allocator, contender.streams, 1);
    const auto run_round = [&] {
        for (auto& table : tables) table.AllocateAndFree(kBytes);
    };
    for (int i = 0; i < kWarmRounds; ++i) run_round();
    const double seconds = tools::TimeSteps(kDuration, run_round);
    for (auto& table : tables) table.AllocateAll(kBytes);
    VerifyTables(contender.streams.backend, tables);
    return {seconds / static_cast<double>(streams)};
}

/// Each stream in turn allocates its blocks, keeps one in 16, is synchronised, and stays idle.
struct Stranding {
    std::size_t streams;
    std::size_t blocks_each;
    std::size_t block_bytes;
};

/// The time is the mean for an allocation.
template <typename Interface>
Result MeasureStranding(const Contender<Interface>& contender, const Stranding& shape) {
    constexpr std::size_t kKeptOneIn = 16;
    const std::unique_ptr<Interface> allocator = contender.make();
    Tables<Interface> tables;
    while (tables.size() < shape.streams) {
        tables.emplace_back(*allocator, contender.streams, shape.blocks_each);
    }
    tools::CallTimes times;
    for (auto& table : tables) {
        for (std::size_t slot = 0; slot < shape.blocks_each; ++slot) {
            times.Time([&] { table.Allocate(slot, shape.block_bytes); });
        }
        for (std::size_t slot = 0; slot < shape.blocks_each; ++slot) {
            if (slot % kKeptOneIn != 0) table.Free(slot);
        }
        table.Synchronize();
    }
    const auto reserved = static_cast<double>(allocator->GetPeakReserved());
    VerifyTables(contender.streams.backend, tables);
    return {times.GetMean(),
            {{"reserved_MiB", reserved / static_cast<double>(kMiB)},
             {"slowest_ns", times.GetSlowest() * 1e9}}};
}

}  // namespace

void RegisterManyStreams(const std::shared_ptr<IBackend>& backend, const Contenders& contenders) {
    if (!backend->IsDivisible(MemoryType::Device)) return;
    for (const std::size_t streams : {10U, 1'000U}) {
        contenders.ForEachAtScale([&](const auto& one) {
            Register(backend, "streams/" + std::to_string(streams) + "/" + one.name,
                     [=] { return TimeStreamsInTurn(one, streams); });
        });
    }
    for (const Stranding& shape : {Stranding{16, 4096, 64 * kKiB}, Stranding{1'000, 1, kKiB}}) {
        const std::size_t requested = shape.streams * shape.blocks_each * shape.block_bytes;
        if (2 * requested > backend->GetDeviceInfo().total_memory) continue;
        contenders.ForEachAtScale([&](const auto& one) {
            Register(backend, "stranding/" + std::to_string(shape.streams) + "/" + one.name,
                     [=] { return MeasureStranding(one, shape); });
        });
    }
}

}  // namespace drv_gpu_lib::benchmarks
