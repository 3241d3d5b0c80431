#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/detail/core/trace.hpp"
#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"

namespace drv_gpu_lib::detail {

class UsageLedger;
struct Tally;

/// Counts of requested bytes.
struct Usage {
    std::size_t live_bytes = 0;
    std::size_t live_count = 0;
    std::size_t total_bytes = 0;
    std::size_t total_count = 0;
    std::size_t peak_bytes = 0;
};

/// One BlockCounter's part of a Tally. See Note [Quotas] in src/pool/usage_ledger.hpp.
struct Account {
    Account(SpinLock& guard, Tally& of, Tally* in = nullptr) noexcept
        : lock(guard), tally(of), pool(in) {}

    /// These two give true if the ledger must hear of it.
    [[nodiscard]] bool Add(std::size_t bytes) noexcept {
        live_bytes += bytes;
        total_bytes += bytes;
        ++live_count;
        ++total_count;
        highest = std::max(highest, live_bytes);
        return live_bytes > quota;
    }
    [[nodiscard]] bool Subtract(std::size_t bytes) noexcept {
        assert(live_bytes >= bytes && live_count != 0);
        const bool due = live_bytes > quota;
        live_bytes -= bytes;
        --live_count;
        return due;
    }

    std::size_t live_bytes = 0;
    std::size_t live_count = 0;
    std::size_t total_bytes = 0;
    std::size_t total_count = 0;
    std::size_t highest = 0;  ///< Of `live_bytes`, since the quotas were last shared out.
    std::size_t quota = 0;    ///< 0 unless it is listed.

    SpinLock& lock;
    Tally& tally;
    Tally* const pool;  ///< That of its MemoryPool, or null.
    Usage reported;     ///< What the tally has of it.
    bool listed = false;
    Account* next_listed = nullptr;
};

/// Counts the blocks of one lane or cache, in all and by tag, and reports them to the trace. Its
/// owner guards it with the lock that it has for the blocks, so counting adds no atomic operation.
class BlockCounter {
public:
    /// Stands for a block's tag and its row in the trace; 0 if it has neither.
    using Label = std::uint32_t;
    /// What is left for Publish to do, in bits.
    using Due = unsigned;

    /// `pool` is the tally of a MemoryPool, or null.
    BlockCounter(UsageLedger& ledger, MemoryType type, Tally* pool, SpinLock& lock) noexcept;
    BlockCounter(const BlockCounter&) = delete;
    BlockCounter& operator=(const BlockCounter&) = delete;
    ~BlockCounter() = default;

    /// Does all of the next Add that can fail. `tag` may be null. Says whether it needs a label.
    [[nodiscard, gnu::always_inline]] bool Prepare(const std::string* tag) {
        if (tag == nullptr && trace_ == nullptr) return false;
        const bool same =
            tag == nullptr ? next_tag_ == nullptr : next_tag_ != nullptr && next_tag_->name == *tag;
        if (!same || spare_label_ == 0) PrepareLabel(tag);
        return true;
    }

    /// `stream` is a timeline's serial.
    [[nodiscard, gnu::always_inline]] Label Add(std::size_t bytes, bool labelled,
                                                std::uint64_t stream, Due& due) noexcept {
        if (account_.Add(bytes)) due |= kSettle;
        if (!labelled) return 0;
        const Label label = spare_label_;
        LabelEntry& entry = labels_[label - 1];
        spare_label_ = entry.next_spare;
        entry.tag = next_tag_;
        if (next_tag_ != nullptr && next_tag_->account.Add(bytes)) due |= MarkDue(*next_tag_);
        if (trace_ != nullptr) due |= TraceAllocation(entry, bytes, stream);
        return label;
    }

    /// `stream` is that of the free, or kOwnStream.
    [[gnu::always_inline]] void Subtract(std::size_t bytes, Label label, std::uint64_t stream,
                                         Due& due) noexcept {
        if (account_.Subtract(bytes)) due |= kSettle;
        if (label == 0) return;
        LabelEntry& entry = labels_[label - 1];
        if (entry.tag != nullptr && entry.tag->account.Subtract(bytes)) due |= MarkDue(*entry.tag);
        if (trace_ != nullptr) due |= TraceFree(entry, bytes, stream);
        entry.next_spare = std::exchange(spare_label_, label);
    }

    /// Must follow an Add or a Subtract that left something due, with no lock held.
    DRVGPU_API void Publish(Due due) noexcept;

    [[nodiscard]] const Account& GetAccount() const noexcept { return account_; }
    [[nodiscard]] std::string_view GetTag(Label label) const noexcept {
        const TagAccount* const tag = label == 0 ? nullptr : labels_[label - 1].tag;
        return tag == nullptr ? std::string_view() : tag->name;
    }

    static constexpr std::uint64_t kOwnStream = UINT64_MAX;

private:
    friend class UsageLedger;

    static constexpr Due kSettle = 1;
    static constexpr Due kWriteTrace = 2;

    struct TagAccount {
        std::string_view name;
        Account account;
        std::shared_ptr<Tally> tally;  ///< It holds the name.
        bool due = false;
        TagAccount* next_due = nullptr;
    };
    struct LabelEntry {
        TagAccount* tag = nullptr;
        Label next_spare = 0;
        TraceMark mark;
        std::uint64_t stream = 0;
    };

    DRVGPU_API void PrepareLabel(const std::string* tag);
    [[nodiscard]] DRVGPU_API Due TraceAllocation(LabelEntry& entry, std::size_t bytes,
                                                 std::uint64_t stream) noexcept;
    [[nodiscard]] DRVGPU_API Due TraceFree(const LabelEntry& entry, std::size_t bytes,
                                           std::uint64_t stream) noexcept;
    [[nodiscard]] TraceRow MakeRow(const LabelEntry& entry, std::size_t bytes,
                                   std::uint64_t stream) const noexcept;
    /// Forgets the tags that it has no live block of, and nothing left to report.
    void DropFinishedTags() noexcept;

    [[nodiscard]] Due MarkDue(TagAccount& tag) noexcept {
        if (!std::exchange(tag.due, true)) tag.next_due = std::exchange(due_tags_, &tag);
        return kSettle;
    }

    ITrace* const trace_;
    Account account_;
    TagAccount* next_tag_ = nullptr;  // that of the last Prepare
    Label spare_label_ = 0;
    std::vector<LabelEntry> labels_;
    TagAccount* due_tags_ = nullptr;
    UsageLedger& ledger_;
    const MemoryType type_;
    std::unordered_map<std::string_view, TagAccount> tags_;
    bool known_to_ledger_ = false;
    BlockCounter* next_with_tags_ = nullptr;
};

}  // namespace drv_gpu_lib::detail
