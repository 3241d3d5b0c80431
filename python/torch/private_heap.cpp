#include "python/torch/private_heap.hpp"

#include <algorithm>
#include <utility>

namespace drv_gpu_lib::pytorch {
namespace {

std::size_t FindPageSize(MemoryManager& manager) {
    const auto* const memory = manager.GetBackend().Find<IVirtualMemory>();
    const bool wanted = detail::GetState(manager).GetOptions().virtual_memory.value_or(true);
    return memory == nullptr || !wanted ? 0 : memory->GetPageSize();
}

/// The sizes of PyTorch's segments, which the authors of its custom allocators expect.
std::size_t GetSlabSize(std::size_t bytes) noexcept {
    if (bytes < kMiB) return 2 * kMiB;
    return bytes < 10 * kMiB ? 20 * kMiB : detail::AlignUp(bytes, 2 * kMiB);
}

}  // namespace

PrivateHeap::PrivateHeap(PoolId pool, void* stream, std::shared_ptr<MemoryManager> memory,
                         PoolSettings settings)
    : pool_(std::move(pool)),
      stream_(stream),
      memory_(std::move(memory)),
      settings_(std::move(settings)),
      page_(settings_.allocate ? 0 : FindPageSize(*memory_)) {}

PrivateHeap::Range PrivateHeap::Allocate(std::size_t bytes) {
    if (bytes > memory_->GetBackend().GetDeviceInfo().total_memory)
        throw OutOfMemory("cannot allocate " + FormatBytes(bytes) + ": the device has less");
    std::unique_lock lock(mutex_);
    for (;;) {
        if (const std::optional<Range> block = Take(bytes)) return *block;
        Grow(bytes, lock);
    }
}

std::size_t PrivateHeap::GetForeignGrowth(std::size_t bytes) const noexcept {
    return settings_.allocate ? GetSlabSize(bytes) : 0;
}

std::optional<PrivateHeap::Range> PrivateHeap::TryAllocate(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    return bytes > heap_.GetFreeBytes() ? std::nullopt : Take(bytes);
}

std::optional<PrivateHeap::Range> PrivateHeap::Take(std::size_t bytes) {
    const detail::Zone zone = detail::GetZone(bytes);
    detail::NodeId hole = heap_.Find(zone, bytes, /*thorough=*/true);
    if (hole == 0) {
        ReturnFinished();
        hole = heap_.Find(zone, bytes, /*thorough=*/true);
    }
    if (hole == 0) return std::nullopt;
    // The end of a run is the last choice: it is the only hole that growth can add to.
    const auto is_inner = [&](detail::NodeId id) {
        const Range free = heap_[id].GetRange();
        const auto& [begin, run] = *FindRun(free.begin);
        return !run.pages || free.End() != begin + run.size;
    };
    if (!is_inner(hole)) {
        if (const detail::NodeId inner = heap_.FindIf(zone, bytes, kUnlimited, is_inner))
            hole = inner;
    }
    const Range block{heap_[hole].Address(), settings_.no_split ? heap_[hole].Size() : bytes, zone};
    heap_[heap_.Take(hole, block.begin, block.size)].state = detail::BlockState::Held;
    return block;
}

PrivateHeap::Run PrivateHeap::MakeRun(std::size_t bytes, std::size_t held) const {
    static std::atomic<int> runs_made{0};
    Run run{nullptr, nullptr, detail::GetZone(bytes), GetSlabSize(bytes), ++runs_made};
    if (settings_.allocate) {
        run.slab = settings_.allocate(run.size, stream_);
    } else if (page_ == 0) {
        const auto buffer =
            memory_->AllocateBuffer(run.size, {MemoryType::Device, {}, MemoryFlags::Dedicated});
        run.slab = {buffer, buffer->Data()};
    } else {
        run.size = detail::AlignUp(bytes, page_);
        // The end of a full run is wasted. But there may be a thousand pools, and a process has no
        // addresses for that many devices.
        const std::size_t least = run.zone == detail::Zone::Small ? kGiB : 16 * kGiB;
        const std::size_t room = std::min(std::max(least, 64 * std::max(held, run.size)),
                                          memory_->GetBackend().GetDeviceInfo().total_memory);
        run.pages =
            memory_->AllocateGrowable(settings_.no_split ? run.size : std::max(room, run.size));
        run.pages->Resize(run.size);
    }
    return run;
}

void PrivateHeap::Grow(std::size_t bytes, std::unique_lock<std::mutex>& lock) {
    const detail::Zone zone = detail::GetZone(bytes);
    Run* best = nullptr;
    Range added{0, kUnlimited, zone};
    std::size_t held = 0;
    for (auto& [begin, run] : runs_) {
        held += run.size;
        if (!run.pages || run.growing || run.zone != zone) continue;
        const std::uintptr_t end = begin + run.size;
        const std::size_t missing = detail::AlignUp(bytes - heap_.GetFreeBefore(end), page_);
        if (missing >= added.size || run.size + missing > run.pages->GetMaxSize()) continue;
        best = &run;
        added = {end, missing, zone};
    }

    if (best == nullptr) {
        lock.unlock();
        Run run = MakeRun(bytes, held);
        added = {reinterpret_cast<std::uintptr_t>(run.pages ? run.pages->Data() : run.slab.get()),
                 run.size, zone};
        lock.lock();
        runs_.emplace(added.begin, std::move(run));
        if (settings_.allocate) new_foreign_run_ = true;
    } else {
        best->growing = true;
        lock.unlock();
        try {
            best->pages->Resize(best->size + added.size);
        } catch (...) {
            lock.lock();
            best->growing = false;
            throw;
        }
        lock.lock();
        best->growing = false;
        best->size += added.size;
    }
    heap_.Add(added, /*join_left=*/best != nullptr, /*join_right=*/false, 0);
}

void PrivateHeap::Free(std::uintptr_t address, detail::FenceSet fences) {
    const std::lock_guard lock(mutex_);
    if (fences.IsEmpty()) {
        Return(address);
    } else {
        pending_.push_back({address, std::move(fences)});
    }
}

void PrivateHeap::Return(std::uintptr_t address) noexcept {
    heap_.Release(heap_.Lookup(address), 0);
}

void PrivateHeap::ReturnFinished() {
    detail::FenceSet all;
    for (const Pending& block : pending_) all.Add(block.fences);
    all.Poll();
    const auto finish = [&](const Pending& block) {
        if (!block.fences.Reached()) return false;
        Return(block.address);
        return true;
    };
    pending_.erase(std::remove_if(pending_.begin(), pending_.end(), finish), pending_.end());
}

void PrivateHeap::AwaitFrees() {
    detail::FenceSet all;
    std::unique_lock lock(mutex_);
    for (const Pending& block : pending_) all.Add(block.fences);
    lock.unlock();
    detail::GetState(*memory_).GetDevice().Await(all);
    lock.lock();
    ReturnFinished();
}

PrivateHeap::Runs::iterator PrivateHeap::FindRun(std::uintptr_t address) {
    const auto after = runs_.upper_bound(address);
    if (after == runs_.begin()) return runs_.end();
    const auto run = std::prev(after);
    return address < run->first + run->second.size ? run : runs_.end();
}

bool PrivateHeap::TakeAt(const BlockInfo& block) {
    const std::lock_guard lock(mutex_);
    const auto run = FindRun(block.address);
    if (run == runs_.end()) return false;
    const detail::NodeId hole = heap_.FindFreeBefore(run->first + run->second.size);
    if (hole == 0 || heap_[hole].Address() > block.address)
        throw std::runtime_error("a block of the checkpoint is still in use on another stream");
    heap_[heap_.Take(hole, block.address, block.size)].state = detail::BlockState::Held;
    return true;
}

std::vector<PrivateHeap::Range> PrivateHeap::ListHoles() {
    AwaitFrees();
    std::vector<Range> holes;
    const std::lock_guard lock(mutex_);
    heap_.ForEachFree([&](detail::NodeId id) { holes.push_back(heap_[id].GetRange()); });
    return holes;
}

bool PrivateHeap::Release(const std::vector<Range>& holes,
                          std::vector<std::shared_ptr<void>>& slabs) {
    Runs leaving;
    bool hollowed = false;
    const std::lock_guard lock(mutex_);
    for (const Range& hole : holes) {
        const auto entry = FindRun(hole.begin);
        if (entry == runs_.end()) continue;
        Run& run = entry->second;
        if (hole.size == run.size) {
            heap_.Remove(heap_.FindFreeAfter(hole.begin), hole.begin, hole.size);
            slabs.push_back(run.slab);
            leaving.insert(runs_.extract(entry));
        } else if (run.pages) {
            const std::size_t dropped = detail::ManagerState::Hollow(detail::GetPages(*run.pages),
                                                                     hole, run.size - run.hollowed);
            run.hollowed += dropped;
            hollowed = hollowed || dropped != 0;
        }
    }
    return hollowed || !leaving.empty();
}

bool PrivateHeap::IsEmpty() {
    const std::lock_guard lock(mutex_);
    return runs_.empty();
}

void PrivateHeap::ListRuns(std::map<std::uintptr_t, Segment>& runs, std::vector<Range>& slabs) {
    const std::lock_guard lock(mutex_);
    for (const auto& [begin, run] : runs_) {
        runs[begin] = {0,       begin, run.size,   run.zone == detail::Zone::Small, pool_,
                       stream_, begin, run.serial, settings_.allocate != nullptr};
        if (!run.pages) slabs.push_back({begin, run.size, run.zone});
    }
}

}  // namespace drv_gpu_lib::pytorch
