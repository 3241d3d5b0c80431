// ManagerState: its beginning and end, budgets and trimming.

#include <algorithm>
#include <utility>

#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/system.hpp"
#include "DrvGPU/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"
#include "src/memory/block_log.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Some drivers promise more device memory than there is, and fail only when it is used.
std::size_t Limit(const IBackend& backend, MemoryType type, std::size_t budget) noexcept {
    return type == MemoryType::Device
               ? std::min(budget, OrUnlimited(backend.GetDeviceInfo().total_memory))
               : budget;
}

std::shared_ptr<PoolSet> MakePools(IBackend& backend, const MemoryOptions& options) {
    PoolSet::Options by_type;
    for (const MemoryType type : kMemoryTypes) {
        by_type[IndexOf(type)] = {Limit(backend, type, options.budget[type].value_or(kUnlimited)),
                                  options.max_pending, options.pooling.value_or(true),
                                  options.virtual_memory};
    }
    return std::make_shared<PoolSet>(backend, by_type);
}

std::size_t ReleaseAbove(TypePool& pool, std::size_t keep) {
    if (keep == 0) return pool.Release(kUnlimited);
    const IdleMemory idle = pool.MeasureIdle();
    const std::size_t bytes = idle.free_bytes + idle.pending_bytes;
    return pool.Release(bytes - std::min(bytes, keep));
}

}  // namespace

ManagerState::ManagerState(IBackend* backend, MemoryOptions options)
    : backend_(KeepAlive(backend)),
      default_stream_(BackendStreams::Default(*backend_)),
      options_(CompleteOptions(std::move(options), backend_->GetDeviceInfo())),
      on_out_of_memory_(
          std::make_shared<ShortageCallback>(std::exchange(options_.on_out_of_memory, nullptr))),
      pools_(MakePools(*backend_, options_)),
      log_(std::make_unique<BlockLog>(options_.trace_path.value_or(""), inspected_)) {
    if (options_.checking == true) checker_ = std::make_unique<BlockChecker>(*backend_, *pools_);
    if (checker_ || log_->IsTracing()) ++inspected_;
    // One setting of the environment may meet several backends, so it is a wish where it cannot be.
    if (GetPool(MemoryType::Device).Carves())
        Reserve(options_.reserve.value_or(0), MemoryType::Device);
}

ManagerState::~ManagerState() {
    if (IsProcessHalted()) return;
    if (checker_) Attempt("~MemoryManager", [&] { checker_->Flush(); });
    checker_.reset();
    FenceSet fences;
    bool finished = false;
    // Unmapping pages does not wait for the kernels that use them.
    const bool waited = Succeeds([&] {
        for (TypePool* const pool : pools_->GetAll())
            pool->CollectFences(fences, /*live_too=*/true);
        finished = fences.Wait();
    });
    // Each block that a graph still has comes with a share of the pools.
    const auto in_graphs = static_cast<std::size_t>(pools_.use_count() - 1);
    const bool leaked = pools_->GetLedger().Settle().all.live_count > in_graphs;
    if (!waited || leaked) Succeeds([&] { backend_->Synchronize(); });
    if (in_graphs != 0) Shrink();
    if (!finished) ReleaseAfter(std::move(fences), std::move(pools_));
}

void ManagerState::Abandon() noexcept {
    if (IsProcessHalted()) return;
    std::shared_ptr<ShortageCallback> callback;
    std::unique_lock lock(callback_lock_);
    callback.swap(on_out_of_memory_);
    lock.unlock();
    callback.reset();  // It may hold buffers, which hold this.
    ReleaseFinished();
    Succeeds([&] {
        if (checker_) Check();
    });
    Succeeds([&] {
        const std::string leaks = DescribeLargest(8, /*leaks=*/true);
        if (!leaks.empty()) ReportError("leak", leaks);
    });
    if (weak_from_this().use_count() == 1) return;
    shrinking_ = true;
    Shrink();
}

void ManagerState::Shrink() noexcept {
    freed_since_shrink_ = 0;
    Succeeds([&] {
        for (TypePool* const pool : pools_->GetAll()) {
            pool->Reclaim(/*wait=*/false);
            pool->Release(kUnlimited);
        }
    });
}

TypePool& ManagerState::GetPool(MemoryType type) {
    RequireRunningProcess();
    if (IndexOf(type) >= kMemoryTypes.size()) throw InvalidArgument("there is no such MemoryType");
    return (*pools_)[type];
}

std::size_t ManagerState::GetBudget(MemoryType type) {
    return GetPool(type).GetBudget().GetLimit();
}

void ManagerState::SetBudget(MemoryType type, std::size_t bytes) {
    TypePool& pool = GetPool(type);
    pool.GetBudget().SetLimit(Limit(*backend_, type, bytes));
    if (pool.GetBudget().GetReserved().Get() <= bytes) return;
    if (checker_) checker_->Flush();
    pool.Reclaim(/*wait=*/true);
    const std::size_t reserved = pool.GetBudget().GetReserved().Get();
    pool.Release(reserved - std::min(reserved, bytes));
}

std::size_t ManagerState::GetAvailable(MemoryType type) {
    TypePool& pool = GetPool(type);
    const DeviceInfo& device = backend_->GetDeviceInfo();
    if (type != MemoryType::Host && !device.Supports(type)) return 0;
    ReleaseFinished();
    const std::size_t reserved = pool.GetBudget().GetReserved().Get();
    const bool on_host = type == MemoryType::Host || type == MemoryType::Shared;
    const std::size_t total = on_host ? GetHostMemory() : OrUnlimited(device.total_memory);
    const std::size_t free = (on_host ? GetFreeHostMemory() : backend_->GetFreeMemory())
                                 .value_or(total - std::min(total, reserved));
    const IdleMemory idle = pool.MeasureIdle();
    const std::size_t quarantined = checker_ ? checker_->GetQuarantined(type) : 0;
    const std::size_t reusable =
        std::min(reserved, idle.free_bytes + idle.pending_bytes + quarantined);
    const std::size_t limit = pool.GetBudget().GetLimit();
    return std::min(SaturatingAdd(free, reusable), limit - std::min(limit, reserved - reusable));
}

void ManagerState::Reserve(std::size_t bytes, MemoryType type) {
    TypePool& pool = GetPool(type);
    backend_->CheckRequest({bytes, type});
    if (bytes == 0) return;
    if (!pool.Carves()) {
        throw Unsupported(std::string(ToString(type)) + " memory on " + backend_->Describe() +
                          " is not carved from larger blocks, so it cannot be reserved ahead");
    }
    try {
        pool.Reclaim(/*wait=*/false);
        if (pool.MeasureIdle().largest_block >= bytes) return;
        if (bytes > pool.GetBudget().GetRoom() && bytes <= GetBudget(type)) Trim(type, 0);
        pool.Reserve(bytes, GetZone(bytes));
    } catch (const OutOfMemory& error) {
        throw OutOfMemory(DescribeShortage(bytes, type, error.what()));
    }
    // Small blocks have addresses of their own. They get a little too, if there is room.
    if (GetZone(bytes) == Zone::Small) return;
    Succeeds([&] { pool.Reserve(std::clamp(bytes / 64, 2 * kMiB, 64 * kMiB), Zone::Small); });
}

std::size_t ManagerState::Trim(MemoryType type, std::size_t keep) {
    TypePool& pool = GetPool(type);
    ReleaseFinished();
    if (checker_) checker_->Flush();
    pool.Reclaim(/*wait=*/true);
    return ReleaseAbove(pool, keep);
}

void ManagerState::Synchronize() {
    backend_->Synchronize();
    for (const MemoryType type : kMemoryTypes) {
        TypePool& pool = GetPool(type);
        const std::size_t threshold = options_.release_threshold[type].value_or(kUnlimited);
        if (pool.GetBudget().GetReserved().Get() <= threshold) {
            pool.Release(0);  // dedicated blocks that were waiting for their streams
            continue;
        }
        pool.Reclaim(/*wait=*/false);
        ReleaseAbove(pool, threshold);
    }
}

bool ManagerState::Owns(const void* pointer) {
    RequireRunningProcess();
    if (checker_) return checker_->IsLive(pointer);
    const auto& pools = pools_->GetAll();
    return std::any_of(pools.begin(), pools.end(),
                       [&](TypePool* pool) { return pool->IsLive(pointer); });
}

std::size_t ManagerState::Check() {
    if (!checker_) return 0;
    backend_->Synchronize();
    return checker_->CheckAll();
}

}  // namespace drv_gpu_lib::detail
