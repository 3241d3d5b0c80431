#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "DrvGPU/detail/pool/block_counter.hpp"

namespace drv_gpu_lib::detail {

/// The sum of some accounts, with its exact peak: of all memory, a type, a tag or a MemoryPool.
struct Tally {
    Usage usage;
    /// The room below the peak that no account has as its quota.
    std::size_t room = 0;
    /// For a type, the tally of all memory, which then lists the accounts.
    Tally* whole = nullptr;
    Account* first_listed = nullptr;
    std::size_t listed_count = 0;
    /// Of a tag or a pool.
    std::string name;
    /// The bytes that pipelines have copied under a tag.
    std::atomic<std::size_t> copied{0};
    /// A tag's total count when old tags were last folded.
    std::size_t count_at_fold = 0;
    // While quotas are shared out: the accounts in use, and the bytes that they would like.
    std::size_t claimants = 0;
    std::size_t claimed = 0;
};

/// The tallies of a MemoryPool.
struct PoolTally {
    PoolTally() noexcept {
        for (Tally& tally : by_type) tally.whole = &all;
    }

    Tally all;
    std::array<Tally, kMemoryTypes.size()> by_type;
    PoolTally* next = nullptr;
};

/// Exact totals and peaks over many accounts.
///
/// Note [Quotas]
/// A shared counter would give the exact peak, but threads would queue for its cache line. Instead
/// the room below the peak is shared out as quotas. While every account is within its own, the sum
/// cannot be a new peak. One that goes over gets more from the room that is left; if that is too
/// little, the accounts are locked, summed and given new shares.
///
/// Only *listed* accounts take part in that. One that has not allocated since the last time leaves
/// the list with a quota of 0, so that its next change of any kind comes here. The cost therefore
/// depends on how many streams are busy, not on how many there are.
class UsageLedger {
public:
    struct Totals {
        Usage all;
        std::array<Usage, kMemoryTypes.size()> by_type;
    };
    struct Tag {
        std::string name;
        Usage usage;
        std::size_t copied = 0;
    };

    /// `trace` may be null. Counters must live as long as the ledger is used.
    explicit UsageLedger(ITrace* trace) noexcept;

    /// Of all memory, or of one MemoryPool.
    [[nodiscard]] Totals GetTotals(const PoolTally* pool = nullptr) noexcept;
    /// By name. Those that were folded come last, as one.
    [[nodiscard]] std::vector<Tag> GetTags();
    /// The tag is not folded while this is held.
    [[nodiscard]] std::shared_ptr<std::atomic<std::size_t>> GetCopyCounter(const std::string& tag);
    static constexpr const char* kFoldedTags = "(finished tags)";
    /// Starts the tally of a MemoryPool, which has nothing live, or starts it again. It must live
    /// as long as the ledger is used.
    void OpenPool(PoolTally& pool, std::string name) noexcept;
    [[nodiscard]] std::pair<std::string, Usage> GetPool(const PoolTally& pool);
    /// Reset for one MemoryPool.
    void ResetPool(PoolTally& pool) noexcept;
    /// Clears the sums, lowers the peaks to what is live, and forgets the tags that have nothing.
    void Reset();

private:
    friend class BlockCounter;

    [[nodiscard]] std::shared_ptr<Tally> FindTag(const std::string& name);
    [[nodiscard]] std::vector<std::shared_ptr<Tally>> ListTags();
    void DropFinishedAccounts() noexcept;
    /// Sums up and forgets the tags that have nothing live, and have not been used since the last
    /// time. The caller holds no lock.
    void FoldOldTags();

    /// How many new tags there are between two folds, at least.
    static constexpr std::size_t kTagsPerFold = 1024;

    ITrace* const trace_;
    /// Guards the tallies. Only its holder takes the locks of several accounts.
    alignas(64) SpinLock lock_;
    Tally all_;
    std::array<Tally, kMemoryTypes.size()> by_type_;
    PoolTally* first_pool_ = nullptr;
    Usage folded_;
    std::size_t folded_copies_ = 0;
    std::atomic<bool> fold_is_due_{false};

    std::mutex tags_mutex_;  // may be taken under an account's lock
    std::map<std::string_view, std::shared_ptr<Tally>> tags_;
    std::size_t tags_until_fold_ = kTagsPerFold;
    BlockCounter* first_with_tags_ = nullptr;
};

}  // namespace drv_gpu_lib::detail
