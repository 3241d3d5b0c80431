// ManagerState: allocating and freeing, beyond the common case that is inline.

#include <algorithm>
#include <cstring>
#include <utility>

#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/memory/manager_state.hpp"
#include "src/memory/block_checker.hpp"
#include "src/memory/block_log.hpp"

namespace drv_gpu_lib::detail {
namespace {

class PooledStorage final : public Storage {
public:
    PooledStorage(std::shared_ptr<ManagerState> manager, std::shared_ptr<IBackend> backend,
                  TimelinePtr home) noexcept
        : Storage(std::move(backend), std::move(home)), manager_(std::move(manager)) {}
    PooledStorage(const PooledStorage&) = delete;
    PooledStorage& operator=(const PooledStorage&) = delete;

    ~PooledStorage() override {
        if (IsProcessHalted() || GetBlock().pointer == nullptr) return;
        if (const std::optional<FenceSet> fences = Retire()) {
            manager_->FreeStorage(GetBlock().pointer, GetSize(), *fences, !HasEscaped());
        }
    }

protected:
    LateRelease MakeLateRelease() override { return manager_->MakeLateFree(GetBlock(), GetSize()); }

private:
    std::shared_ptr<ManagerState> manager_;
};

}  // namespace

TimelinePtr ManagerState::Admit(const AllocationOptions& options, std::size_t size) {
    RequireRunningProcess();
    backend_->CheckRequest({size, options.type, options.flags, options.alignment});
    TimelinePtr stream = options.stream.Resolve(*backend_);
    RefuseAllocationInCapture(*stream);
    ReleaseFinished();
    return stream;
}

void* ManagerState::AllocateRaw(std::size_t size, const AllocationOptions& options) {
    const TimelinePtr stream = Admit(options, size);
    if ((options.flags & MemoryFlags::HostFallback) != 0 &&
        !backend_->IsDivisible(MemoryType::Shared)) {
        throw Unsupported("on " + backend_->Describe() +
                          " MemoryFlags::HostFallback needs a buffer");
    }
    return size == 0 ? nullptr : Allocate(size, options, stream, BlockState::Raw).block.pointer;
}

std::shared_ptr<Storage> ManagerState::AllocateStorage(std::size_t size,
                                                       const AllocationOptions& options) {
    const TimelinePtr stream = Admit(options, size);
    if (shrinking_.load(std::memory_order_relaxed)) shrinking_ = false;
    auto storage = std::make_shared<PooledStorage>(shared_from_this(), backend_, stream);
    const Placement placed = size == 0 ? Placement{{}, options.type}
                                       : Allocate(size, options, stream, BlockState::Buffer);
    storage->Assign(placed.block, size, placed.type, options.flags);
    if (placed.block.busy) storage->MarkBornBusy();
    // In place of Device memory, it must be ready for kernels.
    if (placed.type != options.type) storage->Unmap();
    return storage;
}

ManagerState::Placement ManagerState::Allocate(std::size_t size, const AllocationOptions& options,
                                               const TimelinePtr& stream, BlockState owner) {
    if (size > kLargestRequest) {
        throw OutOfMemory(DescribeShortage(size, options.type, "no address space is that large"));
    }
    PoolRequest request{size, std::max(options.alignment, kMinAlignment), options.flags, owner};
    if (checker_) request = BlockChecker::Pad(request);
    Placement placed = Place(size, request, options, stream);

    const std::string* const tag = ScopedTag::GetCurrent();
    bool adopted = false;
    try {
        const auto get_facts = [&] {
            return BlockFacts{placed.block.pointer, size, placed.type, owner,
                              tag == nullptr ? std::string() : *tag};
        };
        if (checker_) placed.block = {checker_->Adopt(placed.block, request, get_facts(), stream)};
        adopted = true;
        if ((options.flags & MemoryFlags::Zeroed) != 0) {
            if (placed.type == MemoryType::Device) {
                stream->GetQueue().Fill({Space::Device, placed.block.pointer, 0}, size, 0, 1);
                placed.block.busy = true;
            } else {
                std::memset(placed.block.pointer, 0, size);
            }
        }
        if (tag != nullptr || log_->IsTracing()) log_->Add(get_facts(), stream->GetSerial());
    } catch (...) {
        Succeeds([&] {
            if (adopted) {
                Free(placed.block.pointer, {owner});
            } else {
                static_cast<void>(pools_->Free(placed.block.pointer, {request.owner}));
            }
        });
        throw;
    }
    return placed;
}

ManagerState::Placement ManagerState::Place(std::size_t size, const PoolRequest& request,
                                            const AllocationOptions& options,
                                            const TimelinePtr& stream) {
    std::string reason;
    try {
        return {PlaceOrAsk({size, options.type}, request, stream), options.type};
    } catch (const OutOfMemory& error) {
        reason = error.what();
    }
    if ((options.flags & MemoryFlags::HostFallback) != 0) {
        try {
            return {PlaceOrAsk({size, MemoryType::Shared}, request, stream), MemoryType::Shared};
        } catch (const OutOfMemory& error) {
            reason += std::string("; in host memory, ") + error.what();
        }
    }
    throw OutOfMemory(DescribeShortage(size, options.type, reason));
}

PoolBlock ManagerState::PlaceOrAsk(Shortage shortage, const PoolRequest& request,
                                   const TimelinePtr& stream) {
    const MemoryType type = shortage.type;
    // Giving up the cache, or the application's memory, would not help these.
    const std::size_t largest = OrUnlimited(backend_->GetDeviceInfo().max_allocation);
    const bool may_exceed = type == MemoryType::Host || (type != MemoryType::Device &&
                                                         backend_->IsDivisible(MemoryType::Device));
    if (request.size > largest && !may_exceed) {
        throw OutOfMemory("it is too large for one allocation, which can have " +
                          FormatBytes(largest));
    }
    for (;;) {
        try {
            if (request.size > GetPool(type).GetBudget().GetLimit()) {
                throw OutOfMemory("it is more than the whole budget");
            }
            return pools_->Allocate(type, stream, request);
        } catch (const OutOfMemory&) {
            if (checker_ && checker_->Flush()) continue;
            std::unique_lock lock(callback_lock_);
            const std::shared_ptr<ShortageCallback> ask = on_out_of_memory_;
            lock.unlock();
            if (!ask || !*ask || !(*ask)(shortage)) throw;
            ++shortage.attempt;
            ReleaseFinished();
        }
    }
}

void ManagerState::FreeRawSlowly(void* pointer, const StreamRef* stream) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    Attempt("MemoryManager::Free", [&] {
        if (stream == nullptr) {
            Free(pointer, {BlockState::Raw});
            return;
        }
        const Fence fence = Fence::After(stream->Resolve(*backend_));
        Free(pointer, {BlockState::Raw, false, &fence, 1});
    });
}

void ManagerState::FreeRaw(void* pointer, const std::vector<StreamRef>& streams) noexcept {
    if (pointer == nullptr || IsProcessHalted()) return;
    Attempt("MemoryManager::Free", [&] {
        std::vector<Fence> fences;
        fences.reserve(streams.size());
        for (const StreamRef& stream : streams) {
            IBackend* const own = stream.GetBackend();
            fences.push_back(Fence::After(stream.Resolve(own != nullptr ? *own : *backend_)));
        }
        Free(pointer, {BlockState::Raw, fences.empty(), fences.data(), fences.size()});
    });
}

void ManagerState::FreeStorage(void* pointer, std::size_t size, const FenceSet& fences,
                               bool recycle) noexcept {
    const std::vector<Fence>& list = fences.GetFences();
    Attempt("releasing a buffer",
            [&] { Free(pointer, {BlockState::Buffer, false, list.data(), list.size(), recycle}); });
    if (!shrinking_.load(std::memory_order_relaxed)) return;
    // Shrinking visits every hole, so it is not done for each of many small buffers.
    if (freed_since_shrink_.fetch_add(size) + size >= GetReservedBytes() / 8) Shrink();
}

Storage::LateRelease ManagerState::MakeLateFree(const Block& block, std::size_t size) {
    if (block.pointer == nullptr) return [](const FenceSet& /*fences*/) {};
    return [manager = weak_from_this(), pools = pools_, block, size](FenceSet fences) mutable {
        if (const std::shared_ptr<ManagerState> alive = manager.lock()) {
            alive->FreeStorage(block.pointer, size, fences, /*recycle=*/block.handle == nullptr);
        } else {
            ReleaseAfter(std::move(fences), std::move(pools));
        }
    };
}

void ManagerState::Free(void* pointer, const FreeOrder& order) {
    if (inspected_.load(std::memory_order_relaxed) != 0) {
        const bool named = order.owner == BlockState::Raw && !order.own_stream;
        log_->Remove(pointer, order.owner, named ? order.fences->timeline.get() : nullptr);
    }
    const FreeResult result =
        checker_ ? checker_->Free(pointer, order) : pools_->Free(pointer, order);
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
