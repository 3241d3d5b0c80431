// ManagerState: the calls of a MemoryPool.

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"
#include "src/system/profiler.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Opens or closes the inline path after a change that may have thrown.
struct UpdateFront {
    void operator()(PoolGroup* group) const noexcept { group->UpdateFront(); }
};

/// A graph may be running on any stream, so a pool's users are not known. The copies that other
/// devices run are among the pending releases.
void AwaitUsers(DeviceContext& device) {
    device.Synchronize();
    device.AwaitUnpooledFrees();
}

}  // namespace

void ManagerState::Suspend(PoolFront& front, SuspendMode mode) {
    RequireRunningProcess();
    const std::unique_ptr<PoolGroup, UpdateFront> group(&ToGroup(front));
    Residence& residence = group->GetResidence();
    device_.ReleaseFinished();
    if (!residence.NeedsSuspend(mode)) return;
    AwaitUsers(device_);
    if (checker_) {
        checker_->CheckAll();
        checker_->Flush();
    }
    WithRoom({(*group)[MemoryType::Device].GetReserved().Get(), MemoryType::Shared},
             [&] { residence.Suspend(mode); });
}

void ManagerState::Resume(PoolFront& front) {
    RequireRunningProcess();
    const std::unique_ptr<PoolGroup, UpdateFront> group(&ToGroup(front));
    Residence& residence = group->GetResidence();
    if (residence.GetMode() == SuspendMode::OnHost) AwaitUsers(device_);
    device_.ReleaseFinished();
    WithRoom({residence.GetSuspendedBytes(), MemoryType::Device}, [&] { residence.Resume(); });
}

std::optional<SuspendMode> ManagerState::GetSuspendMode(PoolFront& front) noexcept {
    return ToGroup(front).GetResidence().GetMode();
}

std::size_t ManagerState::TrimPool(PoolFront& front, std::size_t keep) {
    RequireRunningProcess();
    const ProfilerRange trimming("trim");
    device_.ReleaseFinished();
    if (checker_) checker_->Flush();
    std::size_t released = 0;
    for (const MemoryType type : kMemoryTypes) {
        ToGroup(front)[type].Reclaim(Patience::ForDevice);
        released += ToGroup(front).ReleaseAbove(type, keep);
    }
    return released;
}

bool ManagerState::IsInPool(PoolFront& front, const void* pointer) {
    RequireRunningProcess();
    PoolGroup* const group = &ToGroup(front);
    if (!checker_) return group->IsLive(pointer);
    return checker_->FindGroup(pointer) == group || pools_->FindOwnBlock(pointer) == group;
}

}  // namespace drv_gpu_lib::detail
