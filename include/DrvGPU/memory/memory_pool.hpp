#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

struct MemoryPoolOptions {
    /// Graphs that allocate from the pool reuse each other's freed blocks. That is a promise to
    /// replay them one at a time, and to read a graph's results before another one runs.
    bool graphs_share_memory = false;
};

/// A part of a MemoryManager with addresses and pages of its own. It is counted, budgeted and
/// traced with that manager, and allocates as fast. Its Device memory can be suspended as a whole.
///
/// The pool, its manager and its memory may die in any order, and the manager's Free takes the
/// pool's pointers too. All calls are thread-safe.
class MemoryPool {
public:
    /// `name` is for the statistics and the trace; by default "pool 1", "pool 2" and so on.
    explicit MemoryPool(MemoryManager& memory, std::string name = {},
                        MemoryPoolOptions options = {})
        : memory_(memory, std::move(name), options.graphs_share_memory) {}

    /// For whatever takes a MemoryManager, such as Buffer<T>, CudaMemoryResource or a pipeline. It
    /// allocates from this pool, and its statistics, Trim and Owns are this pool's. The budgets are
    /// the whole manager's.
    // NOLINTNEXTLINE(google-explicit-constructor): a pool stands wherever a manager does.
    operator MemoryManager&() noexcept { return memory_; }

    /// These are as the manager's.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, unsigned int flags = 0) {
        return memory_.Allocate(size_bytes, flags);
    }
    [[nodiscard]] void* Allocate(std::size_t size_bytes, StreamRef stream) {
        return memory_.Allocate(size_bytes, stream);
    }
    [[nodiscard]] void* Allocate(std::size_t size_bytes, const AllocationOptions& options) {
        return memory_.Allocate(size_bytes, options);
    }
    void Free(void* ptr) noexcept { memory_.Free(ptr); }
    void Free(void* ptr, StreamRef stream) noexcept { memory_.Free(ptr, stream); }
    void FreeAfter(void* ptr, const std::vector<StreamRef>& streams) noexcept {
        memory_.FreeAfter(ptr, streams);
    }
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(
        std::size_t size, MemoryType type = MemoryType::Device) {
        return memory_.AllocateBuffer(size, type);
    }
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(std::size_t size,
                                                                StreamRef stream) {
        return memory_.AllocateBuffer(size, stream);
    }
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(std::size_t size,
                                                                const AllocationOptions& options) {
        return memory_.AllocateBuffer(size, options);
    }
    [[nodiscard]] std::shared_ptr<GrowableBuffer> AllocateGrowable(std::size_t max_bytes,
                                                                   StreamRef stream = {}) {
        return memory_.AllocateGrowable(max_bytes, stream);
    }
    void Reserve(std::size_t bytes, MemoryType type = MemoryType::Device) {
        memory_.Reserve(bytes, type);
    }
    [[nodiscard]] IBackend& GetBackend() const noexcept { return memory_.GetBackend(); }

    /// Waits for the device, and gives the pool's Device memory back while its addresses stay. The
    /// blocks remain live, and leave the Device budget; no budget limits the saved contents.
    /// Until Resume the pool allocates no Device memory. Suspending again in that mode does
    /// nothing.
    ///
    /// Throws Unsupported where the addresses cannot be kept, OutOfMemory if the host has no room,
    /// and InvalidArgument if it is suspended in another mode. Nothing has then changed.
    void Suspend(SuspendMode mode) { GetState().Suspend(memory_.front_, mode); }
    /// In the mode OnHost, in which a stray kernel does no harm; in Keep, where the device lacks
    /// that.
    void Suspend() { GetState().Suspend(memory_.front_); }
    /// Suspends in the mode Discard, but the given bytes keep their contents and stay usable, as in
    /// OnHost. Each pair is a start and a size. They may overlap, or lie outside the pool.
    void DiscardExcept(const std::vector<std::pair<const void*, std::size_t>>& spared) {
        std::vector<detail::Range> ranges;
        ranges.reserve(spared.size());
        for (const auto& [begin, size] : spared)
            ranges.push_back({reinterpret_cast<std::uintptr_t>(begin), size});
        GetState().Suspend(memory_.front_, SuspendMode::Discard, ranges);
    }
    /// Brings the memory back to the device, at the same addresses; if it is there, does nothing.
    /// After OutOfMemory the pool is still suspended, and this can be tried again.
    void Resume() { GetState().Resume(memory_.front_); }
    /// Empty unless it is suspended.
    [[nodiscard]] std::optional<SuspendMode> GetSuspendMode() const noexcept {
        return detail::ManagerState::GetSuspendMode(memory_.front_);
    }
    [[nodiscard]] bool IsSuspended() const noexcept { return GetSuspendMode().has_value(); }

    /// These three are as the manager's, for this pool alone. Trim also gives back the host memory
    /// that a Suspend has left for the next.
    [[nodiscard]] PrivatePoolStatistics GetSnapshot() const {
        return GetState().GetPoolSnapshot(memory_.front_);
    }
    std::size_t Trim(std::size_t keep = 0) { return memory_.Trim(keep); }
    [[nodiscard]] bool Owns(const void* ptr) const { return memory_.Owns(ptr); }

private:
    [[nodiscard]] detail::ManagerState& GetState() const noexcept { return *memory_.state_; }

    MemoryManager memory_;
};

}  // namespace drv_gpu_lib
