// ManagerState: the calls of a MemoryPool.

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Opens or closes the inline path after a change that may have thrown.
struct UpdateFront {
    void operator()(PoolGroup* group) const noexcept { group->UpdateFront(); }
};

/// Moves a pool's pages while nothing uses them. A graph may be running on any stream, so the users
/// are not known. The copies that other devices run are among the pending releases.
template <typename Move>
void MoveUnused(DeviceContext& device, PoolGroup& group, Move move) {
    const PoolGate::Closure closure(group.GetGate());
    if (group.GetResidence().IsReachable()) {
        device.FenceDevice();
        device.AwaitUnpooledFrees();
    } else {
        group.FenceIfAnyWaits();  // so that what was freed meanwhile does not come back
    }
    move();
}

}  // namespace

void ManagerState::Suspend(PoolFront& front, SuspendMode mode, const std::vector<Range>& spared) {
    RequireRunningProcess();
    const std::unique_ptr<PoolGroup, UpdateFront> group(&ToGroup(front));
    Residence& residence = group->GetResidence();
    device_.ReleaseFinished();
    if (!residence.NeedsSuspend(mode)) return;
    device_.Synchronize(/*by_fence=*/true);
    if (checker_) {
        checker_->CheckAll();
        checker_->Flush();
    }
    WithRoom({(*group)[MemoryType::Device].GetReserved().Get(), MemoryType::Shared},
             [&] { MoveUnused(device_, *group, [&] { residence.Suspend(mode, spared); }); });
}

void ManagerState::Suspend(PoolFront& front) {
    if (GetSuspendMode(front) == SuspendMode::Keep) return;
    try {
        Suspend(front, SuspendMode::OnHost);
    } catch (const Unsupported&) {
        Suspend(front, SuspendMode::Keep);  // which gives the reason, if no mode can work
    }
}

void ManagerState::Resume(PoolFront& front) {
    RequireRunningProcess();
    const std::unique_ptr<PoolGroup, UpdateFront> group(&ToGroup(front));
    Residence& residence = group->GetResidence();
    if (!residence.GetMode()) return;
    if (residence.IsReachable()) device_.Synchronize(/*by_fence=*/true);
    device_.ReleaseFinished();
    WithRoom({residence.GetSuspendedBytes(), MemoryType::Device},
             [&] { MoveUnused(device_, *group, [&] { residence.Resume(); }); });
}

std::optional<SuspendMode> ManagerState::GetSuspendMode(PoolFront& front) noexcept {
    return ToGroup(front).GetResidence().GetMode();
}

}  // namespace drv_gpu_lib::detail
