// ManagerState: freeing, beyond the hit that is inline.

#include <algorithm>
#include <utility>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/memory/block_checker.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib::detail {

void ManagerState::FreeSlowly(PoolFront& front, void* pointer,
                              std::optional<StreamRef> stream) noexcept {
    if (pointer == nullptr) return;
    Attempt("MemoryManager::Free", [&] {
        PoolGroup& group = ToGroup(front);
        Lane* const lane = group[MemoryType::Device].GetLanes().FindOwner(
            reinterpret_cast<std::uintptr_t>(pointer));
        // Only the driver can tell which stream some handles are, such as the per-thread one.
        StreamKey key = stream ? device_.FindForFree(*stream) : StreamKey();
        if (stream && key.slot == StreamKey::kNoSlot)
            key = device_.FindForAllocation(*stream, MemoryType::Device);
        if (lane != nullptr && !checker_ && (!stream || key.slot != StreamKey::kNoSlot) &&
            lane->FreeInOrder(pointer, stream ? &key : nullptr)) {
            return;
        }
        FenceSet fences;
        FreeOrder order{BlockState::Raw, fences};
        if (stream && !device_.NamesNoStream(*stream)) {
            const TimelinePtr named = stream->Resolve(*backend_);
            device_.OrderFree(named, /*named=*/true, fences);
            order.naming = Naming::Named;
            order.named_stream = named->GetSerial();
        } else {
            OrderOnOwnStream(pointer, group, fences);
            if (stream) device_.OrderFree(device_.GetWholeDevice(), /*named=*/false, fences);
        }
        FreeRaw(pointer, order, group);
    });
}

void ManagerState::FreeAfter(PoolFront& front, void* pointer,
                             const std::vector<StreamRef>& streams) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    if (streams.empty()) {
        Free(front, pointer, nullptr);
        return;
    }
    Attempt("MemoryManager::Free", [&] {
        FenceSet fences;
        FreeOrder order{BlockState::Raw, fences, Naming::Named};
        for (const StreamRef& stream : streams) {
            IBackend* const own = stream.GetBackend();
            const TimelinePtr timeline = device_.NamesNoStream(stream)
                                             ? device_.GetWholeDevice()
                                             : stream.Resolve(own != nullptr ? *own : *backend_);
            (own != nullptr ? DeviceContext::Of(*own) : device_)
                .OrderFree(timeline, /*named=*/true, fences);
            if (&stream == streams.data()) order.named_stream = timeline->GetSerial();
        }
        FreeRaw(pointer, order, ToGroup(front));
    });
}

void ManagerState::OrderOnOwnStream(void* pointer, PoolGroup& first, FenceSet& fences) {
    std::optional<TimelinePtr> own = checker_ ? checker_->FindStream(pointer) : std::nullopt;
    if (!own) own = first.FindStream(pointer);
    pools_->ForEachGroup([&](PoolGroup& group) {
        if (!own && &group != &first) own = group.FindStream(pointer);
    });
    if (own && *own) device_.OrderFree(*own, /*named=*/false, fences);
}

void ManagerState::FreeRaw(void* pointer, FreeOrder order, PoolGroup& first) {
    // On OpenCL, Device memory that may be in use on any queue has left us by its handle.
    order.handle_escaped =
        std::any_of(order.fences.begin(), order.fences.end(),
                    [](const Fence& fence) { return fence.timeline->IsWholeDevice(); }) &&
        FindProtected(pointer) == MemoryType::Device;
    FreeOrThrow(pointer, order, first, nullptr);
}

void ManagerState::FreeBehind(void* pointer, const FenceSet& fences) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    Lane* const likely =
        GetMain().lanes[IndexOf(MemoryType::Device)].GetForFree(this_thread.stream_slot);
    Attempt("MemoryManager::Free", [&] {
        FreeOrThrow(pointer, {BlockState::Raw, fences, Naming::Late}, pools_->GetMain(), likely);
    });
}

void ManagerState::FreeBuffer(const CarvedBlock& block, std::size_t size, const FenceSet& fences,
                              bool handle_escaped, Lane& lane) noexcept {
    ReleaseBuffer(block.pointer, size,
                  {BlockState::Buffer, fences, Naming::Unnamed, handle_escaped},
                  lane.GetContext().group, block.node != 0 ? &lane : nullptr);
}

void ManagerState::ReleaseBuffer(void* pointer, std::size_t size, const FreeOrder& order,
                                 PoolGroup& group, Lane* likely) noexcept {
    Attempt("releasing a buffer", [&] { FreeOrThrow(pointer, order, group, likely); });
    if (!shrinking_.load(std::memory_order_relaxed)) return;
    // Shrinking visits every lane, so it is not done for each of many small buffers.
    if (freed_since_shrink_.fetch_add(size) + size >= GetReservedBytes(GetMain()) / 8) Shrink();
}

Storage::LateRelease ManagerState::MakeLateFree(const Block& block, std::size_t size,
                                                const Lane& lane) {
    if (block.pointer == nullptr) return [](const FenceSet& /*fences*/) {};
    return [manager = weak_from_this(), context = device_.GetShared(), pools = pools_, block, size,
            group = &lane.GetContext().group](FenceSet fences) mutable {
        if (const std::shared_ptr<ManagerState> alive = manager.lock()) {
            alive->ReleaseBuffer(
                block.pointer, size,
                {BlockState::Buffer, fences, Naming::Late, /*handle_escaped=*/true}, *group,
                nullptr);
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
