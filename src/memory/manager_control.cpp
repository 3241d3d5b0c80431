// ManagerState: its beginning and end, budgets and trimming.

#include <algorithm>
#include <utility>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/diagnostics/trace_writer.hpp"
#include "src/memory/block_checker.hpp"
#include "src/memory/options.hpp"
#include "src/order/copy_log.hpp"
#include "src/order/neighbours.hpp"
#include "src/system/profiler.hpp"
#include "src/system/records.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Some drivers promise more device memory than there is, and fail only when it is used.
std::size_t Limit(const IBackend& backend, MemoryType type, std::size_t budget) noexcept {
    return type == MemoryType::Device
               ? std::min(budget, OrUnlimited(backend.GetDeviceInfo().total_memory))
               : budget;
}

PoolOptions GetPoolOptions(const IBackend& backend, const MemoryOptions& options) {
    PoolOptions by_type;
    for (const MemoryType type : kMemoryTypes) {
        by_type[IndexOf(type)] = {Limit(backend, type, options.budget[type].value_or(kUnlimited)),
                                  options.max_pending, options.pooling.value_or(true),
                                  options.virtual_memory, options.pinned_in_children};
    }
    return by_type;
}

}  // namespace

std::shared_ptr<ManagerState> ManagerState::Create(IBackend* backend, MemoryOptions options) {
    auto state = MakeForkSafe<ManagerState>(backend, std::move(options));
    Neighbours::Register(*backend, state);
    ++state->device_.GetManagerCount();
    return state;
}

ManagerState::ManagerState(IBackend* backend, MemoryOptions options)
    : backend_(KeepAlive(backend)),
      device_(DeviceContext::Of(*backend_)),
      options_(CompleteOptions(std::move(options), backend_->GetDeviceInfo())),
      on_out_of_memory_(
          std::make_shared<ShortageCallback>(std::exchange(options_.on_out_of_memory, nullptr))),
      trace_(options_.trace_path.value_or("").empty()
                 ? nullptr
                 : OpenTrace(options_.trace_path.value_or(""))),
      pools_(MakeForkSafe<PoolSet>(device_, *this, GetPoolOptions(*backend_, options_),
                                   trace_.get(), options_.checking == true)) {
    if (trace_ != nullptr) copy_tracing_ = device_.OpenCopyLog().Attach(*trace_);
    if (options_.checking == true) checker_ = std::make_unique<BlockChecker>(device_, *pools_);
    // One setting of the environment may meet several backends, so it is a wish where it cannot be.
    if (pools_->GetMain()[MemoryType::Device].Carves())
        Reserve(GetMain(), options_.reserve.value_or(0), MemoryType::Device);
}

ManagerState::~ManagerState() {
    if (trace_ != nullptr) trace_->Flush();
    if (IsProcessHalted()) return;
    Neighbours::Unregister(*this);
    if (checker_) Attempt("~MemoryManager", [&] { checker_->Flush(); });
    checker_.reset();
    FenceSet fences;
    bool finished = false;
    // Unmapping pages does not wait for the kernels that use them.
    const bool waited = Succeeds([&] {
        pools_->ForEachPool([&](TypePool& pool) { pool.CollectFences(fences, /*live_too=*/true); });
        finished = device_.Await(fences);
    });
    // Each block that a graph still has comes with a share of the pools.
    const auto shares = static_cast<std::size_t>(pools_.use_count() - 1);
    const bool leaked =
        pools_->GetLedger().GetTotals().all.live_count + pools_->CountGraphHolds() > shares;
    if (!waited || leaked || shares != 0) device_.FenceDeviceOrGiveUp();
    if (shares != 0 || !finished) Shrink();
    if (!finished) device_.ReleaseAfter(std::move(fences), std::move(pools_));
    FreeSpareRecords();
}

PoolFront& ManagerState::GetMain() const noexcept {
    return pools_->GetMain();
}

PoolFront& ManagerState::OpenPool(std::string name, bool graphs_share_memory) {
    RequireRunningProcess();
    PoolFront& front = pools_->OpenGroup(std::move(name), graphs_share_memory);
    ToGroup(front).ResetMisses();
    ++owners_;
    return front;
}

void ManagerState::Close(PoolFront& front) noexcept {
    if (IsForkedChild()) return;
    if (!IsProcessHalted() && &front == &GetMain()) {
        std::shared_ptr<ShortageCallback> callback;  // It may hold buffers, which hold this.
        const std::lock_guard lock(callback_lock_);
        callback.swap(on_out_of_memory_);
    } else if (!IsProcessHalted()) {
        if (checker_) Attempt("~MemoryPool", [&] { checker_->Flush(); });
        pools_->CloseGroup(ToGroup(front));
    }
    if (--owners_ == 0) Abandon();
}

void ManagerState::Abandon() noexcept {
    abandoned_ = true;
    --device_.GetManagerCount();
    const std::shared_ptr<ManagerState> self = weak_from_this().lock();
    pools_->ForEachLane([&](Lane& lane) { lane.KeepWhilePinned(self); });
    if (IsProcessHalted()) return;

    Neighbours::Unregister(*this);
    device_.ReleaseFinished();
    // These two only report. After a device fault, or with no host memory, they cannot.
    Succeeds([&] { Check(); });
    Succeeds([&] {
        const std::string leaks = DescribeLargest(8, /*leaks=*/true);
        if (!leaks.empty()) ReportError("leak", leaks);
    });
    if (trace_ != nullptr) trace_->Flush();
    if (self.use_count() == 2) return;  // the manager's reference, and this one
    shrinking_ = true;
    Shrink();
    // A neighbour could now be the one to destroy this, so the backend must be one that we own.
    // With no host memory to list it in, it only misses their requests.
    if (backend_.use_count() != 0) Succeeds([&] { Neighbours::Register(*backend_, self); });
}

void ManagerState::Shrink() noexcept {
    freed_since_shrink_ = 0;
    // What cannot go now goes with the last buffer.
    Succeeds([&] {
        pools_->GetMain().FenceIfAnyWaits();
        pools_->ReleaseIdle(Patience::None);
    });
}

void ManagerState::ReleaseIdle(bool wait) {
    device_.ReleaseFinished();
    if (checker_) checker_->Flush();
    pools_->ReleaseIdle(wait ? Patience::ForDevice : Patience::None);
    if (!wait) return;
    device_.ReleaseStaging();
    device_.AwaitUnpooledFrees();
}

PoolGroup* ManagerState::FindPrivate(PoolFront& front) const noexcept {
    return &front == &GetMain() ? nullptr : &ToGroup(front);
}

std::size_t ManagerState::GetReservedBytes(PoolFront& front) const noexcept {
    PoolGroup* const group = FindPrivate(front);
    if (group == nullptr) return pools_->GetReserved().Get();
    std::size_t bytes = 0;
    for (const MemoryType type : kMemoryTypes) bytes += (*group)[type].GetReserved().Get();
    return bytes;
}

std::size_t ManagerState::GetReservedBytes(MemoryType type) const noexcept {
    return pools_->GetBudget(type).GetReserved().Get();
}

void ManagerState::Tidy() noexcept {
    device_.ReleaseFinished();
    pools_->Tidy();
    pools_->TidyClosed();
}

MemoryType ManagerState::CheckType(MemoryType type) {
    RequireRunningProcess();
    if (IndexOf(type) >= kMemoryTypes.size()) throw InvalidArgument("there is no such MemoryType");
    return type;
}

std::size_t ManagerState::GetBudget(MemoryType type) {
    return pools_->GetBudget(CheckType(type)).GetLimit();
}

void ManagerState::SetBudget(MemoryType type, std::size_t bytes) {
    Budget& budget = pools_->GetBudget(CheckType(type));
    budget.SetLimit(Limit(*backend_, type, bytes));
    if (budget.GetReserved().Get() <= bytes) return;
    if (checker_) checker_->Flush();
    pools_->Reclaim(type, Patience::ForDevice);
    const std::size_t reserved = budget.GetReserved().Get();
    pools_->Release(type, reserved - std::min(reserved, bytes));
}

void ManagerState::WithinBudget(std::size_t bytes, const std::function<void()>& allocate) {
    const Budget::ThreadLimit limit(pools_->GetBudget(MemoryType::Device), bytes);
    allocate();
}

std::size_t ManagerState::GetIdleBytes() const {
    return pools_->MeasureIdle(MemoryType::Device, /*largest_too=*/false).GetExcess(0);
}

std::size_t ManagerState::GetAvailable(MemoryType type) {
    Budget& budget = pools_->GetBudget(CheckType(type));
    const DeviceInfo& device = backend_->GetDeviceInfo();
    if (type != MemoryType::Host && !device.Supports(type)) return 0;
    Tidy();
    const std::size_t reserved = budget.GetReserved().Get();
    const bool on_host = type == MemoryType::Host || type == MemoryType::Shared;
    const std::size_t total = on_host ? GetHostMemory() : OrUnlimited(device.total_memory);
    const std::size_t free = (on_host ? GetFreeHostMemory() : backend_->GetFreeMemory())
                                 .value_or(total - std::min(total, reserved));
    const IdleMemory idle = pools_->MeasureIdle(type, /*largest_too=*/false);
    const std::size_t quarantined = checker_ ? checker_->GetQuarantined(type) : 0;
    const std::size_t reusable =
        std::min(reserved, idle.free_bytes + idle.pending_bytes + quarantined);
    const std::size_t limit = budget.GetLimit();
    const std::size_t claimed = budget.GetClaimed();
    const std::size_t taken = claimed - std::min(claimed, reusable);
    return std::min(SaturatingAdd(free, reusable), limit - std::min(limit, taken));
}

void ManagerState::Reserve(PoolFront& front, std::size_t bytes, MemoryType type) {
    TypePool& pool = ToGroup(front)[CheckType(type)];
    backend_->CheckRequest({bytes, type});
    if (bytes == 0) return;
    if (!pool.Carves()) {
        throw Unsupported(std::string(ToString(type)) + " memory on " + backend_->Describe() +
                          " is not carved from larger blocks, so it cannot be reserved ahead");
    }
    try {
        pool.Reclaim(Patience::None);
        if (pool.MeasureIdle(/*largest_too=*/true).largest_block >= bytes) {
            pool.KeepIdle(bytes);
            return;
        }
        if (bytes > pool.GetBudget().GetRoom() && bytes <= GetBudget(type))
            Trim(GetMain(), type, 0);
        pools_->Reserve(pool, bytes);
        pool.KeepIdle(bytes);
    } catch (const OutOfMemory& error) {
        throw OutOfMemory(DescribeShortage(bytes, type, error.what()));
    }
    // Small blocks have addresses of their own. They get a little too, if there is room.
    if (GetZone(bytes) == Zone::Small) return;
    Succeeds([&] { pool.Reserve(std::clamp(bytes / 64, 2 * kMiB, 64 * kMiB), Zone::Small); });
}

std::size_t ManagerState::ReleaseAbove(MemoryType type, std::size_t keep) {
    return pools_->Release(
        type,
        keep == 0 ? kUnlimited : pools_->MeasureIdle(type, /*largest_too=*/false).GetExcess(keep));
}

std::size_t ManagerState::Trim(PoolFront& front, MemoryType type, std::size_t keep) {
    static_cast<void>(CheckType(type));
    const ProfilerRange trimming("trim");
    device_.ReleaseFinished();
    if (checker_) checker_->Flush();
    if (PoolGroup* const group = FindPrivate(front)) {
        (*group)[type].ForgetPromise();
        (*group)[type].Reclaim(Patience::ForDevice);
        return group->ReleaseAbove(type, keep);
    }
    pools_->ForEachGroup([&](PoolGroup& group) { group[type].ForgetPromise(); });
    if (type == MemoryType::Device) pools_->GetRetention().Forget();
    pools_->Reclaim(type, Patience::ForDevice);
    FreeSpareRecords();
    const std::size_t released = ReleaseAbove(type, keep);
    pools_->TidyClosed();
    return released;
}

void ManagerState::Synchronize() {
    if (trace_ != nullptr) trace_->Flush();  // in case the wait never ends
    device_.Synchronize();
    if (trace_ != nullptr) trace_->Flush();
    for (const MemoryType type : kMemoryTypes) {
        const std::optional<std::size_t> chosen = options_.release_threshold[type];
        if (!chosen && type == MemoryType::Device) {
            pools_->Release(type, 0);
            pools_->ReleaseExcess();
        } else if (pools_->GetBudget(type).GetReserved().Get() <= chosen.value_or(kUnlimited)) {
            pools_->Release(type, 0);  // dedicated blocks that were waiting for their streams
        } else {
            const ProfilerRange trimming("trim");
            pools_->Reclaim(type, Patience::None);
            ReleaseAbove(type, chosen.value_or(kUnlimited));
        }
    }
    pools_->TidyClosed();
}

bool ManagerState::Owns(PoolFront& front, const void* pointer) {
    RequireRunningProcess();
    if (PoolGroup* const group = FindPrivate(front)) {
        if (!checker_) return group->IsLive(pointer);
        return checker_->FindGroup(pointer) == group || pools_->FindOwnBlock(pointer) == group;
    }
    if (checker_)
        return checker_->FindGroup(pointer) != nullptr || pools_->FindOwnBlock(pointer) != nullptr;
    bool owned = false;
    pools_->ForEachGroup([&](PoolGroup& group) { owned = owned || group.IsLive(pointer); });
    return owned;
}

std::size_t ManagerState::Check() {
    if (!checker_) return 0;
    device_.FenceDevice();
    return checker_->CheckAll();
}

}  // namespace drv_gpu_lib::detail
