// ManagerState: allocating and freeing, beyond the hit that is inline.

#include <algorithm>
#include <cstring>
#include <utility>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib::detail {

ManagerState::Placement ManagerState::AllocateSlowly(std::size_t size,
                                                     const AllocationOptions& options,
                                                     BlockState owner) {
    RequireRunningProcess();
    backend_->CheckRequest({size, options.type, options.flags, options.alignment});
    const TimelinePtr stream = options.stream.Resolve(*backend_);
    RefuseInCapture(*stream, Uncapturable::Allocation);
    device_.ReleaseFinished();
    if (owner == BlockState::Raw && (options.flags & MemoryFlags::HostFallback) != 0 &&
        device_.GetTraits().shared_memory_is_handle) {
        throw Unsupported("on " + backend_->Describe() +
                          " MemoryFlags::HostFallback needs a buffer");
    }
    if (size > kLargestRequest) {
        throw OutOfMemory(DescribeShortage(size, options.type, "no address space is that large"));
    }
    if (size == 0) {
        if (owner == BlockState::Raw) return {};
        return {{}, options.type, GetPool(options.type).GetLanes().Pin(stream, 0).release()};
    }

    // Callbacks run before the block is counted, and may end the open tag.
    const std::string tag = this_thread.tag != nullptr ? *this_thread.tag : std::string();
    const PoolRequest asked{size, std::max(options.alignment, kMinAlignment),
                            tag.empty() ? nullptr : &tag, options.flags, owner};
    const PoolRequest request = checker_ ? BlockChecker::Pad(asked) : asked;
    Placement placed = Place(size, request, options, stream);
    LanePin pin(placed.lane);
    bool adopted = false;
    try {
        if (checker_) {
            placed.block = {checker_->Adopt(placed.block, request,
                                            {placed.block.pointer, size, placed.type, owner, tag},
                                            stream)};
        }
        adopted = true;
        if ((options.flags & MemoryFlags::Zeroed) != 0) {
            if (placed.type == MemoryType::Device) {
                stream->GetQueue().Fill({Space::Device, placed.block.pointer, 0}, size, 0, 1);
                placed.block.busy = true;
            } else {
                std::memset(placed.block.pointer, 0, size);
            }
        }
    } catch (...) {
        Succeeds([&] {  // The first failure is the one to report.
            if (adopted) {
                FreeOrThrow(placed.block.pointer, {owner}, nullptr);
            } else {
                static_cast<void>(pools_->Free(placed.block.pointer, {request.owner}, nullptr));
            }
        });
        throw;
    }
    if (owner == BlockState::Buffer) placed.lane = pin.release();
    return placed;
}

ManagerState::Placement ManagerState::Place(std::size_t size, const PoolRequest& request,
                                            const AllocationOptions& options,
                                            const TimelinePtr& stream) {
    std::string reason;
    try {
        return PlaceOrAsk({size, options.type}, request, stream);
    } catch (const OutOfMemory& error) {
        reason = error.what();
    }
    if ((options.flags & MemoryFlags::HostFallback) != 0) {
        try {
            return PlaceOrAsk({size, MemoryType::Shared}, request, stream);
        } catch (const OutOfMemory& error) {
            reason += std::string("; in host memory, ") + error.what();
        }
    }
    throw OutOfMemory(DescribeShortage(size, options.type, reason));
}

ManagerState::Placement ManagerState::PlaceOrAsk(Shortage shortage, const PoolRequest& request,
                                                 const TimelinePtr& stream) {
    const MemoryType type = shortage.type;
    // Giving up the cache, or the application's memory, would not help these.
    const std::size_t largest = OrUnlimited(backend_->GetDeviceInfo().max_allocation);
    const bool limited = type == MemoryType::Device ||
                         (type != MemoryType::Host && device_.GetTraits().limits_every_allocation);
    if (limited && request.size > largest) {
        throw OutOfMemory("it is too large for one allocation, which can have " +
                          FormatBytes(largest));
    }
    TypePool& pool = GetPool(type);
    for (;;) {
        try {
            if (request.size > pool.GetBudget().GetLimit()) {
                throw OutOfMemory("it is more than the whole budget");
            }
            LanePin pin = pool.GetLanes().Pin(stream, request.size);
            const PoolBlock block = pools_->Allocate(type, *pin, request);
            return {block, type, pin.release()};
        } catch (const OutOfMemory&) {
            if (checker_ && checker_->Flush()) continue;
            std::unique_lock lock(callback_lock_);
            const std::shared_ptr<ShortageCallback> ask = on_out_of_memory_;
            lock.unlock();
            if (!ask || !*ask || !(*ask)(shortage)) throw;
            ++shortage.attempt;
            device_.ReleaseFinished();
        }
    }
}

void ManagerState::FreeSlowly(void* pointer, std::optional<StreamRef> stream) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    const LaneTable& lanes = lanes_[IndexOf(MemoryType::Device)];
    Attempt("MemoryManager::Free", [&] {
        Lane* const likely = lanes.GetForFree(this_thread.stream_slot);
        if (!stream) {
            FreeOrThrow(pointer, {BlockState::Raw}, likely);
            return;
        }
        // Only the driver can tell which stream some handles are, such as the per-thread one.
        if (device_.FindForFree(*stream).slot == StreamKey::kNoSlot) {
            const StreamKey key = device_.FindForAllocation(*stream);
            Lane* const lane = lanes.GetForFree(key.slot);
            if (lane != nullptr && lane->FreeInOrder(pointer, &key)) return;
        }
        const Fence fence = Fence::After(stream->Resolve(*backend_));
        FreeOrThrow(pointer, {BlockState::Raw, false, &fence, 1}, likely);
    });
}

void ManagerState::FreeAfter(void* pointer, const std::vector<StreamRef>& streams) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    Attempt("MemoryManager::Free", [&] {
        std::vector<Fence> fences;
        fences.reserve(streams.size());
        for (const StreamRef& stream : streams) {
            IBackend* const own = stream.GetBackend();
            fences.push_back(Fence::After(stream.Resolve(own != nullptr ? *own : *backend_)));
        }
        FreeOrThrow(pointer, {BlockState::Raw, fences.empty(), fences.data(), fences.size()},
                    nullptr);
    });
}

void ManagerState::FreeBuffer(void* pointer, std::size_t size, const FenceSet& fences, bool recycle,
                              Lane* lane) noexcept {
    Attempt("releasing a buffer", [&] {
        FreeOrThrow(pointer, FreeOrder::After(BlockState::Buffer, fences, recycle), lane);
    });
    if (!shrinking_.load(std::memory_order_relaxed)) return;
    // Shrinking visits every lane, so it is not done for each of many small buffers.
    if (freed_since_shrink_.fetch_add(size) + size >= GetReservedBytes() / 8) Shrink();
}

Storage::LateRelease ManagerState::MakeLateFree(const Block& block, std::size_t size) {
    if (block.pointer == nullptr) return [](const FenceSet& /*fences*/) {};
    return [manager = weak_from_this(), context = device_.GetShared(), pools = pools_, block,
            size](FenceSet fences) mutable {
        if (const std::shared_ptr<ManagerState> alive = manager.lock()) {
            alive->FreeBuffer(block.pointer, size, fences, /*recycle=*/block.handle == nullptr,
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

void ManagerState::FreeOrThrow(void* pointer, const FreeOrder& order, Lane* likely) {
    const FreeResult result =
        checker_ ? checker_->Free(pointer, order) : pools_->Free(pointer, order, likely);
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
