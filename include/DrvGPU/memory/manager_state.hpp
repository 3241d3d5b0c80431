#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/diagnostics/tags.hpp"
#include "DrvGPU/memory/memory_options.hpp"
#include "DrvGPU/memory/storage.hpp"
#include "DrvGPU/pool/pool_set.hpp"

namespace drv_gpu_lib::detail {

class BlockChecker;
class BlockLog;

/// What a MemoryManager and its buffers share, so that they can die in any order. The common
/// allocation and free are inline; everything else is compiled once.
class ManagerState : public std::enable_shared_from_this<ManagerState> {
public:
    ManagerState(IBackend* backend, MemoryOptions options);
    ManagerState(const ManagerState&) = delete;
    ManagerState& operator=(const ManagerState&) = delete;
    ~ManagerState();

    [[nodiscard]] void* AllocateRaw(std::size_t size, StreamRef stream) {
        const TimelinePtr* const known = stream.IsDefault() ? &default_stream_ : stream.Peek();
        if (known != nullptr && IsPlain() && open_tags.load(std::memory_order_relaxed) == 0) {
            if (void* const pointer = pools_->AllocateQuickly(**known, size)) return pointer;
        }
        return AllocateRaw(size, {MemoryType::Device, stream});
    }
    [[nodiscard]] void* AllocateRaw(std::size_t size, const AllocationOptions& options);

    /// With `stream` null, on the stream of the allocation.
    void FreeRaw(void* pointer, const StreamRef* stream) noexcept {
        const TimelinePtr* known = nullptr;
        if (stream != nullptr) known = stream->IsDefault() ? &default_stream_ : stream->Peek();
        const bool quick = IsPlain() && (stream == nullptr || known != nullptr) &&
                           pools_->FreeQuickly(pointer, known == nullptr ? nullptr : known->get());
        if (!quick) FreeRawSlowly(pointer, stream);
    }

    void FreeRaw(void* pointer, const std::vector<StreamRef>& streams) noexcept;

    [[nodiscard]] std::shared_ptr<Storage> AllocateStorage(std::size_t size,
                                                           const AllocationOptions& options);
    /// For the end of a storage from AllocateStorage.
    void FreeStorage(void* pointer, std::size_t size, const FenceSet& fences,
                     bool recycle) noexcept;
    /// The same for later. It keeps the pools alive, and nothing else.
    [[nodiscard]] Storage::LateRelease MakeLateFree(const Block& block, std::size_t size);

    [[nodiscard]] IBackend& GetBackend() const noexcept { return *backend_; }
    [[nodiscard]] Usage GetUsage();
    [[nodiscard]] std::size_t GetReservedBytes() const noexcept {
        return pools_->GetReserved().Get();
    }
    [[nodiscard]] MemoryStatistics GetSnapshot();
    void ResetStatistics();

    [[nodiscard]] std::size_t GetAvailable(MemoryType type);
    [[nodiscard]] std::size_t GetBudget(MemoryType type);
    void SetBudget(MemoryType type, std::size_t bytes);
    void Reserve(std::size_t bytes, MemoryType type);
    std::size_t Trim(MemoryType type, std::size_t keep);
    void Synchronize();
    [[nodiscard]] bool Owns(const void* pointer);
    std::size_t Check();

    /// The manager is going: reports its leaks, and keeps no more than its buffers need.
    void Abandon() noexcept;

private:
    using ShortageCallback = decltype(MemoryOptions::on_out_of_memory);

    struct Placement {
        PoolBlock block;
        MemoryType type;
    };

    /// Whether no check, trace or tag needs to see allocations, and drivers may be called.
    [[nodiscard]] bool IsPlain() const noexcept {
        return inspected_.load(std::memory_order_relaxed) == 0 && !IsProcessHalted();
    }

    [[nodiscard]] TimelinePtr Admit(const AllocationOptions& options, std::size_t size);
    [[nodiscard]] Placement Allocate(std::size_t size, const AllocationOptions& options,
                                     const TimelinePtr& stream, BlockState owner);
    /// `size` is the caller's; in checking mode `request` is for more.
    [[nodiscard]] Placement Place(std::size_t size, const PoolRequest& request,
                                  const AllocationOptions& options, const TimelinePtr& stream);
    [[nodiscard]] PoolBlock PlaceOrAsk(Shortage shortage, const PoolRequest& request,
                                       const TimelinePtr& stream);
    [[nodiscard]] std::string DescribeShortage(std::size_t size, MemoryType type,
                                               const std::string& reason);
    void FreeRawSlowly(void* pointer, const StreamRef* stream) noexcept;
    void Free(void* pointer, const FreeOrder& order);
    /// Gives back what is idle, without waiting for anything.
    void Shrink() noexcept;
    [[nodiscard]] TypePool& GetPool(MemoryType type);
    [[nodiscard]] UsageLedger::Totals GetTotals();
    /// The `most` largest live blocks, in words. With `leaks`, only the raw ones, with their sum.
    [[nodiscard]] std::string DescribeLargest(std::size_t most, bool leaks);

    std::shared_ptr<IBackend> backend_;
    TimelinePtr default_stream_;
    MemoryOptions options_;
    /// Null once the manager has gone: what it refers to may have gone too.
    std::shared_ptr<ShortageCallback> on_out_of_memory_;
    SpinLock callback_lock_;
    /// The manager has gone and no arena has allocated since, so nothing needs a cache.
    std::atomic<bool> shrinking_{false};
    std::atomic<std::size_t> freed_since_shrink_{0};
    std::shared_ptr<PoolSet> pools_;
    /// The blocks that the log follows, plus one if every allocation must be seen.
    std::atomic<std::size_t> inspected_{0};
    ByType<std::atomic<std::size_t>> misses_at_reset_;
    std::unique_ptr<BlockLog> log_;
    std::unique_ptr<BlockChecker> checker_;  // null unless checking
};

}  // namespace drv_gpu_lib::detail
