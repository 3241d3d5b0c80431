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

/// PyTorch's device memory. The mutex is never held while a manager allocates, frees or waits, or
/// while a function of PyTorch's runs or is destroyed.
class Plugin final : public IDeviceAllocator {
public:
    explicit Plugin(Devices& devices) noexcept : devices_(devices) {}

    Change Allocate(Request request) override;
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
    std::map<PoolId, Counts> GetPrivateReserved(int device) override;
    void ResetStatistics(int device, Reset what) override;
    void SetListener(Listener listener) override;

    /// For a shortage: gives back the memory of private pools that are over. True if there was any.
    bool Relieve(MemoryManager& memory);

    /// Until it is closed, the requests of a scope on the pool's device come from the pool.
    [[nodiscard]] Scope OpenScope(std::shared_ptr<MemoryPool> pool);
    void CloseScope(Scope scope);
    /// While this is set, a block that this thread frees outlives each graph that may use it.
    static void KeepFreesForGraphs(bool keep) noexcept;

private:
    using HeapPtr = std::shared_ptr<PrivateHeap>;
    /// The MemoryPool of a scope, or null.
    using Home = std::shared_ptr<MemoryPool>;

    /// Holds the mutex, and tells the listener what has happened when it lets go.
    class Guard {
    public:
        explicit Guard(Plugin& plugin) : plugin_(plugin) {
            detail::RequireRunningProcess();
            plugin_.mutex_.lock();
        }
        Guard(const Guard&) = delete;
        Guard& operator=(const Guard&) = delete;
        ~Guard() {
            if (plugin_.notices_.due.empty()) {
                plugin_.mutex_.unlock();
            } else {
                plugin_.UnlockAndNotify();
            }
        }

    private:
        Plugin& plugin_;
    };

    struct LiveBlock {
        BlockInfo info;
        int device = 0;
        MemoryManager* memory = nullptr;
        detail::TimelinePtr stream{};
        Home home{};
        /// Null outside private pools.
        HeapPtr heap{};
        RecordedStreams recorded{};
        std::uint64_t serial = 0;

        [[nodiscard]] PoolId GetPool() const { return heap ? heap->GetPool() : PoolId(); }
    };
    struct Pool {
        int users = 0;
        PoolSettings settings;
        /// By stream and home. The graphs of all models may share a private pool, and one model's
        /// memory must not leave the device with another's.
        std::map<std::pair<void*, Home>, HeapPtr> heaps;
        /// Its graphs may use the blocks with a lower serial.
        std::uint64_t captured_before = 0;
        std::vector<std::shared_ptr<void>> kept;
    };
    struct Route {
        PoolId pool;
        std::shared_ptr<const Filter> filter;
    };
    /// The live blocks of one home. They are not counted while it is suspended.
    struct Residents {
        std::size_t count = 0;
        bool suspended = false;
    };
    struct Device {
        Device(int index, MemoryManager& manager, Notices& notices)
            : memory(manager), ledger(index, manager, notices) {}

        MemoryManager& memory;
        Ledger ledger;
        std::map<PoolId, Pool> pools;
        std::vector<Route> routes;
        std::map<const MemoryPool*, Residents> homes;
        /// What is left of the pools that are over.
        std::vector<HeapPtr> retired;
        std::vector<std::shared_ptr<void>> retired_blocks;
    };

    [[nodiscard]] Home FindHome(Scope scope, int device);
    [[nodiscard]] HeapPtr FindRoute(const StreamName& stream, const Home& home);
    static void Place(LiveBlock& block, const AllocationOptions& options);
    void PlaceWithinFraction(LiveBlock& block, const AllocationOptions& options);
    [[nodiscard]] bool PlaceInSparePool(LiveBlock& block);
    static void Release(LiveBlock& block) noexcept;
    bool ReleaseRetired(int index);
    void UnlockAndNotify() noexcept;

    // These need the mutex.
    [[nodiscard]] Device& GetDevice(int index);
    /// Up to date; null if it is not open, since opening it would make a context there.
    [[nodiscard]] Ledger* FindLedger(int index);
    [[nodiscard]] Pool& GetPool(int device, PoolId pool);
    Change Enter(LiveBlock& block);
    Change Leave(const LiveBlock& block);
    void KeepForGraphs(LiveBlock& block, std::shared_ptr<void>& kept);
    [[nodiscard]] static bool IsStale(const Device& device) noexcept;
    void Update(Device& device);

    Devices& devices_;
    std::atomic<std::size_t> route_count_{0};
    std::atomic<bool> has_fractions_{false};

    std::mutex mutex_;
    Notices notices_;
    std::map<int, Device> by_index_;
    std::map<int, double> fractions_;
    std::map<Scope, Home> scopes_;
    std::unordered_map<const void*, LiveBlock> blocks_;
    std::uint64_t serial_ = 0;
};

}  // namespace drv_gpu_lib::pytorch
