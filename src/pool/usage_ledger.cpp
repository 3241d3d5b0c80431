#include "src/pool/usage_ledger.hpp"

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {
namespace {

// All of these need the ledger's lock, and that of any account that they are given.

Tally& GetRoot(Tally& tally) noexcept {
    return tally.whole != nullptr ? *tally.whole : tally;
}

template <typename Visit>
void ForEachTally(Account& account, Visit visit) noexcept {
    visit(account.tally);
    if (account.tally.whole != nullptr) visit(*account.tally.whole);
    if (account.pool == nullptr) return;
    visit(*account.pool);
    visit(*account.pool->whole);
}

template <typename Visit>
void ForEachListed(Tally& root, Visit visit) noexcept {
    for (Account* account = root.first_listed; account != nullptr; account = account->next_listed) {
        visit(*account);
    }
}

/// Brings the sums up to date, and says whether the account has allocated since the last time.
bool Report(Account& account) noexcept {
    const Usage before = account.reported;
    account.reported = {account.live_bytes, account.live_count, account.total_bytes,
                        account.total_count};
    ForEachTally(account, [&](Tally& tally) {
        tally.usage.live_bytes += account.live_bytes - before.live_bytes;
        tally.usage.live_count += account.live_count - before.live_count;
        tally.usage.total_bytes += account.total_bytes - before.total_bytes;
        tally.usage.total_count += account.total_count - before.total_count;
        tally.claimants = tally.claimed = 0;
    });
    return account.total_count != before.total_count;
}

/// Each account in use gets what it has lately needed, if that fits, and a share of the rest. Half
/// of the rest is kept back, for those that go over.
void Grant(Account& account) noexcept {
    bool fits = true;
    ForEachTally(account, [&](const Tally& tally) {
        fits = fits && tally.claimed <= tally.usage.peak_bytes - tally.usage.live_bytes;
    });
    std::size_t share = kUnlimited;
    ForEachTally(account, [&](const Tally& tally) {
        const std::size_t free = tally.usage.peak_bytes - tally.usage.live_bytes;
        const std::size_t rest = free - (fits ? tally.claimed : 0);
        share = std::min(share, tally.claimants == 1 ? rest : rest / 2 / tally.claimants);
    });
    std::size_t extra = share + (fits ? account.highest - account.live_bytes : 0);
    ForEachTally(account, [&](const Tally& tally) { extra = std::min(extra, tally.room); });
    ForEachTally(account, [&](Tally& tally) { tally.room -= extra; });
    account.quota = account.live_bytes + extra;
}

/// Makes the sums and peaks under `root` exact, and shares out the room anew. The caller may
/// already hold the lock `held`. With `unlist_all` no account keeps a quota.
void Rebalance(Tally& root, const SpinLock* held, bool unlist_all = false) noexcept {
    ForEachListed(root, [&](Account& account) {
        if (&account.lock != held) account.lock.lock();
        account.listed = Report(account) && !unlist_all;
    });
    ForEachListed(root, [&](Account& account) {
        ForEachTally(account, [&](Tally& tally) {
            tally.usage.peak_bytes = std::max(tally.usage.peak_bytes, tally.usage.live_bytes);
            tally.room = tally.usage.peak_bytes - tally.usage.live_bytes;
            tally.claimants += account.listed ? 1 : 0;
            tally.claimed += account.listed ? account.highest - account.live_bytes : 0;
        });
    });
    for (Account** link = &root.first_listed; *link != nullptr;) {
        Account& account = **link;
        if (account.listed) {
            Grant(account);
            link = &account.next_listed;
        } else {
            account.quota = 0;
            *link = account.next_listed;
            --root.listed_count;
        }
        account.highest = account.live_bytes;
        if (&account.lock != held) account.lock.unlock();
    }
}

void Settle(Account& account) noexcept {
    Tally& root = GetRoot(account.tally);
    if (!account.listed) {
        if (account.live_count == account.reported.live_count &&
            account.total_count == account.reported.total_count) {
            return;
        }
        account.listed = true;
        account.quota = account.reported.live_bytes;
        account.next_listed = std::exchange(root.first_listed, &account);
        ++root.listed_count;
    }
    if (account.live_bytes <= account.quota) return;
    const std::size_t needed = account.live_bytes - account.quota;
    std::size_t room = kUnlimited;
    ForEachTally(account, [&](const Tally& tally) { room = std::min(room, tally.room); });
    if (needed > room) {
        Rebalance(root, &account.lock);
        return;
    }
    const std::size_t extra = needed + ((room - needed) / root.listed_count);
    ForEachTally(account, [&](Tally& tally) { tally.room -= extra; });
    account.quota += extra;
}

void Clear(Tally& tally) noexcept {
    tally.usage = {tally.usage.live_bytes, tally.usage.live_count, 0, 0, tally.usage.live_bytes};
    tally.room = 0;
    tally.copied = 0;
}

void Clear(PoolTally& pool) noexcept {
    Clear(pool.all);
    for (Tally& tally : pool.by_type) Clear(tally);
}

}  // namespace

UsageLedger::UsageLedger(ITrace* trace) noexcept : trace_(trace) {
    for (Tally& tally : by_type_) tally.whole = &all_;
}

UsageLedger::Totals UsageLedger::GetTotals(const PoolTally* pool) noexcept {
    const std::lock_guard lock(lock_);
    Rebalance(all_, nullptr);
    Totals totals{(pool != nullptr ? pool->all : all_).usage, {}};
    for (std::size_t i = 0; i < by_type_.size(); ++i)
        totals.by_type[i] = (pool != nullptr ? pool->by_type : by_type_)[i].usage;
    return totals;
}

std::vector<UsageLedger::Tag> UsageLedger::GetTags() {
    std::vector<Tag> tags;
    for (const std::shared_ptr<Tally>& tally : ListTags()) {
        std::unique_lock lock(lock_);
        Rebalance(*tally, nullptr);
        const Usage usage = tally->usage;
        lock.unlock();
        if (usage.live_count != 0 || usage.total_count != 0)
            tags.push_back({tally->name, usage, tally->copied});
    }
    std::unique_lock lock(lock_);
    const Usage folded = folded_;
    const std::size_t copied = folded_copies_;
    lock.unlock();
    if (folded.total_count != 0) tags.push_back({kFoldedTags, folded, copied});
    return tags;
}

std::shared_ptr<std::atomic<std::size_t>> UsageLedger::GetCopyCounter(const std::string& tag) {
    const std::lock_guard lock(tags_mutex_);
    const std::shared_ptr<Tally> tally = FindTag(tag);
    return {tally, &tally->copied};
}

void UsageLedger::FoldOldTags() {
    std::vector<std::shared_ptr<Tally>> old = ListTags();
    std::size_t live = 0;
    const auto stays = [&](const std::shared_ptr<Tally>& tally) {
        const std::lock_guard lock(lock_);
        Rebalance(*tally, nullptr, /*unlist_all=*/true);
        const Usage& usage = tally->usage;
        live += usage.live_count != 0 ? 1 : 0;
        return std::exchange(tally->count_at_fold, usage.total_count) != usage.total_count ||
               usage.live_count != 0;
    };
    old.erase(std::remove_if(old.begin(), old.end(), stays), old.end());
    DropFinishedAccounts();
    {
        const std::lock_guard lock(tags_mutex_);
        tags_until_fold_ = std::max(kTagsPerFold, live);
        for (std::shared_ptr<Tally>& tally : old) {
            // An account or a snapshot may have taken it since.
            if (tally.use_count() != 2 || tags_.erase(tally->name) == 0) tally.reset();
        }
    }
    const std::lock_guard lock(lock_);
    for (const std::shared_ptr<Tally>& tally : old) {
        if (!tally) continue;
        folded_.total_bytes += tally->usage.total_bytes;
        folded_.total_count += tally->usage.total_count;
        folded_.peak_bytes = std::max(folded_.peak_bytes, tally->usage.peak_bytes);
        folded_copies_ += tally->copied;
    }
}

void UsageLedger::DropFinishedAccounts() noexcept {
    std::unique_lock lock(tags_mutex_);
    BlockCounter* counter = first_with_tags_;
    lock.unlock();
    for (; counter != nullptr; counter = counter->next_with_tags_) counter->DropFinishedTags();
}

void UsageLedger::OpenPool(PoolTally& pool, std::string name) noexcept {
    ResetPool(pool);
    const std::lock_guard lock(lock_);
    if (pool.all.name.empty()) pool.next = std::exchange(first_pool_, &pool);
    pool.all.name.swap(name);
}

std::pair<std::string, Usage> UsageLedger::GetPool(const PoolTally& pool) {
    const std::lock_guard lock(lock_);
    Rebalance(all_, nullptr);
    return {pool.all.name, pool.all.usage};
}

void UsageLedger::ResetPool(PoolTally& pool) noexcept {
    const std::lock_guard lock(lock_);
    Rebalance(all_, nullptr, /*unlist_all=*/true);
    Clear(pool);
}

void UsageLedger::Reset() {
    for (const std::shared_ptr<Tally>& tally : ListTags()) {
        const std::lock_guard lock(lock_);
        Rebalance(*tally, nullptr, /*unlist_all=*/true);
        Clear(*tally);
    }
    {
        const std::lock_guard lock(lock_);
        Rebalance(all_, nullptr, /*unlist_all=*/true);
        Clear(all_);
        for (Tally& tally : by_type_) Clear(tally);
        for (PoolTally* pool = first_pool_; pool != nullptr; pool = pool->next) Clear(*pool);
        folded_ = {};
        folded_copies_ = 0;
    }
    DropFinishedAccounts();
    const std::lock_guard lock(tags_mutex_);
    for (auto tag = tags_.begin(); tag != tags_.end();) {
        tag = tag->second.use_count() == 1 ? tags_.erase(tag) : std::next(tag);
    }
}

std::shared_ptr<Tally> UsageLedger::FindTag(const std::string& name) {
    if (const auto known = tags_.find(name); known != tags_.end()) return known->second;
    auto tally = std::make_shared<Tally>();
    tally->name = name;
    tags_.emplace(tally->name, tally);
    if (--tags_until_fold_ == 0) {
        tags_until_fold_ = kTagsPerFold;
        fold_is_due_ = true;
    }
    return tally;
}

std::vector<std::shared_ptr<Tally>> UsageLedger::ListTags() {
    std::vector<std::shared_ptr<Tally>> tallies;
    const std::lock_guard lock(tags_mutex_);
    tallies.reserve(tags_.size());
    for (const auto& entry : tags_) tallies.push_back(entry.second);
    return tallies;
}

BlockCounter::BlockCounter(UsageLedger& ledger, MemoryType type, Tally* pool,
                           SpinLock& lock) noexcept
    : trace_(ledger.trace_),
      account_(lock, ledger.by_type_[IndexOf(type)], pool),
      ledger_(ledger),
      type_(type) {}

void BlockCounter::PrepareLabel(const std::string* tag) {
    if (spare_label_ == 0) {
        labels_.emplace_back();
        spare_label_ = static_cast<Label>(labels_.size());
    }
    next_tag_ = nullptr;
    if (tag == nullptr) return;
    auto known = tags_.find(*tag);
    if (known == tags_.end()) {
        const std::lock_guard lock(ledger_.tags_mutex_);
        const std::shared_ptr<Tally> tally = ledger_.FindTag(*tag);
        known = tags_.emplace(tally->name, TagAccount{tally->name, {account_.lock, *tally}, tally})
                    .first;
        if (!std::exchange(known_to_ledger_, true)) {
            next_with_tags_ = std::exchange(ledger_.first_with_tags_, this);
        }
    }
    next_tag_ = &known->second;
}

TraceRow BlockCounter::MakeRow(const LabelEntry& entry, std::size_t bytes,
                               std::uint64_t stream) const noexcept {
    return {bytes, stream, type_, entry.tag != nullptr ? entry.tag->name : std::string_view(),
            account_.pool != nullptr ? account_.pool->whole->name : std::string_view()};
}

BlockCounter::Due BlockCounter::TraceAllocation(LabelEntry& entry, std::size_t bytes,
                                                std::uint64_t stream) noexcept {
    entry.stream = stream;
    entry.mark = trace_->NoteAllocation(MakeRow(entry, bytes, stream));
    return kWriteTrace;
}

BlockCounter::Due BlockCounter::TraceFree(const LabelEntry& entry, std::size_t bytes,
                                          std::uint64_t stream) noexcept {
    trace_->NoteFree(entry.mark,
                     MakeRow(entry, bytes, stream == kOwnStream ? entry.stream : stream));
    return kWriteTrace;
}

void BlockCounter::Publish(Due due) noexcept {
    if ((due & kSettle) != 0) {
        const std::lock_guard ledger_lock(ledger_.lock_);
        const std::lock_guard lock(account_.lock);
        Settle(account_);
        for (; due_tags_ != nullptr; due_tags_ = due_tags_->next_due) {
            due_tags_->due = false;
            Settle(due_tags_->account);
        }
    }
    if ((due & kWriteTrace) != 0) trace_->Write();
    std::atomic<bool>& fold = ledger_.fold_is_due_;
    // With no host memory for it, the next fold takes these tags too.
    if (fold.load(std::memory_order_relaxed) && fold.exchange(false))
        Succeeds([&] { ledger_.FoldOldTags(); });
}

void BlockCounter::DropFinishedTags() noexcept {
    const std::lock_guard lock(account_.lock);
    next_tag_ = nullptr;
    for (auto entry = tags_.begin(); entry != tags_.end();) {
        const TagAccount& tag = entry->second;
        const bool finished = tag.account.live_count == 0 && !tag.account.listed && !tag.due;
        entry = finished ? tags_.erase(entry) : std::next(entry);
    }
}

}  // namespace drv_gpu_lib::detail
