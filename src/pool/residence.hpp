#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "src/pool/type_pool.hpp"

namespace drv_gpu_lib::detail {

/// Where the Device memory of a MemoryPool is: on the device, or suspended. Thread-safe.
///
/// A suspended pool keeps its chunks, and so its addresses and all its records; only the pages
/// behind them change. No chunk is added while TypePool::IsSuspended, and none is released but
/// under this class's mutex, so Suspend and Resume work on them with no lock of the pool. They hold
/// the mutex while they copy, and nothing but another of the two waits for it.
class Residence {
public:
    /// `host` is the Shared pool. The saved contents count as reserved by it, outside its budget.
    Residence(TypePool& device, TypePool& host) noexcept : device_(device), host_(host) {}

    /// Throws what Suspend would, before anything has changed. False if there is nothing to do.
    [[nodiscard]] bool NeedsSuspend(SuspendMode mode);
    /// All or nothing. No work is using the pool, and its gate is closed.
    /// Discard treats the `spared` bytes as OnHost does.
    void Suspend(SuspendMode mode, const std::vector<Range>& spared);
    /// All or nothing, under the same conditions as Suspend.
    void Resume();

    [[nodiscard]] std::optional<SuspendMode> GetMode() const noexcept;
    [[nodiscard]] std::size_t GetSuspendedBytes() const noexcept { return suspended_bytes_; }
    /// Changes whenever the contents are lost.
    [[nodiscard]] unsigned GetDiscardCount() const noexcept { return discards_; }
    /// The host memory that waits for the next Suspend.
    [[nodiscard]] std::size_t GetSpareBytes() const noexcept {
        const bool saves = GetMode() != SuspendMode::Discard || spares_;
        return device_.IsSuspended() && saves ? 0 : stock_bytes_.load();
    }
    /// Whether kernels may be using some of the pool.
    [[nodiscard]] bool IsReachable() const noexcept {
        return spares_ || GetMode().value_or(SuspendMode::OnHost) == SuspendMode::OnHost;
    }

    /// TypePool::Release, unless the pool is suspended.
    std::size_t ReleaseDevice(std::size_t wanted);
    std::size_t ReleaseSpare();
    /// For a suspended pool that nobody can resume: gives up what has been freed, and at last all.
    void Dissolve();

private:
    /// A part of a chunk, and where it is saved.
    struct Piece {
        std::size_t offset = 0;
        std::size_t bytes = 0;
        std::size_t stock = 0;
        std::size_t stock_offset = 0;
    };
    using Chunks = std::vector<Chunk*>;
    class Eviction;

    // These need the mutex.
    [[nodiscard]] std::vector<Event> StartSaving(const Chunks& chunks, SuspendMode mode);
    void SaveOnly(const Chunks& chunks, std::vector<Range> spared);
    void AddStock(std::size_t bytes, std::size_t still_needed);
    void DropStockFrom(std::size_t index) noexcept;
    void CopyPieces(const Chunk& chunk, bool to_host);
    void MapOnHost(const Chunks& chunks, Eviction& eviction, const std::vector<Event>& saved);
    void Restore(const Chunks& chunks, Eviction& eviction);
    void Conclude(std::optional<SuspendMode> mode, const Chunks& chunks) noexcept;

    static constexpr int kResident = -1;

    TypePool& device_;
    TypePool& host_;
    std::atomic<int> mode_{kResident};
    std::atomic<std::size_t> suspended_bytes_{0};
    std::atomic<std::size_t> stock_bytes_{0};
    std::atomic<unsigned> discards_{0};
    /// It is discarded, but for some chunks that are on the host.
    std::atomic<bool> spares_{false};

    std::shared_mutex mutex_;
    TimelinePtr stream_;
    /// Host memory, kept for the next time since it is slow to make: pinned blocks that the chunks
    /// fill in a row, or with `mappable_` the host pages of each chunk.
    std::vector<Chunk> stock_;
    bool mappable_ = false;
    std::map<const void*, std::vector<Piece>> saved_;  // by the address of the chunk
};

}  // namespace drv_gpu_lib::detail
