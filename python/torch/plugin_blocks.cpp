// Plugin: allocating and freeing.

#include <algorithm>
#include <utility>

#include "python/common/library_blocks.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {
namespace {

thread_local bool keeps_frees = false;

}  // namespace

void Plugin::KeepFreesForGraphs(bool keep) noexcept {
    keeps_frees = keep;
}

Scope Plugin::OpenScope(std::shared_ptr<MemoryPool> pool) {
    const Guard guard(*this);
    scopes_.emplace(++serial_, std::move(pool));
    return serial_;
}

void Plugin::CloseScope(Scope scope) {
    decltype(scopes_)::node_type closed;
    const Guard guard(*this);
    closed = scopes_.extract(scope);
}

/// While the pool is suspended, printing or saving a tensor still needs memory.
Plugin::Home Plugin::FindHome(Scope scope, int device) {
    const Guard guard(*this);
    const auto open = scopes_.find(scope);
    const bool serves = open != scopes_.end() && !open->second->IsSuspended() &&
                        open->second->GetBackend().GetDeviceInfo().index == device;
    return serves ? open->second : nullptr;
}

Plugin::Device& Plugin::GetDevice(int index) {
    const auto known = by_index_.find(index);
    if (known != by_index_.end()) return known->second;
    return by_index_.try_emplace(index, index, devices_.Get(index), notices_).first->second;
}

Change Plugin::Allocate(Request request) {
    const StreamName& name = request.stream;
    const Devices::Target target = devices_.FindForAllocation(name);
    LiveBlock block{{0, python::RoundToUnit(request.bytes), request.bytes, name.handle,
                     std::move(request.context)},
                    name.device,
                    &target.memory};
    AllocationOptions options{MemoryType::Device, target.GetStream()};
    if (request.scope != 0) block.home = FindHome(request.scope, name.device);
    if (route_count_ != 0) block.heap = FindRoute(name, block.home);
    if (request.dedicated && !block.heap) {
        // The driver's free waits for the device, and should not be put off.
        options = {MemoryType::Device, devices_.FindForEvents(name), MemoryFlags::Dedicated};
        block.stream = devices_.FindTimeline(name);
    } else {
        block.stream = *options.stream.Peek();
    }
    // Tiny tensors that serve all models, such as the seeds of graphs, are slow to use on the host.
    if (block.heap ? block.heap->GetForeignGrowth(1) != 0
                   : request.dedicated || block.info.size == python::kBlockUnit) {
        block.home.reset();
    }
    try {
        has_fractions_ ? PlaceWithinFraction(block, options) : Place(block, options);
    } catch (const std::bad_alloc&) {
        if (!PlaceInSparePool(block)) throw;
    }
    try {
        const Guard guard(*this);
        return Enter(block);
    } catch (...) {
        if (block.stream) Release(block);
        throw;
    }
}

void Plugin::Place(LiveBlock& block, const AllocationOptions& options) {
    if (block.heap) {
        const detail::Range range = block.heap->Allocate(block.info.size);
        block.info.address = range.begin;
        block.info.size = range.size;
        return;
    }
    MemoryManager& memory = block.home ? *block.home : *block.memory;
    block.info.address =
        reinterpret_cast<std::uintptr_t>(python::AllocateUnits(memory, block.info.size, options));
}

bool Plugin::PlaceInSparePool(LiveBlock& block) {
    const Guard guard(*this);
    Device& device = GetDevice(block.device);
    for (const auto& [id, pool] : device.pools) {
        const auto heap = pool.heaps.find({block.info.stream, block.home});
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
    if (foreign || IsStale(device)) Update(device);
    block.serial = ++serial_;
    Residents outside;
    Residents& residents = block.home ? device.homes[block.home.get()] : outside;
    const void* const pointer = reinterpret_cast<void*>(block.info.address);
    const LiveBlock& live = blocks_.try_emplace(pointer, std::move(block)).first->second;
    ++residents.count;
    if (!residents.suspended) device.ledger.Count(live.info, live.GetPool(), 1);
    return device.ledger.Note(Action::Allocate, live.info, live.GetPool());
}

Change Plugin::Leave(const LiveBlock& block) {
    Device& device = GetDevice(block.device);
    const auto home = device.homes.find(block.home.get());
    if (!block.home || !home->second.suspended)
        device.ledger.Count(block.info, block.GetPool(), -1);
    if (block.home && --home->second.count == 0) device.homes.erase(home);
    return device.ledger.Note(Action::Free, block.info, block.GetPool());
}

std::optional<Change> Plugin::Free(void* pointer, Context context) noexcept {
    if (detail::IsProcessHalted()) return std::nullopt;
    std::optional<Change> change;
    detail::Attempt("freeing a tensor", [&] {
        decltype(blocks_)::node_type entry;
        std::shared_ptr<void> kept;
        {
            const Guard guard(*this);
            entry = blocks_.extract(pointer);
            if (!entry) throw InvalidArgument("the pointer is not a live block of this allocator");
            if (context) entry.mapped().info.context.swap(context);
            change = Leave(entry.mapped());
            if (keeps_frees) KeepForGraphs(entry.mapped(), kept);
        }
        if (!kept) Release(entry.mapped());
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
    const Guard guard(*this);
    const auto entry = blocks_.find(pointer);
    if (entry == blocks_.end()) return;
    LiveBlock& block = entry->second;
    if (stream.handle != block.info.stream || stream.device != block.device)
        block.recorded.Add(devices_.FindTimeline(stream));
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
        const Guard guard(*this);
        Update(GetDevice(index));
        ++GetDevice(index).ledger.GetStatistics().syncs;
    }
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
