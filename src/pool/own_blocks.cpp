#include "src/pool/own_blocks.hpp"

#include <algorithm>
#include <string>
#include <utility>

namespace drv_gpu_lib::detail {
namespace {

/// Whether a call that names only `named`, which may be null, may use the streams of `fences`.
bool CanUseAll(const FenceSet& fences, const Timeline* named) noexcept {
    return std::all_of(fences.begin(), fences.end(), [&](const Fence& fence) {
        const Timeline& stream = *fence.timeline;
        return &stream == named || stream.HasSafeHandle() || !stream.CanCapture();
    });
}

}  // namespace

void OwnBlocks::Add(Source source, const PoolRequest& request) {
    Entries fresh;
    Entry& entry = fresh.emplace_back(Entry{std::move(source), request.owner, request.size, 0, {}});
    BlockCounter::Due due = 0;
    {
        const std::scoped_lock lock(mutex_, counter_.lock);
        const bool labelled = counter_.blocks.Prepare(request.tag);
        by_pointer_.emplace(entry.source.pointer, fresh.begin());
        entry.label =
            counter_.blocks.Add(entry.size, labelled, entry.source.stream->GetSerial(), due);
        live_.splice(live_.end(), fresh);
        ++count_;
    }
    counter_.blocks.Publish(due);
}

void OwnBlocks::Recount(const void* pointer, std::size_t bytes) {
    BlockCounter::Due due = 0;
    {
        const std::scoped_lock lock(mutex_, counter_.lock);
        Entry& entry = *by_pointer_.at(pointer);
        BlockCounter& blocks = counter_.blocks;
        const std::string tag(blocks.GetTag(entry.label));
        const bool labelled = blocks.Prepare(tag.empty() ? nullptr : &tag);
        blocks.Subtract(std::exchange(entry.size, bytes), entry.label, BlockCounter::kOwnStream,
                        due);
        entry.label = blocks.Add(bytes, labelled, entry.source.stream->GetSerial(), due);
    }
    counter_.blocks.Publish(due);
}

FreeResult OwnBlocks::Free(const void* pointer, const FreeOrder& order) {
    if (IsEmpty()) return FreeResult::Unknown;
    std::unique_lock lock(mutex_);
    const auto known = by_pointer_.find(pointer);
    if (known == by_pointer_.end()) return FreeResult::Unknown;
    const auto entry = known->second;
    const FreeResult result = CheckOwner(entry->owner, order.owner);
    if (result != FreeResult::Freed) return result;

    if (!Succeeds([&] { entry->fences.Add(order.fences); })) {
        lock.unlock();
        return Free(pointer, WaitOut(order, context_.device));
    }
    by_pointer_.erase(known);
    Entries taken;
    taken.splice(taken.end(), live_, entry);
    BlockCounter::Due due = 0;
    {
        const std::lock_guard counter_lock(counter_.lock);
        counter_.blocks.Subtract(entry->size, entry->label, order.named_stream, due);
    }
    lock.unlock();
    counter_.blocks.Publish(due);

    // If the driver fails here, the block waits for its fences, which is always safe. The poll
    // records their events now, before a stream can begin a capture.
    bool taken_back = false;
    Succeeds([&] {
        entry->untold = order.naming == Naming::Unnamed && !CanUseAll(entry->fences, nullptr);
        taken_back = order.naming != Naming::Late && !entry->untold &&
                     entry->source.backing->TakeBack(entry->fences);
        if (!taken_back) entry->fences.Poll();
    });
    if (taken_back) {
        --count_;
    } else {
        lock.lock();
        freed_.splice(freed_.end(), taken);
        context_.home.untidy = true;
    }
    return result;
}

std::size_t OwnBlocks::Release(bool thorough) {
    // The busy ones go to the back, so a long queue is not polled whole at every call.
    constexpr std::size_t kMostBusy = 16;
    if (IsEmpty()) return 0;
    std::size_t released = 0;
    std::size_t busy = 0;
    Entries leaving;
    const std::lock_guard lock(mutex_);
    for (std::size_t left = freed_.size(); left != 0 && (thorough || busy < kMostBusy); --left) {
        const Entry& entry = freed_.front();
        const bool done = entry.fences.Reached() || (busy < kMostBusy && entry.fences.Poll());
        released += done && !entry.source.capture ? entry.size : 0;
        busy += done ? 0 : 1;
        count_ -= done ? 1 : 0;
        Entries& target = done ? leaving : freed_;
        target.splice(target.end(), freed_, freed_.begin());
    }
    if (busy != 0) context_.home.untidy = true;
    return released;
}

std::size_t OwnBlocks::CountFreed() {
    const std::lock_guard lock(mutex_);
    return freed_.size();
}

std::optional<TimelinePtr> OwnBlocks::FindStream(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto known = by_pointer_.find(pointer);
    return known == by_pointer_.end() ? std::nullopt : std::optional(known->second->source.stream);
}

void OwnBlocks::TakeBackUnnamed(const Timeline& stream, std::uint64_t capture) {
    Entries taken_back;
    const std::lock_guard lock(mutex_);
    for (auto next = freed_.begin(); next != freed_.end();) {
        const auto entry = next++;
        if (!entry->untold || entry->source.capture != capture ||
            !CanUseAll(entry->fences, &stream))
            continue;
        entry->untold = false;
        if (!entry->source.backing->TakeBack(entry->fences)) continue;
        taken_back.splice(taken_back.end(), freed_, entry);
        --count_;
    }
}

void OwnBlocks::MeasureUnfenced(UnfencedBytes& bytes) {
    const std::lock_guard lock(mutex_);
    UnfencedBytes own;
    for (const Entry& entry : freed_) own.Add(entry.fences, entry.size);
    bytes.all += own.all;
    bytes.abandoned += own.kept + own.abandoned;  // No stream reuses these blocks.
}

std::optional<std::uint64_t> OwnBlocks::FindCapture(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto known = by_pointer_.find(pointer);
    return known == by_pointer_.end() ? std::nullopt : known->second->source.capture;
}

bool OwnBlocks::HavePages() {
    const std::lock_guard lock(mutex_);
    return std::all_of(live_.begin(), live_.end(),
                       [](const Entry& entry) { return entry.source.backing->HasPages(); });
}

void OwnBlocks::ForEachChunk(const ChunkVisitor& visit) {
    const std::lock_guard lock(mutex_);
    for (const Entries* const entries : {&live_, &freed_}) {
        for (const Entry& entry : *entries) entry.source.backing->ForEachChunk(visit);
    }
}

void OwnBlocks::CollectFences(FenceSet& fences, bool live_too) {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : freed_) fences.Add(entry.fences);
    if (!live_too) return;
    for (const Entry& entry : live_) {
        const TimelinePtr& stream = entry.source.stream;
        if (!stream->IsTransient()) fences.Add(stream, stream->Now());
    }
}

void OwnBlocks::MeasureIdle(IdleMemory& idle) {
    const std::lock_guard lock(mutex_);
    for (const Entry& entry : freed_) {
        (entry.source.capture ? idle.graph_bytes : idle.pending_bytes) += entry.size;
    }
}

void OwnBlocks::ForEachLive(const LiveVisitor& visit) {
    const std::scoped_lock lock(mutex_, counter_.lock);
    for (const Entry& entry : live_) {
        visit({entry.source.pointer, entry.size, context_.type, entry.owner,
               counter_.blocks.GetTag(entry.label)});
    }
}

}  // namespace drv_gpu_lib::detail
