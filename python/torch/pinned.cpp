#include "python/torch/pinned.hpp"

#include <iterator>
#include <utility>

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
    const auto block = std::make_shared<HostBlock>(*FindManager(), bytes);
    const std::lock_guard lock(mutex_);
    KeepIfCaptured(block, current);
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(block->pointer), block);
    statistics_.blocks.Change(1);
    statistics_.bytes.Change(static_cast<std::int64_t>(bytes));
    CountReserved();
    return block->pointer;
}

void Pinned::Free(void* pointer) noexcept {
    if (pointer == nullptr || detail::IsProcessHalted()) return;
    detail::Attempt("freeing a pinned tensor", [&] {
        std::unique_lock lock(mutex_);
        const auto entry = blocks_.extract(reinterpret_cast<std::uintptr_t>(pointer));
        if (!entry) throw InvalidArgument("the pointer is not a live block of this allocator");
        statistics_.blocks.Change(-1);
        statistics_.bytes.Change(-static_cast<std::int64_t>(entry.mapped()->size));
        lock.unlock();
        entry.mapped()->fences = entry.mapped()->recorded.Seal();
    });
}

bool Pinned::RecordStream(const void* address, const StreamName& stream) {
    detail::RequireRunningProcess();
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    const std::lock_guard lock(mutex_);
    const auto after = blocks_.upper_bound(at);
    if (after == blocks_.begin()) return false;
    const auto& [begin, block] = *std::prev(after);
    if (at >= begin + block->size) return false;
    if (!KeepIfCaptured(block, [&] { return stream; }))
        block->recorded.Add(devices_.Find(stream).timeline);
    return true;
}

bool Pinned::KeepIfCaptured(const BlockPtr& block, const std::function<StreamName()>& stream) {
    if (capture_count_ == 0) return false;
    for (auto& [id, pool] : pools_) {
        for (const Filter& filter : pool.filters) {
            if (!filter(stream())) continue;
            pool.kept.push_back(block);
            return true;
        }
    }
    return false;
}

void Pinned::BeginPool(PoolId pool, Filter filter) {
    const std::lock_guard lock(mutex_);
    Pool& entry = pools_[pool];
    entry.filters.push_back(std::move(filter));
    ++entry.users;
    ++capture_count_;
}

void Pinned::EndPool(PoolId pool) {
    const std::lock_guard lock(mutex_);
    const auto entry = pools_.find(pool);
    if (entry == pools_.end() || entry->second.filters.empty()) return;
    entry->second.filters.pop_back();
    --capture_count_;
}

void Pinned::ReleasePool(PoolId pool) {
    if (detail::IsProcessHalted()) return;  // Destructors call this.
    const std::lock_guard lock(mutex_);
    const auto entry = pools_.find(pool);
    if (entry == pools_.end() || --entry->second.users != 0) return;
    for (BlockPtr& block : entry->second.kept) {
        const std::size_t bytes = block->size;
        retired_.Keep(std::move(block), bytes);
    }
    capture_count_ -= entry->second.filters.size();
    pools_.erase(entry);
}

bool Pinned::Relieve() {
    MemoryManager* const memory = FindManager();
    if (memory == nullptr) return false;
    // A graph of any device may be copying.
    return retired_.Release(0, [&] {
        const std::map<int, MemoryManager*> open = devices_.ListOpen();
        return std::all_of(open.begin(), open.end(),
                           [](const auto& entry) { return python::TrySynchronize(*entry.second); });
    });
}

void Pinned::EmptyCache() {
    Relieve();
    if (MemoryManager* const memory = FindManager()) memory->Trim(MemoryType::Shared);
}

void Pinned::CountReserved() {
    if (memory_ == nullptr) return;
    statistics_.reserved.Set(detail::GetState(*memory_).GetReservedBytes(MemoryType::Shared));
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
}

}  // namespace drv_gpu_lib::pytorch
