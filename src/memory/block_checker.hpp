#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "src/memory/block_facts.hpp"
#include "src/pool/pool_set.hpp"

namespace drv_gpu_lib::detail {

/// The checking mode. Each block lies between two guards inside a larger one from the pool. New
/// blocks are filled with one poison, and freed ones with another, under which they sit in a
/// quarantine. A byte that has changed where nobody should write is a fault.
///
/// The lanes and caches see only the larger blocks, so this counts the blocks that users see.
class BlockChecker {
public:
    BlockChecker(DeviceContext& device, PoolSet& pools);

    /// The request to make of the pool in place of `request`.
    [[nodiscard]] static PoolRequest Pad(PoolRequest request) noexcept;

    /// Takes over the pool's block for a padded request, and returns the user's part of it.
    /// `facts` lacks only the pointer, and `owner` is the timeline of its lane. If this throws, the
    /// caller still has the block.
    [[nodiscard]] Block Adopt(PoolGroup& group, const Block& outer, const PoolRequest& padded,
                              BlockFacts facts, const TimelinePtr& stream,
                              const TimelinePtr& owner);

    /// Waits for the block's streams, examines its guards, and puts it in quarantine. A block that
    /// is there already throws InvalidArgument.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order);

    /// Examines every block. The device must be idle. Returns the number of new faults.
    std::size_t CheckAll();
    /// Examines the quarantined blocks and returns them to the pool, oldest first, until at most
    /// `keep` bytes are left. Says whether there were any.
    bool Flush(std::size_t keep = 0);

    /// What Flush would return to the pool of `type`.
    [[nodiscard]] std::size_t GetQuarantined(MemoryType type);
    /// The group of the live block at `pointer`, or null.
    [[nodiscard]] PoolGroup* FindGroup(const void* pointer);
    /// Its owner, as Adopt was given it.
    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer);
    /// `visit` is called under the lock.
    void ForEachLive(const LiveVisitor& visit);

private:
    struct Entry {
        BlockFacts facts;
        PoolGroup* group = nullptr;
        unsigned discards = 0;  ///< Of the group, when the guards were painted.
        Block outer;
        std::size_t guard = 0;
        Allocation view;
        std::unique_ptr<IMapping> mapping;  ///< What the buffer has in place of the outer one.
        Fence prepared;                     ///< After this the guards are in place.
        TimelinePtr owner;
        BlockCounter::Label label = 0;
        bool freed = false;
        bool poisoned = false;

        [[nodiscard]] std::size_t GetPaddedSize() const noexcept;
        [[nodiscard]] LockedCounter& GetCounter() const noexcept;
        /// False while its pool is suspended, and once that has discarded its guards.
        [[nodiscard]] bool CanBeExamined() const noexcept;
    };
    using Faults = std::vector<std::string>;

    /// The bytes at `offset` of the larger block, on the side that has them now.
    [[nodiscard]] static Region GetRegion(const Entry& entry, std::size_t offset) noexcept;
    static void Paint(const Entry& entry, Timeline& stream, std::size_t offset, std::size_t bytes,
                      std::uint8_t value);
    void Examine(const Entry& entry, Faults& faults);
    void ExamineRange(const Entry& entry, std::size_t offset, std::size_t bytes,
                      std::uint8_t expected, const char* fault, Faults& faults);
    static void Report(const Faults& faults) noexcept;

    DeviceContext& device_;
    IBackend& backend_;
    PoolSet& pools_;
    TimelinePtr stream_;  ///< Our own, so that no capture or stalled kernel is in the way.
    std::mutex mutex_;
    std::unordered_map<const void*, Entry> entries_;
    std::deque<const void*> quarantine_;
    std::size_t quarantined_bytes_ = 0;
};

}  // namespace drv_gpu_lib::detail
