// ManagerState: freeing, beyond the hit that is inline.

#include <utility>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib::detail {

void ManagerState::FreeSlowly(PoolFront& front, void* pointer,
                              std::optional<StreamRef> stream) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    const LaneTable& lanes = front.lanes[IndexOf(MemoryType::Device)];
    Attempt("MemoryManager::Free", [&] {
        Lane* const likely = lanes.GetForFree(this_thread.stream_slot);
        if (!stream) {
            FreeOrThrow(pointer, {BlockState::Raw}, ToGroup(front), likely);
            return;
        }
        // Only the driver can tell which stream some handles are, such as the per-thread one.
        if (device_.FindForFree(*stream).slot == StreamKey::kNoSlot) {
            const StreamKey key = device_.FindForAllocation(*stream);
            Lane* const lane = lanes.GetForFree(key.slot);
            if (lane != nullptr && lane->FreeInOrder(pointer, &key)) return;
        }
        const Fence fence = Fence::After(stream->Resolve(*backend_));
        FreeOrThrow(pointer, {BlockState::Raw, false, &fence, 1}, ToGroup(front), likely);
    });
}

void ManagerState::FreeAfter(PoolFront& front, void* pointer,
                             const std::vector<StreamRef>& streams) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    Attempt("MemoryManager::Free", [&] {
        std::vector<Fence> fences;
        fences.reserve(streams.size());
        for (const StreamRef& stream : streams) {
            IBackend* const own = stream.GetBackend();
            fences.push_back(Fence::After(stream.Resolve(own != nullptr ? *own : *backend_)));
        }
        FreeOrThrow(pointer, {BlockState::Raw, fences.empty(), fences.data(), fences.size()},
                    ToGroup(front), nullptr);
    });
}

void ManagerState::FreeBehind(void* pointer, const FenceSet& fences) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    FreeOrder order = FreeOrder::After(BlockState::Raw, fences, /*recycle=*/true);
    order.late = true;
    Lane* const likely =
        GetMain().lanes[IndexOf(MemoryType::Device)].GetForFree(this_thread.stream_slot);
    Attempt("MemoryManager::Free", [&] { FreeOrThrow(pointer, order, pools_->GetMain(), likely); });
}

void ManagerState::FreeBuffer(const CarvedBlock& block, std::size_t size, const FenceSet& fences,
                              bool recycle, Lane& lane) noexcept {
    ReleaseBuffer(block.pointer, size, FreeOrder::After(BlockState::Buffer, fences, recycle),
                  lane.GetContext().group, block.node != 0 ? &lane : nullptr);
}

void ManagerState::ReleaseBuffer(void* pointer, std::size_t size, const FreeOrder& order,
                                 PoolGroup& group, Lane* likely) noexcept {
    Attempt("releasing a buffer", [&] { FreeOrThrow(pointer, order, group, likely); });
    if (!shrinking_.load(std::memory_order_relaxed)) return;
    // Shrinking visits every lane, so it is not done for each of many small buffers.
    if (freed_since_shrink_.fetch_add(size) + size >= GetReservedBytes() / 8) Shrink();
}

Storage::LateRelease ManagerState::MakeLateFree(const Block& block, std::size_t size,
                                                const Lane& lane) {
    if (block.pointer == nullptr) return [](const FenceSet& /*fences*/) {};
    return [manager = weak_from_this(), context = device_.GetShared(), pools = pools_, block, size,
            group = &lane.GetContext().group](FenceSet fences) mutable {
        if (const std::shared_ptr<ManagerState> alive = manager.lock()) {
            FreeOrder order =
                FreeOrder::After(BlockState::Buffer, fences, /*recycle=*/block.handle == nullptr);
            order.late = true;
            alive->ReleaseBuffer(block.pointer, size, order, *group, nullptr);
        } else {
            context->GetDeferred().ReleaseAfter(std::move(fences), std::move(pools));
        }
    };
}

void ManagerState::KeepForPin(Lane& lane) noexcept {
    if (!abandoned_) return;
    shrinking_ = false;
    lane.KeepWhilePinned(weak_from_this().lock());
}

bool ManagerState::IsFromCapture(const void* pointer, const Lane& lane, Timeline& stream) {
    const PoolContext& pool = lane.GetContext();
    const std::optional<std::uint64_t> capture =
        pool.group[pool.type].GetOwnBlocks().FindCapture(pointer);
    if (!capture) return false;
    const std::optional<CapturePoint> point = FindCapturePoint(*backend_, stream);
    return point && point->capture == *capture;
}

void ManagerState::FreeOrThrow(void* pointer, const FreeOrder& order, PoolGroup& group,
                               Lane* likely) {
    FreeResult result = checker_ ? checker_->Free(pointer, order) : FreeResult::Unknown;
    if (result == FreeResult::Unknown && (!checker_ || pools_->FindOwnBlock(pointer) != nullptr)) {
        result = pools_->Free(pointer, order, group, likely);
    }
    if (result == FreeResult::Freed) return;
    if (result == FreeResult::OwnedByBuffer) {
        throw InvalidArgument(FormatAddress(pointer) + " belongs to a buffer, which will free it");
    }
    throw InvalidArgument(FormatAddress(pointer) +
                          " is not a live allocation of this manager: it " +
                          (result == FreeResult::AlreadyFree
                               ? "was freed already"
                               : "was freed already, lies inside a block, or is someone else's"));
}

}  // namespace drv_gpu_lib::detail
