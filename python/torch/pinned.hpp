#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "python/torch/devices.hpp"

namespace drv_gpu_lib::pytorch {

/// PyTorch's pinned memory. It is the Shared memory of the first device that was open.
class Pinned final : public IPinnedAllocator {
public:
    explicit Pinned(Devices& devices) noexcept : devices_(devices) {}

    void* Allocate(std::size_t bytes, const std::function<StreamName()>& current) override;
    void Free(void* pointer) noexcept override;
    bool RecordStream(const void* address, const StreamName& stream) override;
    void EmptyCache() override;

    void BeginPool(PoolId pool, Filter filter) override;
    void EndPool(PoolId pool) override;
    void ReleasePool(PoolId pool) override;

    std::vector<BlockInfo> ListBlocks() override;
    PinnedStatistics GetStatistics() override;
    void ResetStatistics(Reset what) override;

    /// For a shortage: frees what graphs that have gone were keeping. True if there was any.
    bool Relieve();

private:
    /// Its end frees the memory.
    struct HostBlock;
    using BlockPtr = std::shared_ptr<HostBlock>;
    struct Pool {
        int users = 0;
        std::vector<std::shared_ptr<const Filter>> filters;
        std::vector<BlockPtr> kept;
        /// Those of `kept` that were freed with no copy, by size. Its captures may have them again.
        std::multimap<std::size_t, BlockPtr> unused;
    };

    [[nodiscard]] MemoryManager* FindManager();
    /// The pool whose capture has the stream.
    [[nodiscard]] std::optional<PoolId> FindCapture(const std::function<StreamName()>& stream);
    [[nodiscard]] BlockPtr TakeUnused(const PoolId& pool, std::size_t bytes);
    // These need the mutex.
    [[nodiscard]] Pool* FindPool(const std::optional<PoolId>& pool);
    void CountReserved();

    Devices& devices_;
    std::atomic<std::size_t> capture_count_{0};

    std::mutex mutex_;
    MemoryManager* memory_ = nullptr;
    std::map<std::uintptr_t, BlockPtr> blocks_;
    std::map<PoolId, Pool> pools_;
    /// What graphs that have gone were keeping. Their last replays may still be running.
    std::vector<BlockPtr> retired_;
    PinnedStatistics statistics_;
};

}  // namespace drv_gpu_lib::pytorch
