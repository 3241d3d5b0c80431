// Plugin: private pools. See Note [PyTorch's private pools].

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "python/common/library_blocks.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {

Plugin::Pool& Plugin::GetPool(int device, PoolId pool) {
    std::map<PoolId, Pool>& pools = GetDevice(device).pools;
    const auto known = pools.find(pool);
    if (known == pools.end()) throw std::runtime_error("there is no such private pool");
    return known->second;
}

void Plugin::RetainPool(int device, PoolId pool) {
    const Guard guard(*this);
    ++GetDevice(device).pools[pool].users;
}

void Plugin::ReleasePool(int device, PoolId pool) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    Pool over;
    std::vector<Route> earlier;
    const Guard guard(*this);
    if (--GetPool(device, pool).users != 0) return;
    Device& owner = GetDevice(device);
    over = std::move(owner.pools.extract(pool).mapped());
    for (const auto& entry : over.heaps) owner.retired.push_back(entry.second);
    owner.retired_blocks.insert(owner.retired_blocks.end(), over.kept.begin(), over.kept.end());
    // A capture that failed may not have ended its route.
    earlier = owner.routes;
    const auto ended = std::remove_if(owner.routes.begin(), owner.routes.end(),
                                      [&](const Route& route) { return route.pool == pool; });
    route_count_ -= static_cast<std::size_t>(owner.routes.end() - ended);
    owner.routes.erase(ended, owner.routes.end());
}

int Plugin::CountPoolUsers(int device, PoolId pool) {
    const Guard guard(*this);
    return GetPool(device, pool).users;
}

void Plugin::ConfigurePool(int device, PoolId pool,
                           const std::function<void(PoolSettings&)>& change) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    PoolSettings earlier;
    const Guard guard(*this);
    earlier = GetPool(device, pool).settings;
    change(GetPool(device, pool).settings);
}

void Plugin::BeginPool(const StreamName& current, PoolId pool, Filter filter) {
    static_cast<void>(devices_.FindForEvents(current));  // so that we see its capture
    const Route route{pool, std::make_shared<const Filter>(std::move(filter))};
    const Guard guard(*this);
    Device& device = GetDevice(current.device);
    Pool& entry = device.pools[pool];
    device.routes.push_back(route);
    ++route_count_;
    ++entry.users;
    entry.captured_before = UINT64_MAX;
}

void Plugin::EndPool(int device, PoolId pool) {
    Route ended;
    const Guard guard(*this);
    std::vector<Route>& routes = GetDevice(device).routes;
    const auto route = std::find_if(routes.rbegin(), routes.rend(),
                                    [&](const Route& open) { return open.pool == pool; });
    if (route == routes.rend()) throw std::runtime_error("nothing is being allocated to that pool");
    ended = *route;
    routes.erase(std::next(route).base());
    --route_count_;
    GetPool(device, pool).captured_before = serial_ + 1;
}

Plugin::HeapPtr Plugin::FindRoute(const StreamName& stream, const Home& home) {
    std::vector<Route> routes;
    {
        const Guard guard(*this);
        routes = GetDevice(stream.device).routes;
    }
    const auto route = std::find_if(routes.rbegin(), routes.rend(),
                                    [&](const Route& open) { return (*open.filter)(stream); });
    if (route == routes.rend()) return nullptr;

    const Guard guard(*this);
    Device& device = GetDevice(stream.device);
    const auto pool = device.pools.find(route->pool);
    if (pool == device.pools.end()) return nullptr;
    const PoolSettings& settings = pool->second.settings;
    const Home source = settings.allocate ? nullptr : home;
    std::map<std::pair<void*, Home>, HeapPtr>& heaps = pool->second.heaps;
    const auto known = heaps.find({stream.handle, source});
    if (known != heaps.end()) return known->second;
    MemoryManager& memory = source ? *source : device.memory;
    auto heap = std::make_shared<PrivateHeap>(
        route->pool, stream.handle, std::shared_ptr<MemoryManager>(source, &memory), settings);
    return heaps.emplace(std::pair(stream.handle, source), std::move(heap)).first->second;
}

std::vector<BlockInfo> Plugin::ListPool(int device, PoolId pool) {
    std::vector<BlockInfo> listed;
    const Guard guard(*this);
    static_cast<void>(GetPool(device, pool));
    for (const auto& [pointer, block] : blocks_) {
        if (block.device == device && block.GetPool() == pool) listed.push_back(block.info);
    }
    std::sort(listed.begin(), listed.end(),
              [](const BlockInfo& a, const BlockInfo& b) { return a.address < b.address; });
    return listed;
}

std::vector<BlockInfo> Plugin::RestorePool(int device, PoolId pool,
                                           const std::vector<BlockInfo>& blocks) {
    std::vector<BlockInfo> before = ListPool(device, pool);
    for (const BlockInfo& block : before) Free(reinterpret_cast<void*>(block.address), nullptr);
    decltype(Pool::heaps) heaps;
    {
        const Guard guard(*this);
        heaps = GetPool(device, pool).heaps;
    }
    for (const auto& entry : heaps) entry.second->AwaitFrees();

    for (const BlockInfo& info : blocks) {
        const auto heap = std::find_if(heaps.begin(), heaps.end(), [&](const auto& entry) {
            return entry.first.first == info.stream && entry.second->TakeAt(info);
        });
        if (heap == heaps.end()) throw std::runtime_error("the checkpoint is not of this pool");
        const Devices::Target target =
            devices_.FindForAllocation({info.stream, device, /*lasting=*/false});
        LiveBlock block{
            info,        device, &target.memory, *target.GetStream().Peek(), heap->first.second,
            heap->second};
        const Guard guard(*this);
        Enter(block);
    }
    return before;
}

/// A replay may be running on any stream, so the holes go only after a wait for the device.
bool Plugin::ReleaseRetired(int index) {
    MemoryManager& memory = devices_.Get(index);
    std::vector<std::shared_ptr<void>> blocks;
    std::vector<HeapPtr> heaps;
    {
        const Guard guard(*this);
        blocks.swap(GetDevice(index).retired_blocks);
        heaps = GetDevice(index).retired;
    }
    if (!blocks.empty() && !python::TrySynchronize(memory)) {
        const Guard guard(*this);
        std::vector<std::shared_ptr<void>>& retired = GetDevice(index).retired_blocks;
        retired.insert(retired.end(), blocks.begin(), blocks.end());
        return false;
    }
    bool released = !std::exchange(blocks, {}).empty();

    std::vector<std::vector<detail::Range>> holes;
    holes.reserve(heaps.size());
    for (const HeapPtr& heap : heaps) holes.push_back(heap->ListHoles());
    if (heaps.empty() || !python::TrySynchronize(memory)) return released;
    for (std::size_t i = 0; i < heaps.size(); ++i)
        released = heaps[i]->Release(holes[i], blocks) || released;

    // The guard ends first: NCCL must hear of a slab's end before it is freed.
    const Guard guard(*this);
    Device& device = GetDevice(index);
    Update(device);
    device.retired.erase(std::remove_if(device.retired.begin(), device.retired.end(),
                                        [](const HeapPtr& heap) { return heap->IsEmpty(); }),
                         device.retired.end());
    return released;
}

bool Plugin::Relieve(MemoryManager& memory) {
    for (const auto& [index, manager] : devices_.ListOpen()) {
        if (manager != &memory) continue;
        const bool released = ReleaseRetired(index);
        const Guard guard(*this);
        Statistics& statistics = GetDevice(index).ledger.GetStatistics();
        ++statistics.retries;
        ++statistics.syncs;
        return released;
    }
    return false;
}

}  // namespace drv_gpu_lib::pytorch
