#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "src/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// The memory behind a block of OwnBlocks. Its end gives that memory back.
class Backing {
public:
    Backing() = default;
    Backing(const Backing&) = delete;
    Backing& operator=(const Backing&) = delete;
    virtual ~Backing() = default;

    /// Hears of the block's free, in a call that may use the streams of `fences`. True if the
    /// backing may end at once, without waiting for them.
    [[nodiscard]] virtual bool TakeBack(const FenceSet& /*fences*/) { return false; }
    /// Whether its address would survive a Suspend.
    [[nodiscard]] virtual bool HasPages() const noexcept { return true; }
    /// The chunks that are this block's alone.
    virtual void ForEachChunk(const ChunkVisitor& /*visit*/) {}
};

/// The blocks that neither a lane nor the cache may recycle: shareable ones, growable ones, and
/// those of graphs. It counts them, and ends each backing after the block's last use. The checking
/// mode does not guard them. Thread-safe.
class OwnBlocks {
public:
    struct Source {
        void* pointer = nullptr;
        std::shared_ptr<Backing> backing;
        TimelinePtr stream;
        /// The capture that it was allocated in.
        std::optional<std::uint64_t> capture;
    };

    explicit OwnBlocks(const PoolContext& context) : context_(context), counter_(context) {}

    [[nodiscard]] LockedCounter& GetCounter() noexcept { return counter_; }

    /// `request` has the size, the tag and the owner.
    void Add(Source source, const PoolRequest& request);
    /// Counts a live block with another size, as a free and an allocation.
    void Recount(const void* pointer, std::size_t bytes);
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order);
    /// Ends the backings of freed blocks whose work is done. Returns the bytes of those that were
    /// not allocated in a capture. Unless `thorough`, it stops after a few that are busy.
    std::size_t Release(bool thorough);
    [[nodiscard]] std::size_t CountFreed();

    [[nodiscard]] bool IsEmpty() const noexcept { return count_ == 0; }
    /// The stream of a live block.
    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer);
    /// For an allocation that names `stream` in that capture: offers to their backings the blocks
    /// that were freed in it by calls which could not use the handle.
    void TakeBackUnnamed(const Timeline& stream, std::uint64_t capture);
    /// The freed bytes that wait for the device fence.
    void MeasureUnfenced(UnfencedBytes& bytes);
    [[nodiscard]] std::optional<std::uint64_t> FindCapture(const void* pointer);
    /// Whether every live block would keep its address through a Suspend.
    [[nodiscard]] bool HavePages();
    void ForEachChunk(const ChunkVisitor& visit);
    void CollectFences(FenceSet& fences, bool live_too);
    void MeasureIdle(IdleMemory& idle);
    /// `visit` is called under a lock.
    void ForEachLive(const LiveVisitor& visit);

private:
    struct Entry {
        Source source;
        BlockState owner = BlockState::Raw;
        std::size_t size = 0;
        BlockCounter::Label label = 0;
        FenceSet fences;
        /// It was freed, and its backing has yet to hear of that.
        bool untold = false;
    };
    using Entries = std::list<Entry>;

    const PoolContext& context_;
    LockedCounter counter_;
    std::atomic<std::size_t> count_{0};  // live or freed

    std::mutex mutex_;
    Entries live_;
    Entries freed_;
    std::unordered_map<const void*, Entries::iterator> by_pointer_;
};

}  // namespace drv_gpu_lib::detail
