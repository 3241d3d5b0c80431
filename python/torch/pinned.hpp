#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "python/common/until_idle.hpp"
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
        std::vector<Filter> filters;
        std::vector<BlockPtr> kept;
    };

    [[nodiscard]] MemoryManager* FindManager();
    // These need the mutex.
    bool KeepIfCaptured(const BlockPtr& block, const std::function<StreamName()>& stream);
    void CountReserved();

    Devices& devices_;
    python::UntilIdle retired_;

    std::mutex mutex_;
    MemoryManager* memory_ = nullptr;
    std::map<std::uintptr_t, BlockPtr> blocks_;
    std::map<PoolId, Pool> pools_;
    std::size_t capture_count_ = 0;
    PinnedStatistics statistics_;
};

}  // namespace drv_gpu_lib::pytorch
