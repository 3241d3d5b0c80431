#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "DrvGPU/detail/order/memory_holder.hpp"
#include "DrvGPU/detail/pool/lane.hpp"
#include "DrvGPU/detail/pool/pool_block.hpp"
#include "DrvGPU/detail/storage/storage.hpp"
#include "DrvGPU/detail/system/thread_state.hpp"
#include "DrvGPU/memory/memory_options.hpp"

namespace drv_gpu_lib::detail {

class BlockChecker;
class GrowablePages;
class PoolGroup;
class PoolSet;
class TypePool;

/// What a MemoryManager and its buffers share, so that they can die in any order. Every door
/// allocates by Allocate. A hit in the stream's lane is inline, and everything else is compiled.
class DRVGPU_API ManagerState final : public IMemoryHolder,
                                      public std::enable_shared_from_this<ManagerState> {
public:
    struct Placement {
        PoolBlock block;
        MemoryType type = MemoryType::Device;
        /// For a buffer: its stream's lane, which is pinned for it.
        Lane* lane = nullptr;
    };

    [[nodiscard]] static std::shared_ptr<ManagerState> Create(IBackend* backend,
                                                              MemoryOptions options);
    ManagerState(IBackend* backend, MemoryOptions options);
    ManagerState(const ManagerState&) = delete;
    ManagerState& operator=(const ManagerState&) = delete;
    ~ManagerState() override;

    /// The manager's own pools. Every call below that takes a `front` also takes a MemoryPool's.
    [[nodiscard]] PoolFront& GetMain() const noexcept;
    [[nodiscard]] PoolFront& OpenPool(std::string name, bool graphs_share_memory);
    /// For the end of the MemoryManager or MemoryPool that has `front`.
    void Close(PoolFront& front) noexcept;

    /// `owner` is Raw or Buffer.
    [[nodiscard, gnu::always_inline]] Placement Allocate(PoolFront& front, std::size_t size,
                                                         const AllocationOptions& options,
                                                         BlockState owner) {
        return AllocateOr(front, size, options, owner, [&]() __attribute__((always_inline)) {
            return AllocateSlowly(front, size,
                                  {options.type, options.stream, options.flags, options.alignment},
                                  owner);
        });
    }
    /// A raw block if the stream's lane has one, and else null. It never waits.
    [[nodiscard]] void* TryAllocate(std::size_t size, StreamRef stream) {
        return AllocateOr(GetMain(), size, {MemoryType::Device, stream}, BlockState::Raw,
                          [] { return Placement(); })
            .block.pointer;
    }

    /// Frees a raw block. With `stream` null, on the stream of the allocation.
    [[gnu::always_inline]] void Free(PoolFront& front, void* pointer,
                                     const StreamRef* stream) noexcept {
        if (IsProcessHalted()) return;
        const StreamKey key =
            stream != nullptr ? device_.FindForFree(*stream) : StreamKey{this_thread.stream_slot};
        Lane* const lane = front.lanes[IndexOf(MemoryType::Device)].GetForFree(key.slot);
        if (lane == nullptr || !lane->FreeInOrder(pointer, stream != nullptr ? &key : nullptr)) {
            FreeSlowly(front, pointer, stream != nullptr ? std::optional(*stream) : std::nullopt);
        }
    }
    void FreeAfter(PoolFront& front, void* pointer, const std::vector<StreamRef>& streams) noexcept;
    /// Frees a raw block after `fences`, and uses none of their handles, which may be gone.
    void FreeBehind(void* pointer, const FenceSet& fences) noexcept;

    /// Frees the block of a buffer that has pinned `lane`.
    void FreeBuffer(const CarvedBlock& block, std::size_t size, const FenceSet& fences,
                    bool handle_escaped, Lane& lane) noexcept;
    /// The same for later. It keeps the pools alive, and nothing else.
    [[nodiscard]] Storage::LateRelease MakeLateFree(const Block& block, std::size_t size,
                                                    const Lane& lane);
    /// For the pin of a buffer that may have been allocated after the manager had gone.
    void KeepForPin(Lane& lane) noexcept;

    /// Whether the block of a buffer was allocated in the capture that `stream` is in.
    [[nodiscard]] bool IsFromCapture(const void* pointer, const Lane& lane, Timeline& stream);

    /// The block of a buffer of no bytes, and the `pages` that Resize takes.
    [[nodiscard]] Placement AllocateGrowable(PoolFront& front, std::size_t max_bytes,
                                             StreamRef stream, GrowablePages*& pages);
    void Resize(Storage& storage, GrowablePages& pages, std::size_t bytes);
    /// Gives back the whole chunks in an unused `hole`, and returns their bytes. The buffer is
    /// never resized again. It has been counted with `counted` bytes so far.
    static std::size_t Hollow(GrowablePages& pages, const Range& hole, std::size_t counted);

    void Suspend(PoolFront& front, SuspendMode mode, const std::vector<Range>& spared = {});
    /// In the safest mode that the device has.
    void Suspend(PoolFront& front);
    void Resume(PoolFront& front);
    [[nodiscard]] static std::optional<SuspendMode> GetSuspendMode(PoolFront& front) noexcept;
    [[nodiscard]] PrivatePoolStatistics GetPoolSnapshot(PoolFront& front);
    [[nodiscard]] DeviceContext& GetDevice() const noexcept { return device_; }
    [[nodiscard]] IBackend& GetBackend() const noexcept { return *backend_; }
    [[nodiscard]] const MemoryOptions& GetOptions() const noexcept { return options_; }
    /// For the main `front`, these and Trim and Owns cover the MemoryPools too.
    [[nodiscard]] Usage GetUsage(PoolFront& front);
    [[nodiscard]] MemoryStatistics GetSnapshot(PoolFront& front);
    void ResetStatistics(PoolFront& front);
    [[nodiscard]] std::size_t GetReservedBytes(PoolFront& front) const noexcept;
    [[nodiscard]] std::size_t GetReservedBytes(MemoryType type) const noexcept;
    /// The chunks of Device memory that blocks are carved from, in no order.
    [[nodiscard]] std::vector<Range> ListChunks() const;
    /// What TagStatistics::copied_bytes shows for a tag.
    [[nodiscard]] std::shared_ptr<std::atomic<std::size_t>> GetCopyCounter(const std::string& tag);

    [[nodiscard]] std::size_t GetAvailable(MemoryType type);
    [[nodiscard]] std::size_t GetBudget(MemoryType type);
    void SetBudget(MemoryType type, std::size_t bytes);
    /// Runs `allocate` as if the Device budget were at most `bytes`. Other threads are not limited.
    void WithinBudget(std::size_t bytes, const std::function<void()>& allocate);
    /// The Device memory that is reserved and not in use.
    [[nodiscard]] std::size_t GetIdleBytes() const;
    void Reserve(PoolFront& front, std::size_t bytes, MemoryType type);
    std::size_t Trim(PoolFront& front, MemoryType type, std::size_t keep);
    void Synchronize();
    [[nodiscard]] bool Owns(PoolFront& front, const void* pointer);
    std::size_t Check();

    void ReleaseIdle(bool wait) override;
    [[nodiscard]] std::string DescribeHolding() override;

private:
    using ShortageCallback = decltype(MemoryOptions::on_out_of_memory);

    struct Target;

    /// Null for the main one.
    [[nodiscard]] PoolGroup* FindPrivate(PoolFront& front) const noexcept;

    /// The hit in the stream's lane, or else what `miss` gives.
    template <typename Miss>
    [[nodiscard, gnu::always_inline]] Placement AllocateOr(PoolFront& front, std::size_t size,
                                                           const AllocationOptions& options,
                                                           BlockState owner, Miss miss) {
        if (size - 1 < front.carving_limit.load(std::memory_order_relaxed) &&
            options.flags == MemoryFlags::Default && IndexOf(options.type) < front.lanes.size() &&
            IsPowerOfTwo(options.alignment) && options.alignment <= kGiB && !IsProcessHalted()) {
            const StreamKey stream = device_.FindForAllocation(options.stream, options.type);
            if (Lane* const lane = front.lanes[IndexOf(options.type)].Get(
                    stream.slot, LaneTable::ChooseFor(size))) {
                const bool for_buffer = owner == BlockState::Buffer;
                if (!for_buffer) this_thread.stream_slot = stream.slot;
                const CarvedBlock block = lane->Allocate(
                    stream, {size, options.alignment, this_thread.tag, options.flags, owner},
                    /*pin=*/for_buffer, /*caught_up=*/false);
                if (block.pointer != nullptr)
                    return {{{block.pointer}, block.node}, options.type, lane};
            }
        }
        return miss();
    }

    /// For a miss, and for a request with flags, of no bytes, in a capture, or that may be wrong.
    [[nodiscard]] Placement AllocateSlowly(PoolFront& front, std::size_t size,
                                           const AllocationOptions& options, BlockState owner);
    /// Checks the request against its stream and pool.
    [[nodiscard]] Target Aim(PoolGroup& group, const AllocationOptions& options);
    /// These give a pinned lane. `size` is the caller's; in checking mode `request` is for more.
    [[nodiscard]] Placement Place(std::size_t size, const PoolRequest& request, MemoryType type,
                                  const Target& target);
    [[nodiscard]] Placement PlaceOrAsk(Shortage shortage, const PoolRequest& request,
                                       const Target& target);
    static void Zero(Placement& placed, std::size_t size, const Target& target);
    /// Repeats `attempt` while it throws OutOfMemory and the application frees memory.
    void AskUntil(Shortage shortage, const std::function<void()>& attempt);
    /// Runs `attempt`, which takes memory from the driver all or nothing, with every remedy.
    void WithRoom(Shortage shortage, const std::function<void()>& attempt);
    void FreeSlowly(PoolFront& front, void* pointer, std::optional<StreamRef> stream) noexcept;
    /// Adds what the free of a raw block must wait for if it names no stream.
    void OrderOnOwnStream(void* pointer, PoolGroup& first, FenceSet& fences);
    void FreeRaw(void* pointer, FreeOrder order, PoolGroup& first);
    void FreeOrThrow(void* pointer, const FreeOrder& order, PoolGroup& group, Lane* likely);
    void ReleaseBuffer(void* pointer, std::size_t size, const FreeOrder& order, PoolGroup& group,
                       Lane* likely) noexcept;
    /// The manager and its pools have gone: reports the leaks, and keeps only what buffers need.
    void Abandon() noexcept;
    std::size_t ReleaseAbove(MemoryType type, std::size_t keep);
    /// Lets go of what has finished, without waiting.
    void Tidy() noexcept;
    /// Gives back what is idle, without waiting for anything.
    void Shrink() noexcept;
    /// Throws InvalidArgument for a type that there is not.
    [[nodiscard]] static MemoryType CheckType(MemoryType type);
    [[nodiscard]] PrivatePoolStatistics DescribePool(PoolGroup& group);
    [[nodiscard]] UsageLedger& GetLedger();
    [[nodiscard]] std::string DescribeShortage(std::size_t size, MemoryType type,
                                               const std::string& reason);
    /// The `most` largest live blocks, in words. With `leaks`, only the raw ones, with their sum.
    [[nodiscard]] std::string DescribeLargest(std::size_t most, bool leaks);

    std::shared_ptr<IBackend> backend_;
    DeviceContext& device_;
    MemoryOptions options_;
    /// Null once the manager has gone: what it refers to may have gone too.
    std::shared_ptr<ShortageCallback> on_out_of_memory_;
    SpinLock callback_lock_;
    /// The MemoryManager and its MemoryPools that are left.
    std::atomic<std::size_t> owners_{1};
    std::atomic<bool> abandoned_{false};
    /// The manager has gone and no arena has allocated since, so nothing needs a cache.
    std::atomic<bool> shrinking_{false};
    std::atomic<std::size_t> freed_since_shrink_{0};
    std::shared_ptr<ITrace> trace_;  // null unless tracing
    std::shared_ptr<void> copy_tracing_;
    std::shared_ptr<PoolSet> pools_;
    ByType<std::atomic<std::size_t>> misses_at_reset_;
    std::unique_ptr<BlockChecker> checker_;  // null unless checking
};

}  // namespace drv_gpu_lib::detail
