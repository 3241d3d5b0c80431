// ManagerState: what it says about itself.

#include <algorithm>

#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/memory/manager_state.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/memory/block_checker.hpp"
#include "src/memory/block_log.hpp"

namespace drv_gpu_lib::detail {
namespace {

UsageStatistics ToStatistics(const Usage& usage) noexcept {
    return {usage.live_bytes, usage.live_count, usage.peak_bytes, usage.total_bytes,
            usage.total_count};
}

}  // namespace

UsageLedger::Totals ManagerState::GetTotals() {
    RequireRunningProcess();
    ReleaseFinished();
    return (checker_ ? checker_->GetLedger() : pools_->GetLedger()).Settle();
}

Usage ManagerState::GetUsage() {
    return GetTotals().all;
}

MemoryStatistics ManagerState::GetSnapshot() {
    const UsageLedger::Totals totals = GetTotals();
    MemoryStatistics statistics;
    statistics.device = backend_->Describe();
    PoolStatistics& total = statistics.total;
    static_cast<UsageStatistics&>(total) = ToStatistics(totals.all);
    total.reserved_bytes = pools_->GetReserved().Get();
    total.peak_reserved_bytes = pools_->GetReserved().GetPeak();
    for (const MemoryType type : kMemoryTypes) {
        TypePool& pool = GetPool(type);
        const IdleMemory idle = pool.MeasureIdle();
        const Usage& usage = totals.by_type[IndexOf(type)];
        const std::size_t misses = pool.GetMisses() - misses_at_reset_[type];
        const PoolStatistics& own =
            statistics.types[type] = {ToStatistics(usage),
                                      pool.GetBudget().GetReserved().Get(),
                                      pool.GetBudget().GetReserved().GetPeak(),
                                      pool.GetBudget().GetLimit(),
                                      idle.free_bytes,
                                      idle.largest_block,
                                      idle.pending_bytes,
                                      usage.total_count - std::min(misses, usage.total_count)};
        total.free_bytes += own.free_bytes;
        total.largest_free_block = std::max(total.largest_free_block, own.largest_free_block);
        total.pending_bytes += own.pending_bytes;
        total.cache_hits += own.cache_hits;
    }
    statistics.tags = log_->GetTags();
    const TransferStatistics copied = GetTransferStatistics(*backend_);
    for (const Route route : kRoutes) statistics.copies.push_back({ToString(route), copied[route]});
    statistics.staging_bytes = copied.staging_bytes;
    return statistics;
}

void ManagerState::ResetStatistics() {
    RequireRunningProcess();
    pools_->GetLedger().Reset();
    if (checker_) checker_->GetLedger().Reset();
    pools_->GetReserved().ResetPeak();
    for (const MemoryType type : kMemoryTypes) {
        GetPool(type).GetBudget().GetReserved().ResetPeak();
        misses_at_reset_[type] = GetPool(type).GetMisses();
    }
    log_->Reset();
}

std::string ManagerState::DescribeLargest(std::size_t most, bool leaks) {
    std::vector<BlockFacts> largest;
    std::size_t count = 0;
    std::size_t bytes = 0;
    const auto consider = [&](const BlockFacts& block) {
        if (leaks && block.owner != BlockState::Raw) return;
        ++count;
        bytes += block.size;
        const auto smaller =
            std::find_if(largest.begin(), largest.end(),
                         [&](const BlockFacts& other) { return other.size < block.size; });
        largest.insert(smaller, block);
        if (largest.size() > most) largest.pop_back();
    };
    if (checker_) {
        for (const BlockFacts& block : checker_->ListLive()) consider(block);
    } else {
        for (const MemoryType type : kMemoryTypes) {
            GetPool(type).ForEachLive([&](const void* pointer, std::size_t size, BlockState owner) {
                consider({pointer, size, type, owner, {}});
            });
        }
    }
    std::string text;
    for (BlockFacts& block : largest) {
        block.tag = log_->FindTag(block.pointer);
        text += (text.empty() ? "" : "; ") + block.Describe();
    }
    if (!leaks || count == 0) return text;
    return std::to_string(count) + (count == 1 ? " allocation (" : " allocations (") +
           FormatBytes(bytes) + ") not freed when the MemoryManager went: " + text +
           (count > most ? "; and smaller ones" : "");
}

std::string ManagerState::DescribeShortage(std::size_t size, MemoryType type,
                                           const std::string& reason) {
    const MemoryStatistics statistics = GetSnapshot();
    const PoolStatistics& pool = statistics.types[type];
    std::optional<std::size_t> free;
    Succeeds([&] { free = backend_->GetFreeMemory(); });
    std::string text = "out of memory: cannot allocate " + FormatBytes(size) + " (" +
                       std::to_string(size) + " bytes) of " + ToString(type) + " memory on " +
                       statistics.device + ": " + reason + ". Live " +
                       FormatBytes(pool.live_bytes) + ", reserved " +
                       FormatBytes(pool.reserved_bytes) + ", largest free block " +
                       FormatBytes(pool.largest_free_block) + ", budget " +
                       (pool.budget == kUnlimited ? "unlimited" : FormatBytes(pool.budget)) +
                       ", free on the device " + (free ? FormatBytes(*free) : "unknown") + ".";

    constexpr std::size_t kHolders = 3;
    std::string holders;
    for (std::size_t i = 0; i < std::min(kHolders, statistics.tags.size()); ++i) {
        const TagStatistics& tag = statistics.tags[i];
        if (tag.live_bytes == 0) break;
        holders += (i == 0 ? " Largest holders: '" : ", '") + MakePrintable(tag.tag, 60) + "' " +
                   FormatBytes(tag.live_bytes);
    }
    if (!holders.empty()) text += holders + ".";
    const std::string blocks = DescribeLargest(kHolders, /*leaks=*/false);
    return blocks.empty() ? text : text + " Largest blocks: " + blocks + ".";
}

}  // namespace drv_gpu_lib::detail
