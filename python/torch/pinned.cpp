#include "python/torch/pinned.hpp"

#include <iterator>
#include <utility>

#include "python/common/library_blocks.hpp"

namespace drv_gpu_lib::pytorch {

struct Pinned::HostBlock {
    HostBlock(MemoryManager& manager, std::size_t bytes)
        : memory(manager), size(bytes), pointer(manager.Allocate(bytes, {MemoryType::Shared})) {}
    HostBlock(const HostBlock&) = delete;
    HostBlock& operator=(const HostBlock&) = delete;
    ~HostBlock() { detail::GetState(memory).FreeBehind(pointer, fences); }

    MemoryManager& memory;
    const std::size_t size;
    void* const pointer;
    RecordedStreams recorded;
    detail::FenceSet fences;
    /// The pool of the capture that allocated it, until a copy uses it.
    std::optional<PoolId> unused_in;
};

MemoryManager* Pinned::FindManager() {
    detail::RequireRunningProcess();
    const std::lock_guard lock(mutex_);
    if (memory_ == nullptr) {
        const std::map<int, MemoryManager*> open = devices_.ListOpen();
        if (!open.empty()) memory_ = open.begin()->second;
    }
    return memory_;
}

void* Pinned::Allocate(std::size_t bytes, const std::function<StreamName()>& current) {
    if (bytes == 0) return nullptr;
    if (FindManager() == nullptr) static_cast<void>(devices_.Get(current().device));
    const std::optional<PoolId> capture = FindCapture(current);
    BlockPtr block = capture ? TakeUnused(*capture, bytes) : nullptr;
    const bool fresh = !block;
    if (fresh) block = std::make_shared<HostBlock>(*FindManager(), bytes);
    const std::lock_guard lock(mutex_);
    if (Pool* const pool = FindPool(capture); pool != nullptr && fresh) pool->kept.push_back(block);
    block->unused_in = capture;
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(block->pointer), block);
    statistics_.blocks.Change(1);
    statistics_.bytes.Change(static_cast<std::int64_t>(block->size));
    CountReserved();
    return block->pointer;
}

Pinned::BlockPtr Pinned::TakeUnused(const PoolId& pool, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    Pool* const entry = FindPool(pool);
    if (entry == nullptr) return nullptr;
    const auto best = entry->unused.lower_bound(bytes);
    return best == entry->unused.end() ? nullptr : std::move(entry->unused.extract(best).mapped());
}

void Pinned::Free(void* pointer) noexcept {
    if (pointer == nullptr || detail::IsProcessHalted()) return;
    detail::Attempt("freeing a pinned tensor", [&] {
        decltype(blocks_)::node_type entry;
        std::unique_lock lock(mutex_);
        entry = blocks_.extract(reinterpret_cast<std::uintptr_t>(pointer));
        if (!entry) throw InvalidArgument("the pointer is not a live block of this allocator");
        const BlockPtr& block = entry.mapped();
        statistics_.blocks.Change(-1);
        statistics_.bytes.Change(-static_cast<std::int64_t>(block->size));
        if (Pool* const pool = FindPool(block->unused_in)) {
            pool->unused.emplace(block->size, block);
            return;
        }
        lock.unlock();
        block->fences = block->recorded.Seal();
    });
}

bool Pinned::RecordStream(const void* address, const StreamName& stream) {
    detail::RequireRunningProcess();
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    const std::optional<PoolId> capture = FindCapture([&] { return stream; });
    const std::lock_guard lock(mutex_);
    const auto after = blocks_.upper_bound(at);
    if (after == blocks_.begin()) return false;
    const auto& [begin, block] = *std::prev(after);
    if (at >= begin + block->size) return false;
    block->unused_in.reset();
    if (Pool* const pool = FindPool(capture)) {
        pool->kept.push_back(block);
    } else {
        block->recorded.Add(devices_.FindTimeline(stream));
    }
    return true;
}

std::optional<PoolId> Pinned::FindCapture(const std::function<StreamName()>& stream) {
    if (capture_count_ == 0) return std::nullopt;
    std::vector<std::pair<PoolId, std::shared_ptr<const Filter>>> filters;
    {
        const std::lock_guard lock(mutex_);
        for (const auto& [id, pool] : pools_) {
            for (const auto& filter : pool.filters) filters.emplace_back(id, filter);
        }
    }
    for (const auto& [id, filter] : filters) {
        if ((*filter)(stream())) return id;
    }
    return std::nullopt;
}

Pinned::Pool* Pinned::FindPool(const std::optional<PoolId>& pool) {
    const auto entry = pool ? pools_.find(*pool) : pools_.end();
    return entry == pools_.end() ? nullptr : &entry->second;
}

void Pinned::BeginPool(PoolId pool, Filter filter) {
    const auto shared = std::make_shared<const Filter>(std::move(filter));
    const std::lock_guard lock(mutex_);
    Pool& entry = pools_[pool];
    entry.filters.push_back(shared);
    ++entry.users;
    ++capture_count_;
}

void Pinned::EndPool(PoolId pool) {
    std::shared_ptr<const Filter> ended;
    const std::lock_guard lock(mutex_);
    Pool* const entry = FindPool(pool);
    if (entry == nullptr || entry->filters.empty()) return;
    ended = entry->filters.back();
    entry->filters.pop_back();
    --capture_count_;
}

void Pinned::ReleasePool(PoolId pool) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    decltype(pools_)::node_type over;
    const std::lock_guard lock(mutex_);
    Pool* const entry = FindPool(pool);
    if (entry == nullptr || --entry->users != 0) return;
    retired_.insert(retired_.end(), entry->kept.begin(), entry->kept.end());
    capture_count_ -= entry->filters.size();
    over = pools_.extract(pool);
}

bool Pinned::Relieve() {
    detail::RequireRunningProcess();
    std::vector<BlockPtr> leaving;
    std::unique_lock lock(mutex_);
    leaving.swap(retired_);
    lock.unlock();
    if (leaving.empty()) return false;
    // A graph of any device may be copying.
    const std::map<int, MemoryManager*> open = devices_.ListOpen();
    if (std::all_of(open.begin(), open.end(),
                    [](const auto& entry) { return python::TrySynchronize(*entry.second); })) {
        return true;
    }
    lock.lock();
    retired_.insert(retired_.end(), leaving.begin(), leaving.end());
    return false;
}

void Pinned::EmptyCache() {
    Relieve();
    if (MemoryManager* const memory = FindManager()) memory->Trim(MemoryType::Shared);
    const std::lock_guard lock(mutex_);
    CountReserved();
}

void Pinned::CountReserved() {
    if (memory_ == nullptr) return;
    const std::int64_t before = statistics_.reserved.current;
    statistics_.reserved.Set(detail::GetState(*memory_).GetReservedBytes(MemoryType::Shared));
    statistics_.growths += statistics_.reserved.current > before ? 1 : 0;
    statistics_.releases += statistics_.reserved.current < before ? 1 : 0;
}

std::vector<BlockInfo> Pinned::ListBlocks() {
    detail::RequireRunningProcess();
    std::vector<BlockInfo> listed;
    const std::lock_guard lock(mutex_);
    listed.reserve(blocks_.size());
    for (const auto& [address, block] : blocks_)
        listed.push_back({address, block->size, block->size});
    return listed;
}

PinnedStatistics Pinned::GetStatistics() {
    detail::RequireRunningProcess();
    const std::lock_guard lock(mutex_);
    CountReserved();
    return statistics_;
}

void Pinned::ResetStatistics(Reset what) {
    detail::RequireRunningProcess();
    const std::lock_guard lock(mutex_);
    CountReserved();
    for (Count* const count : {&statistics_.blocks, &statistics_.bytes, &statistics_.reserved})
        ResetCount(*count, what);
    if (what == Reset::Sums) statistics_.growths = statistics_.releases = 0;
}

}  // namespace drv_gpu_lib::pytorch
