// ManagerState: what it says about itself.

#include <algorithm>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/diagnostics/escape.hpp"
#include "src/memory/block_checker.hpp"
#include "src/order/neighbours.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr std::size_t kMostNamed = 3;

UsageStatistics ToStatistics(const Usage& usage) noexcept {
    return {usage.live_bytes, usage.live_count, usage.peak_bytes, usage.total_bytes,
            usage.total_count};
}

/// " Largest holders: 'weights' 2 GiB, ...", or nothing.
std::string DescribeTags(const std::vector<TagStatistics>& tags) {
    std::string text;
    for (std::size_t i = 0; i < std::min(kMostNamed, tags.size()) && tags[i].live_bytes != 0; ++i) {
        text += (i == 0 ? " Largest holders: " : ", ") + QuoteForMessage(tags[i].tag, 60) + ' ' +
                FormatBytes(tags[i].live_bytes);
    }
    return text.empty() ? text : text + '.';
}

}  // namespace

UsageLedger& ManagerState::GetLedger() {
    RequireRunningProcess();
    device_.ReleaseFinished();
    return pools_->GetLedger();
}

PrivatePoolStatistics ManagerState::DescribePool(PoolGroup& group) {
    auto [name, usage] = pools_->GetLedger().GetPool(group.GetTally());
    PrivatePoolStatistics pool{ToStatistics(usage), std::move(name)};
    for (const MemoryType type : kMemoryTypes) {
        (type == MemoryType::Device ? pool.reserved_bytes : pool.host_bytes) +=
            group[type].GetReserved().Get();
    }
    pool.peak_reserved_bytes = group[MemoryType::Device].GetReserved().GetPeak();
    pool.suspended_bytes = group.GetResidence().GetSuspendedBytes();
    pool.suspended = group.GetResidence().GetMode();
    return pool;
}

PrivatePoolStatistics ManagerState::GetPoolSnapshot(PoolFront& front) {
    RequireRunningProcess();
    Tidy();
    return DescribePool(ToGroup(front));
}

std::vector<Range> ManagerState::ListChunks() const {
    std::vector<Range> ranges;
    pools_->ForEachGroup([&](PoolGroup& group) {
        group[MemoryType::Device].ForEachChunk([&](const Chunk& chunk) {
            // The flag is set before a Suspend first lists the chunks, and so changes them.
            if (group.IsSuspended()) return;
            ranges.push_back({reinterpret_cast<std::uintptr_t>(chunk.allocation.block.pointer),
                              chunk.allocation.size, chunk.zone});
        });
    });
    return ranges;
}

Usage ManagerState::GetUsage(PoolFront& front) {
    PoolGroup* const group = FindPrivate(front);
    return GetLedger().GetTotals(group != nullptr ? &group->GetTally() : nullptr).all;
}

MemoryStatistics ManagerState::GetSnapshot(PoolFront& front) {
    PoolGroup* const only = FindPrivate(front);
    UsageLedger& ledger = GetLedger();
    Tidy();
    const UsageLedger::Totals totals =
        ledger.GetTotals(only != nullptr ? &only->GetTally() : nullptr);
    MemoryStatistics statistics;
    statistics.device = backend_->Describe();
    PoolStatistics& total = statistics.total;
    static_cast<UsageStatistics&>(total) = ToStatistics(totals.all);
    total.reserved_bytes = GetReservedBytes(front);
    if (only == nullptr) total.peak_reserved_bytes = pools_->GetReserved().GetPeak();
    for (const MemoryType type : kMemoryTypes) {
        Budget& budget = pools_->GetBudget(type);
        const Gauge& reserved =
            only != nullptr ? (*only)[type].GetReserved() : budget.GetReserved();
        const IdleMemory idle = only != nullptr ? only->MeasureIdle(type, /*largest_too=*/true)
                                                : pools_->MeasureIdle(type, /*largest_too=*/true);
        const Usage& usage = totals.by_type[IndexOf(type)];
        const std::size_t misses = only != nullptr
                                       ? only->CountMisses(type)
                                       : pools_->CountMisses(type) - misses_at_reset_[type];
        const PoolStatistics& own = statistics.types[type] = {
            ToStatistics(usage), reserved.Get(),
            reserved.GetPeak(),  budget.GetLimit(),
            idle.free_bytes,     idle.largest_block,
            idle.pending_bytes,  usage.total_count - std::min(misses, usage.total_count),
            idle.graph_bytes};
        total.free_bytes += own.free_bytes;
        total.largest_free_block = std::max(total.largest_free_block, own.largest_free_block);
        total.pending_bytes += own.pending_bytes;
        total.cache_hits += own.cache_hits;
        total.graph_bytes += own.graph_bytes;
        if (only != nullptr) total.peak_reserved_bytes += own.peak_reserved_bytes;
    }
    if (only != nullptr) {
        statistics.pools.push_back(DescribePool(*only));
        return statistics;
    }
    pools_->ForEachGroup([&](PoolGroup& group) {
        if (&group != &pools_->GetMain()) statistics.pools.push_back(DescribePool(group));
    });
    for (UsageLedger::Tag& tag : ledger.GetTags())
        statistics.tags.push_back({ToStatistics(tag.usage), std::move(tag.name), tag.copied});
    std::stable_sort(statistics.tags.begin(), statistics.tags.end(),
                     [](const auto& a, const auto& b) { return a.live_bytes > b.live_bytes; });
    const TransferStatistics copied = GetTransferStatistics(*backend_);
    for (const Route route : kRoutes) statistics.copies.push_back({ToString(route), copied[route]});
    statistics.staging_bytes = copied.staging_bytes;
    return statistics;
}

void ManagerState::ResetStatistics(PoolFront& front) {
    RequireRunningProcess();
    const auto reset_group = [](PoolGroup& group) {
        for (const MemoryType type : kMemoryTypes) group[type].GetReserved().ResetPeak();
        group.ResetMisses();
    };
    if (PoolGroup* const group = FindPrivate(front)) {
        pools_->GetLedger().ResetPool(group->GetTally());
        reset_group(*group);
        return;
    }
    pools_->GetLedger().Reset();
    pools_->ForEachGroup(reset_group);
    pools_->GetReserved().ResetPeak();
    for (const MemoryType type : kMemoryTypes) {
        pools_->GetBudget(type).GetReserved().ResetPeak();
        misses_at_reset_[type] = pools_->CountMisses(type);
    }
}

std::shared_ptr<std::atomic<std::size_t>> ManagerState::GetCopyCounter(const std::string& tag) {
    return pools_->GetLedger().GetCopyCounter(tag);
}

std::string ManagerState::DescribeLargest(std::size_t most, bool leaks) {
    std::vector<BlockFacts> largest;
    std::size_t count = 0;
    std::size_t bytes = 0;
    const auto consider = [&](const LiveBlock& block) {
        if (leaks && block.owner != BlockState::Raw) return;
        ++count;
        bytes += block.size;
        const auto smaller =
            std::find_if(largest.begin(), largest.end(),
                         [&](const BlockFacts& other) { return other.size < block.size; });
        if (smaller == largest.end() && largest.size() == most) return;
        largest.insert(
            smaller, {block.pointer, block.size, block.type, block.owner, std::string(block.tag)});
        if (largest.size() > most) largest.pop_back();
    };
    if (checker_) checker_->ForEachLive(consider);
    pools_->ForEachPool([&](TypePool& pool) {
        checker_ ? pool.GetOwnBlocks().ForEachLive(consider) : pool.ForEachLive(consider);
    });
    std::string text;
    for (const BlockFacts& block : largest) text += (text.empty() ? "" : "; ") + block.Describe();
    if (!leaks || count == 0) return text;
    return std::to_string(count) + (count == 1 ? " allocation (" : " allocations (") +
           FormatBytes(bytes) + ") not freed when the MemoryManager went: " + text +
           (count > most ? "; and smaller ones" : "");
}

std::string ManagerState::DescribeShortage(std::size_t size, MemoryType type,
                                           const std::string& reason) {
    // The program may well end here.
    if (trace_ != nullptr) trace_->Flush();
    const MemoryStatistics statistics = GetSnapshot(GetMain());
    const PoolStatistics& pool = statistics.types[type];
    std::optional<std::size_t> free;  // If the driver cannot say, neither does the message.
    Succeeds([&] { free = backend_->GetFreeMemory(); });
    std::string text = "out of memory: cannot allocate " + FormatBytes(size) + " (" +
                       std::to_string(size) + " bytes) of " + ToString(type) + " memory on " +
                       statistics.device + ": " + reason + ". Live " +
                       FormatBytes(pool.live_bytes) + ", reserved " +
                       FormatBytes(pool.reserved_bytes) + ", largest free block " +
                       FormatBytes(pool.largest_free_block) + ", budget " +
                       (pool.budget == kUnlimited ? "unlimited" : FormatBytes(pool.budget)) +
                       ", free on the device " + (free ? FormatBytes(*free) : "unknown") + ".";
    if (pool.graph_bytes != 0) text += " Graphs keep " + FormatBytes(pool.graph_bytes) + " more.";
    text += DescribeTags(statistics.tags);
    const std::string blocks = DescribeLargest(kMostNamed, /*leaks=*/false);
    if (!blocks.empty()) text += " Largest blocks: " + blocks + ".";
    return text + Neighbours(*backend_, this).Describe();
}

std::string ManagerState::DescribeHolding() {
    const MemoryStatistics statistics = GetSnapshot(GetMain());
    if (statistics.total.reserved_bytes == 0) return {};
    return "manager on " + statistics.device + " holds " +
           FormatBytes(statistics.total.reserved_bytes) + ", of which " +
           FormatBytes(statistics.total.live_bytes) + " is live." + DescribeTags(statistics.tags);
}

}  // namespace drv_gpu_lib::detail
