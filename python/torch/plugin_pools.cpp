// Plugin: private pools. See Note [PyTorch's private pools].

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "python/common/until_idle.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {

Plugin::Pool& Plugin::GetPool(int device, PoolId pool) {
    std::map<PoolId, Pool>& pools = GetDevice(device).pools;
    const auto known = pools.find(pool);
    if (known == pools.end()) throw std::runtime_error("there is no such private pool");
    return known->second;
}

Plugin::Pool& Plugin::AddUser(int device, PoolId pool) {
    Device& owner = GetDevice(device);
    Pool& entry = owner.pools[pool];
    if (!entry.memory) entry.memory = GetThreadPool(device);
    if (!entry.memory) entry.memory = {std::shared_ptr<void>(), &owner.memory};
    ++entry.users;
    return entry;
}

void Plugin::RetainPool(int device, PoolId pool) {
    const std::unique_lock lock = Lock();
    AddUser(device, pool);
}

void Plugin::ReleasePool(int device, PoolId pool) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    Pool over;
    const std::lock_guard lock(mutex_);
    if (--GetPool(device, pool).users != 0) return;
    Device& owner = GetDevice(device);
    over = std::move(owner.pools.extract(pool).mapped());
    for (const auto& entry : over.heaps) owner.retired.push_back(entry.second);
    owner.retired_blocks.insert(owner.retired_blocks.end(), over.kept.begin(), over.kept.end());
    // A capture that failed may not have ended its route.
    const auto ended = std::remove_if(owner.routes.begin(), owner.routes.end(),
                                      [&](const Route& route) { return route.pool == pool; });
    route_count_ -= static_cast<std::size_t>(owner.routes.end() - ended);
    owner.routes.erase(ended, owner.routes.end());
}

int Plugin::CountPoolUsers(int device, PoolId pool) {
    const std::unique_lock lock = Lock();
    return GetPool(device, pool).users;
}

void Plugin::ConfigurePool(int device, PoolId pool,
                           const std::function<void(PoolSettings&)>& change) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    const std::lock_guard lock(mutex_);
    change(GetPool(device, pool).settings);
}

void Plugin::BeginPool(const StreamName& current, PoolId pool, Filter filter) {
    static_cast<void>(devices_.Find(current));  // so that no wait of ours breaks its capture
    const std::unique_lock lock = Lock();
    GetDevice(current.device).routes.push_back({pool, std::move(filter)});
    ++route_count_;
    AddUser(current.device, pool).captured_before = UINT64_MAX;
}

void Plugin::EndPool(int device, PoolId pool) {
    const std::unique_lock lock = Lock();
    std::vector<Route>& routes = GetDevice(device).routes;
    const auto route = std::find_if(routes.rbegin(), routes.rend(),
                                    [&](const Route& open) { return open.pool == pool; });
    if (route == routes.rend()) throw std::runtime_error("nothing is being allocated to that pool");
    routes.erase(std::next(route).base());
    --route_count_;
    GetPool(device, pool).captured_before = serial_ + 1;
}

Plugin::HeapPtr Plugin::FindRoute(const StreamName& stream) {
    const std::vector<Route>& routes = GetDevice(stream.device).routes;
    const auto route = std::find_if(routes.rbegin(), routes.rend(),
                                    [&](const Route& open) { return open.filter(stream); });
    if (route == routes.rend()) return nullptr;
    Pool& pool = GetPool(stream.device, route->pool);
    const auto known = pool.heaps.find(stream.handle);
    if (known != pool.heaps.end()) return known->second;
    auto heap =
        std::make_shared<PrivateHeap>(route->pool, stream.handle, pool.memory, pool.settings);
    return pool.heaps.emplace(stream.handle, std::move(heap)).first->second;
}

std::vector<BlockInfo> Plugin::ListPool(int device, PoolId pool) {
    std::vector<BlockInfo> listed;
    const std::unique_lock lock = Lock();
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
    std::unique_lock lock = Lock();
    const std::map<void*, HeapPtr> heaps = GetPool(device, pool).heaps;
    lock.unlock();
    for (const auto& entry : heaps) entry.second->AwaitFrees();

    for (const BlockInfo& info : blocks) {
        const auto heap = heaps.find(info.stream);
        if (heap == heaps.end() || !heap->second->TakeAt(info))
            throw std::runtime_error("the checkpoint is not of this pool");
        Devices::Lane lane = devices_.Find({info.stream, device, /*lasting=*/false});
        LiveBlock block{info, device, &lane.memory, std::move(lane.timeline), heap->second};
        const std::lock_guard entering(mutex_);
        Enter(block);
    }
    return before;
}

/// A replay may be running on any stream, so the holes go only after a wait for the device.
bool Plugin::ReleaseRetired(int index) {
    std::unique_lock lock = Lock();
    Device& device = GetDevice(index);
    std::vector<std::shared_ptr<void>> blocks = std::exchange(device.retired_blocks, {});
    const std::vector<HeapPtr> heaps = device.retired;
    lock.unlock();
    if (!blocks.empty() && !python::TrySynchronize(device.memory)) {
        lock.lock();
        device.retired_blocks.insert(device.retired_blocks.end(), blocks.begin(), blocks.end());
        return false;
    }
    bool released = !std::exchange(blocks, {}).empty();

    std::vector<std::vector<detail::Range>> holes;
    holes.reserve(heaps.size());
    for (const HeapPtr& heap : heaps) holes.push_back(heap->ListHoles());
    if (heaps.empty() || !python::TrySynchronize(device.memory)) return released;
    for (std::size_t i = 0; i < heaps.size(); ++i)
        released = heaps[i]->Release(holes[i], blocks) || released;

    lock.lock();
    Update(device);  // NCCL must hear of a slab's end before it is freed.
    device.retired.erase(std::remove_if(device.retired.begin(), device.retired.end(),
                                        [](const HeapPtr& heap) { return heap->IsEmpty(); }),
                         device.retired.end());
    lock.unlock();
    return released;
}

bool Plugin::Relieve(MemoryManager& memory) {
    for (const auto& [index, manager] : devices_.ListOpen()) {
        if (manager != &memory) continue;
        const bool released = ReleaseRetired(index);
        const std::unique_lock lock = Lock();
        ++GetDevice(index).ledger.GetStatistics().retries;
        return released;
    }
    return false;
}

}  // namespace drv_gpu_lib::pytorch
