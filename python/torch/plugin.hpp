#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "python/torch/devices.hpp"
#include "python/torch/ledger.hpp"

namespace drv_gpu_lib::pytorch {

/// PyTorch's device memory. The mutex is never held while a manager allocates, frees or waits.
class Plugin final : public IDeviceAllocator {
public:
    explicit Plugin(Devices& devices) noexcept : devices_(devices) {}

    Change Allocate(std::size_t bytes, const StreamName& stream, Context context,
                    bool dedicated) override;
    std::optional<Change> Free(void* pointer, Context context) noexcept override;
    void RecordStream(void* pointer, const StreamName& stream) override;
    void EmptyCache(PoolId pool) override;

    double GetFraction(int device) override;
    void SetFraction(int device, double fraction) override;
    std::size_t GetAvailable(int device) override;
    void OpenToPeer(int device, int peer) override;

    void RetainPool(int device, PoolId pool) override;
    void ReleasePool(int device, PoolId pool) override;
    int CountPoolUsers(int device, PoolId pool) override;
    void ConfigurePool(int device, PoolId pool,
                       const std::function<void(PoolSettings&)>& change) override;
    void BeginPool(const StreamName& current, PoolId pool, Filter filter) override;
    void EndPool(int device, PoolId pool) override;
    std::vector<BlockInfo> ListPool(int device, PoolId pool) override;
    std::vector<BlockInfo> RestorePool(int device, PoolId pool,
                                       const std::vector<BlockInfo>& blocks) override;

    std::optional<BlockInfo> FindBlock(const void* pointer) override;
    std::vector<Segment> ListSegments() override;
    Statistics GetStatistics(int device) override;
    void ResetStatistics(int device, Reset what) override;
    void SetListener(Listener listener) override;

    /// For a shortage: gives back the memory of private pools that are over. True if there was any.
    bool Relieve(MemoryManager& memory);

    /// From now on this thread's tensors on its device, and the private pools that the thread
    /// makes, come from a MemoryPool; with null, from the manager again.
    static void UseOnThisThread(std::shared_ptr<MemoryManager> pool) noexcept;
    /// While this is set, a block that this thread frees outlives each graph that may use it.
    static void KeepFreesForGraphs(bool keep) noexcept;

private:
    using HeapPtr = std::shared_ptr<PrivateHeap>;

    struct LiveBlock {
        BlockInfo info;
        int device = 0;
        MemoryManager* memory = nullptr;
        detail::TimelinePtr stream;
        /// Null outside private pools.
        HeapPtr heap{};
        RecordedStreams recorded{};
        std::uint64_t serial = 0;

        [[nodiscard]] PoolId GetPool() const { return heap ? heap->GetPool() : PoolId(); }
    };
    struct Pool {
        int users = 0;
        PoolSettings settings;
        std::shared_ptr<MemoryManager> memory;
        std::map<void*, HeapPtr> heaps;
        /// Its graphs may use the blocks with a lower serial.
        std::uint64_t captured_before = 0;
        std::vector<std::shared_ptr<void>> kept;
    };
    struct Route {
        PoolId pool;
        Filter filter;
    };
    struct Device {
        Device(int index, MemoryManager& manager, const Listener& listener)
            : memory(manager), ledger(index, manager, listener), budget(manager.GetBudget()) {}

        MemoryManager& memory;
        Ledger ledger;
        /// What a fraction can only lower.
        std::size_t budget;
        std::map<PoolId, Pool> pools;
        std::vector<Route> routes;
        /// What is left of the pools that are over.
        std::vector<HeapPtr> retired;
        std::vector<std::shared_ptr<void>> retired_blocks;
    };

    void Place(LiveBlock& block, const StreamName& stream, StreamRef lane, bool dedicated);
    [[nodiscard]] bool PlaceInSparePool(LiveBlock& block);
    static void Release(LiveBlock& block) noexcept;
    bool ReleaseRetired(int index);
    [[nodiscard]] static std::shared_ptr<MemoryManager> GetThreadPool(int device) noexcept;
    [[nodiscard]] std::unique_lock<std::mutex> Lock();

    // These need the mutex.
    [[nodiscard]] Device& GetDevice(int index);
    [[nodiscard]] Pool& GetPool(int device, PoolId pool);
    [[nodiscard]] HeapPtr FindRoute(const StreamName& stream);
    Pool& AddUser(int device, PoolId pool);
    Change Enter(LiveBlock& block);
    void KeepForGraphs(LiveBlock& block, std::shared_ptr<void>& kept);
    static void Update(Device& device);

    Devices& devices_;
    std::atomic<std::size_t> route_count_{0};

    std::mutex mutex_;
    Listener listener_;
    std::map<int, Device> by_index_;
    std::unordered_map<const void*, LiveBlock> blocks_;
    std::uint64_t serial_ = 0;
};

}  // namespace drv_gpu_lib::pytorch
