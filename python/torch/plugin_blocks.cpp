// Plugin: allocating and freeing.

#include <algorithm>
#include <cmath>
#include <utility>

#include "python/common/library_blocks.hpp"
#include "python/common/until_idle.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {
namespace {

thread_local std::shared_ptr<MemoryManager> thread_pool;
thread_local bool keeps_frees = false;

}  // namespace

void Plugin::UseOnThisThread(std::shared_ptr<MemoryManager> pool) noexcept {
    thread_pool = std::move(pool);
}

void Plugin::KeepFreesForGraphs(bool keep) noexcept {
    keeps_frees = keep;
}

std::shared_ptr<MemoryManager> Plugin::GetThreadPool(int device) noexcept {
    const bool here = thread_pool && thread_pool->GetBackend().GetDeviceInfo().index == device;
    return here ? thread_pool : nullptr;
}

std::unique_lock<std::mutex> Plugin::Lock() {
    detail::RequireRunningProcess();
    return std::unique_lock(mutex_);
}

Plugin::Device& Plugin::GetDevice(int index) {
    const auto known = by_index_.find(index);
    if (known != by_index_.end()) return known->second;
    return by_index_.try_emplace(index, index, devices_.Get(index), listener_).first->second;
}

Change Plugin::Allocate(std::size_t bytes, const StreamName& stream, Context context,
                        bool dedicated) {
    Devices::Lane lane = devices_.Find(stream);
    LiveBlock block{{0, python::RoundToUnit(bytes), bytes, stream.handle, std::move(context)},
                    stream.device,
                    &lane.memory,
                    std::move(lane.timeline)};
    try {
        Place(block, stream, lane.stream, dedicated);
    } catch (const std::bad_alloc&) {
        if (!PlaceInSparePool(block)) throw;
    }
    try {
        const std::lock_guard lock(mutex_);
        return Enter(block);
    } catch (...) {
        if (block.stream) Release(block);
        throw;
    }
}

void Plugin::Place(LiveBlock& block, const StreamName& stream, StreamRef lane, bool dedicated) {
    if (route_count_ != 0) {
        const std::lock_guard lock(mutex_);
        block.heap = FindRoute(stream);
    }
    if (block.heap) {
        const detail::Range range = block.heap->Allocate(block.info.size);
        block.info.address = range.begin;
        block.info.size = range.size;
        return;
    }
    // PyTorch makes some tiny tensors once, for all models, such as the seeds of graphs.
    const std::shared_ptr<MemoryManager> pool =
        block.info.size > python::kBlockUnit && !dedicated ? GetThreadPool(stream.device) : nullptr;
    const unsigned flags = dedicated ? MemoryFlags::Dedicated : MemoryFlags::Default;
    block.info.address = reinterpret_cast<std::uintptr_t>(python::AllocateUnits(
        pool ? *pool : *block.memory, block.info.size, {MemoryType::Device, lane, flags}));
}

bool Plugin::PlaceInSparePool(LiveBlock& block) {
    const std::lock_guard lock(mutex_);
    Device& device = GetDevice(block.device);
    for (const auto& [id, pool] : device.pools) {
        const auto heap = pool.heaps.find(block.info.stream);
        if (block.heap || !pool.settings.use_on_oom || heap == pool.heaps.end()) continue;
        if (const std::optional<detail::Range> range = heap->second->TryAllocate(block.info.size)) {
            block.heap = heap->second;
            block.info.address = range->begin;
            block.info.size = range->size;
            return true;
        }
    }
    ++device.ledger.GetStatistics().failures;
    return false;
}

/// Moves the block into the table.
Change Plugin::Enter(LiveBlock& block) {
    Device& device = GetDevice(block.device);
    const bool foreign = block.heap && block.heap->HasNewForeignRun();
    if (foreign || device.ledger.IsStale()) Update(device);
    block.serial = ++serial_;
    const void* const pointer = reinterpret_cast<void*>(block.info.address);
    const LiveBlock& live = blocks_.try_emplace(pointer, std::move(block)).first->second;
    return device.ledger.Note(Action::Allocate, live.info, live.GetPool());
}

std::optional<Change> Plugin::Free(void* pointer, Context context) noexcept {
    if (detail::IsProcessHalted()) return std::nullopt;
    std::optional<Change> change;
    detail::Attempt("freeing a tensor", [&] {
        decltype(blocks_)::node_type entry;
        std::shared_ptr<void> kept;
        std::unique_lock lock(mutex_);
        entry = blocks_.extract(pointer);
        if (!entry) throw InvalidArgument("the pointer is not a live block of this allocator");
        LiveBlock& block = entry.mapped();
        if (context) block.info.context.swap(context);
        change = GetDevice(block.device).ledger.Note(Action::Free, block.info, block.GetPool());
        if (keeps_frees) KeepForGraphs(block, kept);
        lock.unlock();
        if (!kept) Release(block);
    });
    return change;
}

void Plugin::KeepForGraphs(LiveBlock& block, std::shared_ptr<void>& kept) {
    const std::uint64_t serial = block.serial;
    Device& device = GetDevice(block.device);
    kept = std::shared_ptr<LiveBlock>(new LiveBlock(std::move(block)), [](LiveBlock* dying) {
        Release(*dying);
        delete dying;
    });
    for (auto& [id, pool] : device.pools) {
        if (serial < pool.captured_before) pool.kept.push_back(kept);
    }
}

void Plugin::Release(LiveBlock& block) noexcept {
    void* const pointer = reinterpret_cast<void*>(block.info.address);
    if (!block.heap && block.recorded.IsEmpty() && !block.stream->IsTransient()) {
        block.memory->Free(pointer);
        return;
    }
    detail::Attempt("freeing a tensor", [&] {
        detail::FenceSet fences = block.recorded.Seal();
        if (block.heap) {
            block.heap->Free(block.info.address, std::move(fences));
        } else {
            python::AddOpenFence(fences, block.stream);
            detail::GetState(*block.memory).FreeBehind(pointer, fences);
        }
    });
}

void Plugin::RecordStream(void* pointer, const StreamName& stream) {
    const std::unique_lock lock = Lock();
    const auto entry = blocks_.find(pointer);
    if (entry == blocks_.end()) return;
    const auto record = [&block = entry->second](detail::TimelinePtr timeline) {
        if (timeline != block.stream) block.recorded.Add(std::move(timeline));
    };
    if (stream.device != StreamName::kUnknownDevice) {
        record(devices_.Find(stream).timeline);
    } else {
        for (detail::TimelinePtr& timeline : devices_.FindAll(stream)) record(std::move(timeline));
    }
}

void Plugin::EmptyCache(PoolId pool) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    for (const auto& [index, memory] : devices_.ListOpen()) {
        // Programs rely on the wait of cudaFree for streams that they have not recorded.
        if (pool == PoolId() && !python::TrySynchronize(*memory)) continue;
        if (ReleaseRetired(index) || pool == PoolId()) {
            // Runs that have just gone are idle memory of the manager now.
            memory->Trim(MemoryType::Device, pool == PoolId() ? 0 : kUnlimited);
        }
        const std::unique_lock lock = Lock();
        Update(GetDevice(index));
    }
}

double Plugin::GetFraction(int device) {
    const MemoryManager& memory = devices_.Get(device);
    return static_cast<double>(memory.GetBudget()) /
           static_cast<double>(memory.GetBackend().GetDeviceInfo().total_memory);
}

void Plugin::SetFraction(int device, double fraction) {
    if (std::isnan(fraction) || fraction < 0 || fraction > 1)
        throw InvalidArgument("a fraction is from 0 to 1");
    std::unique_lock lock = Lock();
    const Device& known = GetDevice(device);
    lock.unlock();
    const auto total = static_cast<double>(known.memory.GetBackend().GetDeviceInfo().total_memory);
    known.memory.SetBudget(std::min(known.budget, static_cast<std::size_t>(fraction * total)));
}

std::size_t Plugin::GetAvailable(int device) {
    return devices_.Get(device).GetAvailableMemory();
}

void Plugin::OpenToPeer(int device, int peer) {
    auto* const copies = devices_.Get(device).GetBackend().Find<IPeerCopy>();
    if (copies == nullptr || !copies->CanReach(devices_.Get(peer).GetBackend()))
        throw Unsupported("the devices cannot use each other's memory");
}

}  // namespace drv_gpu_lib::pytorch
