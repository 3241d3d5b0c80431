// ManagerState: allocating, beyond the hit that is inline.

#include <algorithm>
#include <cstring>
#include <utility>

#include "DrvGPU/detail/memory/manager_state.hpp"
#include "src/core/pool_gate.hpp"
#include "src/core/suspended_ranges.hpp"
#include "src/memory/block_checker.hpp"
#include "src/system/in_callback.hpp"

namespace drv_gpu_lib::detail {

/// Where a request goes.
struct ManagerState::Target {
    PoolGroup& group;
    /// Where work on the block goes.
    TimelinePtr stream;
    /// Whose lane the block is from: that stream's, or the whole device's.
    TimelinePtr owner;
    std::optional<CapturePoint> capture;
    /// Whether the block is one of OwnBlocks.
    bool is_own = false;
};

ManagerState::Target ManagerState::Aim(PoolGroup& group, const AllocationOptions& options) {
    const TimelinePtr stream = options.stream.Resolve(*backend_);
    Target target{group, stream, stream, std::nullopt,
                  (options.flags & MemoryFlags::Shareable) != 0};
    if (stream->KeepsFrees()) device_.FenceIfManyStreamsHaveGone();
    device_.ReleaseFinished();
    if (options.type == MemoryType::Device && group.IsSuspended()) ThrowSuspended();
    pools_->Tidy();
    if (AdmitsAllocation(*target.stream)) {
        if (device_.NamesNoStream(options.stream) && options.type != MemoryType::Host)
            target.owner = device_.GetWholeDevice();
        return target;
    }

    // Managed memory that has to be mapped would wait for the device.
    const bool managed = options.type == MemoryType::SVM || options.type == MemoryType::Unified;
    if (!FollowsGraphs(*backend_) || !backend_->IsDivisible(options.type) ||
        (managed && device_.GetTraits().managed_breaks_captures)) {
        ThrowInCapture(Uncapturable::Allocation);
    }
    target.capture = FindCapturePoint(*backend_, *target.stream);
    if (!target.capture)
        throw DeviceError("cannot allocate on a stream whose graph capture has failed");
    // A missed seal is how we remember that a bare handle is capturing.
    if (target.stream->IsTransient() && !target.stream->OwesSeal()) target.stream->Seal();
    target.is_own = true;
    return target;
}

ManagerState::Placement ManagerState::AllocateSlowly(PoolFront& front, std::size_t size,
                                                     const AllocationOptions& options,
                                                     BlockState owner) {
    RequireRunningProcess();
    backend_->CheckRequest({size, options.type, options.flags, options.alignment});
    PoolGroup& group = ToGroup(front);
    const Target target = Aim(group, options);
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
        return {{}, options.type, group[options.type].GetLanes().Pin(target.owner, 0).release()};
    }

    // Callbacks run before the block is counted, and may end the open tag.
    const std::string tag = this_thread.tag != nullptr ? *this_thread.tag : std::string();
    const PoolRequest asked{size, std::max(options.alignment, kMinAlignment),
                            tag.empty() ? nullptr : &tag, options.flags, owner};
    const bool checked = checker_ && !target.is_own;
    const PoolRequest request = checked ? BlockChecker::Pad(asked) : asked;
    Placement placed = Place(size, request, options.type, target);
    LanePin pin(placed.lane);
    bool adopted = false;
    try {
        if (checked || (options.flags & MemoryFlags::Zeroed) != 0) {
            PoolPass pass;
            pass.Enter(placed.block.pointer);
            if (checked) {
                placed.block = {
                    checker_->Adopt(group, placed.block, request,
                                    {placed.block.pointer, size, placed.type, owner, tag},
                                    target.stream, target.owner)};
            }
            adopted = true;
            if ((options.flags & MemoryFlags::Zeroed) != 0) Zero(placed, size, target);
        }
    } catch (...) {
        Succeeds([&] {  // The first failure is the one to report.
            FenceSet fences;
            device_.OrderFree(target.stream, /*named=*/true, fences);
            if (adopted) {
                FreeOrThrow(placed.block.pointer, {owner, fences, Naming::Named}, group, nullptr);
            } else {
                static_cast<void>(pools_->Free(
                    placed.block.pointer, {request.owner, fences, Naming::Named}, group, nullptr));
            }
        });
        throw;
    }
    if (owner == BlockState::Buffer) placed.lane = pin.release();
    return placed;
}

void ManagerState::Zero(Placement& placed, std::size_t size, const Target& target) {
    if (placed.type != MemoryType::Device) {
        std::memset(placed.block.pointer, 0, size);
        return;
    }
    target.stream->GetQueue().Fill({Space::Device, placed.block.pointer, 0}, size, 0, 1);
    // Memory for any stream has to be zero for all of them.
    if (target.owner->IsWholeDevice()) {
        target.stream->Finish();
    } else {
        placed.block.busy = true;
    }
}

ManagerState::Placement ManagerState::Place(std::size_t size, const PoolRequest& request,
                                            MemoryType type, const Target& target) {
    std::string reason;
    try {
        return PlaceOrAsk({size, type}, request, target);
    } catch (const OutOfMemory& error) {
        reason = error.what();
    }
    if ((request.flags & MemoryFlags::HostFallback) != 0) {
        try {
            return PlaceOrAsk({size, MemoryType::Shared}, request, target);
        } catch (const OutOfMemory& error) {
            reason += std::string("; in host memory, ") + error.what();
        }
    }
    throw OutOfMemory(DescribeShortage(size, type, reason));
}

ManagerState::Placement ManagerState::PlaceOrAsk(Shortage shortage, const PoolRequest& request,
                                                 const Target& target) {
    const MemoryType type = shortage.type;
    // Giving up the cache, or the application's memory, would not help these.
    const std::size_t largest = OrUnlimited(backend_->GetDeviceInfo().max_allocation);
    const bool limited = type == MemoryType::Device ||
                         (type != MemoryType::Host && device_.GetTraits().limits_every_allocation);
    if (limited && request.size > largest) {
        throw OutOfMemory("it is too large for one allocation, which can have " +
                          FormatBytes(largest));
    }
    TypePool& pool = target.group[type];
    Placement placed{{}, type};
    const auto place = [&] {
        if (type == MemoryType::Device && target.group.IsSuspended())
            ThrowSuspended();  // by a callback
        if (request.size > pool.GetBudget().GetLimit())
            throw OutOfMemory("it is more than the whole budget");
        LanePin pin = pool.GetLanes().Pin(target.owner, request.size);
        const std::size_t misses = pool.GetMisses();
        if (type == MemoryType::Device) pools_->GetRetention().NoteMiss();
        if (target.is_own) {
            pools_->WithRoom(type, [&] {
                placed.block = {pool.AllocateOwn(target.owner, request, target.capture)};
            });
        } else {
            placed.block = pools_->Allocate(pool, *pin, request);
        }
        if (pool.GetMisses() != misses) pools_->TidyClosed(PoolSet::kFewGroups);
        placed.lane = pin.release();
    };
    AskUntil(shortage, std::cref(place));
    return placed;
}

void ManagerState::WithRoom(Shortage shortage, const std::function<void()>& attempt) {
    try {
        AskUntil(shortage, [&] { pools_->WithRoom(shortage.type, attempt); });
    } catch (const OutOfMemory& error) {
        throw OutOfMemory(DescribeShortage(shortage.bytes, shortage.type, error.what()));
    }
}

void ManagerState::AskUntil(Shortage shortage, const std::function<void()>& attempt) {
    for (;;) {
        try {
            attempt();
            return;
        } catch (const OutOfMemory&) {
            if (checker_ && checker_->Flush()) continue;
            std::unique_lock lock(callback_lock_);
            const std::shared_ptr<ShortageCallback> ask = on_out_of_memory_;
            lock.unlock();
            if (!ask || !*ask || InCallback::IsIn(ask.get())) throw;
            if (const InCallback asking(ask.get()); !(*ask)(shortage)) throw;
            ++shortage.attempt;
            device_.ReleaseFinished();
        }
    }
}

ManagerState::Placement ManagerState::AllocateGrowable(PoolFront& front, std::size_t max_bytes,
                                                       StreamRef stream, GrowablePages*& pages) {
    RequireRunningProcess();
    if (max_bytes > kLargestRequest) {
        throw OutOfMemory(
            DescribeShortage(max_bytes, MemoryType::Device, "no address space is that large"));
    }
    const Target target = Aim(ToGroup(front), {MemoryType::Device, stream});
    TypePool& pool = target.group[MemoryType::Device];
    LanePin pin = pool.GetLanes().Pin(target.owner, 0);
    pages = &pool.AllocateGrowable(
        target.owner, {0, kMinAlignment, this_thread.tag, MemoryFlags::Default, BlockState::Buffer},
        max_bytes);
    return {{{pages->GetPointer()}}, MemoryType::Device, pin.release()};
}

void ManagerState::Resize(Storage& storage, GrowablePages& pages, std::size_t bytes) {
    TypePool& pool = pages.GetGroup()[MemoryType::Device];
    const std::size_t before = storage.GetSize();
    if (pool.IsSuspended()) ThrowSuspended();
    if (bytes < before) {
        storage.PrepareToShrink();
    } else {
        WithRoom({bytes - before, MemoryType::Device}, [&] {
            PoolPass pass;
            pass.Enter(pages.GetPointer());
            if (pool.IsSuspended()) ThrowSuspended();  // by a callback, or another thread
            if (pages.Grow(bytes)) pool.NoteOwnMiss();
        });
    }
    PoolPass pass;
    try {
        pass.Enter(pages.GetPointer());
        if (pool.IsSuspended()) ThrowSuspended();
        pool.GetOwnBlocks().Recount(pages.GetPointer(), bytes);
    } catch (...) {
        if (!pool.IsSuspended()) pages.Shrink(before);
        throw;
    }
    storage.SetSize(bytes);
    pages.Shrink(bytes);
}

std::size_t ManagerState::Hollow(GrowablePages& pages, const Range& hole, std::size_t counted) {
    const std::size_t dropped = pages.Drop(hole.begin, hole.End());
    if (dropped != 0) {
        pages.GetGroup()[MemoryType::Device].GetOwnBlocks().Recount(pages.GetPointer(),
                                                                    counted - dropped);
    }
    return dropped;
}

}  // namespace drv_gpu_lib::detail
