#include "DrvGPU/detail/pool/lane.hpp"

#include "DrvGPU/core/errors.hpp"
#include "src/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// What a lane with uncovered frees counts as at least, since it cannot serve another stream.
constexpr std::size_t kLeastUncovered = 64 * kKiB;
/// The most that a lane asks for beyond one request, and the most that it keeps for small ones.
constexpr std::size_t kLargestShare = kMiB;
constexpr std::size_t kMostKeptForSmall = 2 * kMiB;
/// Larger blocks are worth an event to pass from stream to stream.
constexpr std::size_t kLargestKeptBlock = 16 * kMiB;

/// How many frees of a new transient handle get an event each. A handle that is destroyed leaves
/// its uncovered frees behind. The count doubles as those pile up, until it exceeds the frees that
/// the program's handles make in their life, and the pile stops growing.
unsigned CountEagerFrees(std::size_t uncovered_bytes) noexcept {
    constexpr unsigned kFewest = 8;
    constexpr std::size_t kMostDoublings = 13;
    return kFewest << std::min(uncovered_bytes / (8 * kMiB), kMostDoublings);
}

}  // namespace

Lane::Lane(const PoolContext& context, std::size_t granule) noexcept
    : granule_(granule),
      device_(context.device),
      counter_(context.MakeCounter(lock_)),
      heap_(context.GetFit()),
      max_pending_(context.max_pending),
      context_(context) {}

void Lane::LockAfterCollision() noexcept {
    // More lanes keep more memory idle, which rare collisions do not repay.
    constexpr unsigned kMostCollisions = 64;
    constexpr std::chrono::milliseconds kWithin(10);
    static std::atomic<std::uint32_t> choices{0};
    thread_local unsigned collisions = 0;
    thread_local std::chrono::steady_clock::time_point first;
    lock_.lock();
    // A thread that has the lane to itself still meets those that only count or take from it.
    if (std::exchange(last_collider_, &this_thread) == &this_thread) return;
    if (collisions++ == 0) first = std::chrono::steady_clock::now();
    if (collisions != kMostCollisions) return;
    if (std::chrono::steady_clock::now() - first < kWithin) {
        this_thread.lane_choice = 1 + (choices++ % (LaneTable::kChoices - 1));
    } else {
        collisions = 0;
    }
}

FreeResult Lane::Free(const void* pointer, const FreeOrder& order) {
    BlockCounter::Due due = 0;
    std::unique_lock lock(lock_);
    const NodeId id = heap_.Lookup(reinterpret_cast<std::uintptr_t>(pointer));
    if (id == 0) return FreeResult::Unknown;
    const FreeResult result = CheckOwner(heap_[id].state, order.owner);
    if (result != FreeResult::Freed) return result;
    const auto count = static_cast<std::size_t>(order.fences.end() - order.fences.begin());
    if (pending_.capacity() < pending_.size() + count &&
        !Succeeds([&] { pending_.reserve((2 * pending_.size()) + count); })) {
        lock.unlock();
        return Free(pointer, WaitOut(order, device_));
    }
    Uncount(id, order.named_stream, due);
    Retire(id, order);
    lock.unlock();
    if (due != 0) counter_.Publish(due);
    return result;
}

/// `pending_` has room for each fence.
void Lane::Retire(NodeId id, const FreeOrder& order) noexcept {
    const FenceSet& fences = order.fences;
    if (reuse_ == Reuse::AfterDeviceFence && fences.end() - fences.begin() == 1 &&
        fences.begin()->timeline == stream_) {
        unfenced_.Push(heap_, id, fences.begin()->ticket);
        has_unfenced_ = true;
        return;
    }
    std::uint32_t open = 0;
    for (const Fence& fence : fences) {
        const bool own = fence.timeline == stream_;
        if (own && eager_frees_ != 0) --eager_frees_;
        if (fence.Reached()) continue;
        const bool in_order = own && context_.IsOrderedOn(*stream_);
        if (in_order) {
            Restamp(fence.ticket);
        } else {
            pending_.push_back({fence, id});
            ++open;
        }
        if (own && order.naming == Naming::Unnamed && reuse_ != Reuse::AfterDeviceFence &&
            !stream_->KeepsFrees() && fence.NeedsDeviceFence()) {
            if (stream_->IsCovered(unsealed_ticket_)) unsealed_bytes_ = 0;
            unsealed_ticket_ = std::max(unsealed_ticket_, fence.ticket);
            if (in_order) unsealed_bytes_ += std::max(heap_[id].Size(), kLeastUncovered);
            has_unfenced_ = true;
        }
    }
    heap_[id].open_fences = open;
    if (open != 0) {
        pending_bytes_ += heap_[id].Size();
    } else {
        FlushRecent();
        recent_ = id;
    }
}

void Lane::CatchUp(std::size_t request) {
    std::unique_lock lock(lock_);
    if (!has_unfenced_) return;
    if (reuse_ != Reuse::AfterDeviceFence) {
        has_unfenced_ = false;
        const bool covered = stream_->IsCovered(unsealed_ticket_);
        lock.unlock();
        if (!covered) stream_->Seal();
        return;
    }
    max_unfenced_ = context_.GetMaxUnfenced();
    ReleaseFenced();
    if (!unfenced_.IsFull(max_unfenced_, request)) return;
    const Fence newest{stream_, unfenced_.GetNewestTicket()};
    lock.unlock();
    if (!newest.Poll() && newest.NeedsDeviceFence()) device_.FenceDevice();
}

void Lane::MeasureUnfenced(UnfencedBytes& bytes) {
    const std::lock_guard lock(lock_);
    if (!stream_) return;
    if (stream_->KeepsFrees()) {
        FlushRecent();
        bytes.Add({stream_, newest_ticket_}, heap_.GetFreeBytes());
    }
    bytes.Add({stream_, unsealed_ticket_}, unsealed_bytes_);
    bytes.Add({stream_, unfenced_.GetNewestTicket()}, unfenced_.GetBytes());
    NodeId counted = 0;
    for (const Pending& entry : pending_) {
        if (entry.id != counted && bytes.Add(entry.fence, heap_[entry.id].Size()))
            counted = entry.id;
    }
}

std::optional<TimelinePtr> Lane::FindStream(const void* pointer) {
    const std::lock_guard lock(lock_);
    if (!heap_[heap_.Lookup(reinterpret_cast<std::uintptr_t>(pointer))].IsLive())
        return std::nullopt;
    return stream_;
}

bool Lane::TryPin(const Timeline& stream) noexcept {
    const std::lock_guard lock(lock_);
    if (stream_.get() != &stream) return false;
    ++pins_;
    return true;
}

void Lane::Unpin() noexcept {
    std::shared_ptr<void> manager;
    const std::lock_guard lock(lock_);
    assert(pins_ != 0);
    if (--pins_ == 0) manager.swap(manager_);
}

void Lane::KeepWhilePinned(const std::shared_ptr<void>& manager) noexcept {
    const std::lock_guard lock(lock_);
    if (pins_ != 0) manager_ = manager;
}

bool Lane::TryUnbind(std::chrono::steady_clock::duration patience) {
    const auto now = std::chrono::steady_clock::now();
    const Account& account = counter_.GetAccount();
    std::unique_lock lock(lock_);
    if (!stream_) return true;
    ReportUncovered();
    if (pins_ != 0 || (stream_->KeepsFrees() && account.live_count != 0)) return false;
    Fence last{stream_, newest_ticket_};
    const bool closed = stream_->IsClosed();
    if (closed) {
        if (account.live_count != 0 || !stream_->IsTransient()) last.ticket = stream_->Now();
    } else {
        if (seen_count_ != account.total_count) seen_since_ = now;
        seen_count_ = account.total_count;
        if (!stream_->IsBare() || account.live_count != 0 || now - seen_since_ < patience) {
            return false;
        }
    }
    const std::size_t count = account.total_count;
    lock.unlock();
    if (!last.Poll()) return false;
    lock.lock();
    const bool used = pins_ != 0 || account.total_count != count || newest_ticket_ > last.ticket;
    if (stream_ != last.timeline || used) return false;
    assert(!manager_);
    FlushRecent();
    heap_.ForEachFree([&](NodeId id) { heap_[id].free.ticket = 0; });
    newest_ticket_ = unlisted_ticket_ = unsealed_ticket_ = 0;
    has_unfenced_ = false;
    uncovered_.Clear();
    ReportUncovered();
    SetKept(0);
    reuse_ = Reuse::AfterFences;
    key_ = {StreamKey::kNoSlot, this, 0};
    stream_.reset();
    lock.unlock();  // before `last` lets go of the stream, which may block
    return true;
}

bool Lane::TryBind(const TimelinePtr& stream) noexcept {
    const std::lock_guard lock(lock_);
    const bool needs_empty = stream->IsTransient() || stream->KeepsFrees();
    if (stream_ || (needs_empty && counter_.GetAccount().live_count != 0)) return false;
    stream_ = stream;
    key_ = stream->GetKey();
    serial_ = stream->GetSerial();
    const Timeline::Kind kind = stream->GetKind();
    const bool uncovered = stream->IsTransient() && !stream->KeepsFrees();
    reuse_ = uncovered ? Reuse::InOrderUncovered : Reuse::InOrder;
    if (!context_.IsStreamOrdered() || kind == Timeline::Kind::Anonymous) {
        reuse_ = Reuse::AfterFences;
    }
    if (stream->IsWholeDevice()) reuse_ = Reuse::AfterDeviceFence;
    max_unfenced_ = context_.GetMaxUnfenced();
    eager_frees_ = CountEagerFrees(context_.uncovered_bytes);
    gave_away_ = false;
    seen_since_ = std::chrono::steady_clock::now();
    ++pins_;
    return true;
}

bool Lane::SavesHole(NodeId id, std::size_t bytes) const noexcept {
    return context_.SavesHole(heap_[id].Size(), bytes);
}

/// Other streams must wait for `ticket` before they use any block that is freed from now on.
void Lane::Restamp(Ticket ticket) noexcept {
    newest_ticket_ = std::max(newest_ticket_, ticket);
    unlisted_ticket_ = std::max(unlisted_ticket_, ticket);
}

/// A node has the low half of a ticket. Taking the latest ticket that fits errs on the safe side.
Ticket Lane::GetTicket(NodeId id) const noexcept {
    return newest_ticket_ - (static_cast<std::uint32_t>(newest_ticket_) - heap_[id].free.ticket);
}

void Lane::CollectPending(FenceSet& fences, std::size_t bytes) const {
    if (!unfenced_.IsEmpty()) fences.Add(stream_, unfenced_.GetNewestTicket());
    std::size_t covered = 0;
    for (std::size_t i = 0; i < pending_.size(); ++i) {
        if (i != 0 && pending_[i].id != pending_[i - 1].id) {
            covered += heap_[pending_[i - 1].id].Size();
            if (covered >= bytes) return;
        }
        fences.Add(pending_[i].fence);
    }
}

/// `resolve` runs with no lock, and gives the fences that the stream has been made to wait for.
template <typename Resolve>
bool Lane::ResolvePending(Resolve resolve) {
    FenceSet fences;
    std::unique_lock lock(lock_);
    if (pending_.empty() && unfenced_.IsEmpty()) return false;
    CollectPending(fences, kUnlimited);
    lock.unlock();
    const FenceSet followed = resolve(fences);
    const auto is_over = [&](const Fence& fence) {
        return fence.Reached() ||
               std::any_of(followed.begin(), followed.end(), [&](const Fence& other) {
                   return other.timeline == fence.timeline && other.ticket >= fence.ticket;
               });
    };
    // The last reference to another timeline must not go under the lock: its release may block.
    FenceSet dropped;
    lock.lock();
    for (const Pending& entry : pending_) {
        if (entry.fence.timeline != stream_) dropped.Add(entry.fence.timeline, UINT64_MAX);
    }
    const auto release = [&](const Pending& entry) {
        if (!is_over(entry.fence)) return false;
        if (--heap_[entry.id].open_fences == 0) {
            pending_bytes_ -= heap_[entry.id].Size();
            heap_.Release(entry.id, static_cast<std::uint32_t>(newest_ticket_));
        }
        return true;
    };
    pending_.erase(std::remove_if(pending_.begin(), pending_.end(), release), pending_.end());
    ReleaseFenced();
    lock.unlock();
    return true;
}

bool Lane::ReleaseFinished() {
    return ResolvePending([](const FenceSet& fences) {
        fences.Poll();
        return FenceSet();
    });
}

bool Lane::FollowPending() {
    return ResolvePending([&](const FenceSet& fences) {
        FenceSet followed;
        for (const Fence& fence : fences) {
            if (Follow(fence)) followed.Add(fence);
        }
        return followed;
    });
}

bool Lane::Follow(const Fence& fence) {
    if (!fence.Precede(*stream_)) return false;
    const Ticket ticket = Fence::After(stream_).ticket;
    const std::lock_guard lock(lock_);
    Restamp(ticket);
    return true;
}

void Lane::CollectFences(FenceSet& fences, bool live_too) {
    const std::lock_guard lock(lock_);
    CollectPending(fences, kUnlimited);
    fences.Add(stream_, newest_ticket_);
    if (live_too && stream_ && !stream_->IsTransient() && counter_.GetAccount().live_count != 0) {
        fences.Add(stream_, stream_->Now());
    }
}

std::size_t Lane::CollectBacklog(const Timeline& asking, FenceSet* fences) {
    const std::lock_guard lock(lock_);
    if (stream_ && stream_.get() != &asking && !stream_->IsClosed() && !stream_->IsBare()) return 0;
    if (fences != nullptr) CollectPending(*fences, pending_bytes_ / 2);
    return pending_bytes_ + unfenced_.GetBytes();
}

void Lane::SetKept(std::size_t bytes) noexcept {
    context_.kept_bytes += bytes - std::exchange(kept_bytes_, bytes);
}

void Lane::ReportUncovered() noexcept {
    ForgetCovered();
    const std::size_t bytes = AlignUp(uncovered_.GetBytes(), kLeastUncovered);
    if (bytes == reported_uncovered_) return;
    context_.uncovered_bytes += bytes - std::exchange(reported_uncovered_, bytes);
}

std::size_t Lane::NoteMiss(std::size_t bytes) {
    const std::lock_guard lock(lock_);
    const std::size_t in_use =
        counter_.GetAccount().live_bytes + pending_bytes_ + unfenced_.GetBytes();
    // Keeping a part of a larger block would only make the rest useless to others.
    if (std::exchange(gave_away_, false) && bytes <= kLargestKeptBlock) {
        const std::size_t kept =
            std::max({kept_bytes_, std::min((2 * kept_bytes_) + bytes, kMostKeptForSmall), bytes});
        if (context_.kept_bytes + (kept - kept_bytes_) <= context_.budget.GetLimit() / 64) {
            SetKept(kept);
        }
    }
    // A lane's share grows with it, so that a thousand small ones need no more than their blocks.
    return std::max(bytes, std::min(AlignUp(in_use / 4, granule_), kLargestShare));
}

std::size_t Lane::GetSpareBytes() const noexcept {
    const std::size_t kept = stream_ && !stream_->IsClosed() ? kept_bytes_ : 0;
    return heap_.GetFreeBytes() - std::min(heap_.GetFreeBytes(), kept);
}

Lane::Offer Lane::MakeOffer(NodeId id) const noexcept {
    const Ticket ticket = GetTicket(id);
    if (uncovered_.IsEmpty() || ticket <= unlisted_ticket_) {
        return {heap_[id].GetRange(), {stream_, ticket}, id};
    }
    return {uncovered_.FindCovered(heap_[id].GetRange()), {stream_, unlisted_ticket_}, id};
}

std::optional<Lane::Offer> Lane::FindSpare(const Demand& demand, bool take) {
    const std::lock_guard lock(lock_);
    FlushRecent();
    const std::size_t spare = demand.pressed ? heap_.GetFreeBytes() : GetSpareBytes();
    if (spare < demand.least) return std::nullopt;
    ForgetCovered();
    const auto is_ready = [&](const Fence& fence) {
        return fence.Reached() || (fence.timeline == demand.followed.timeline &&
                                   fence.ticket <= demand.followed.ticket);
    };
    const auto suits = [&](NodeId id) {
        if (!demand.pressed && SavesHole(id, demand.least)) return false;
        const Offer offer = MakeOffer(id);
        return offer.range.size >= demand.least && (!take || is_ready(offer.fence));
    };
    // One large piece cuts the heap in fewer places than many small ones.
    NodeId id = heap_.Find(demand.zone, demand.most);
    if (id == 0 || !suits(id)) {
        id = heap_.FindIf(demand.zone, demand.least, demand.pressed ? kUnlimited : 128, suits);
    }
    if (id == 0) return std::nullopt;
    Offer offer = MakeOffer(id);
    offer.range.size = std::min({offer.range.size, demand.most, spare});
    if (take) {
        heap_.Remove(offer.node, offer.range.begin, offer.range.size);
        gave_away_ = true;
    }
    return offer;
}

std::optional<Range> Lane::TakeIfSpare(NodeId id) {
    if (id == 0 || heap_[id].Size() > GetSpareBytes()) return std::nullopt;
    if (stream_ && !stream_->Reached(GetTicket(id))) return std::nullopt;
    const Range range = heap_[id].GetRange();
    heap_.Remove(id, range.begin, range.size);
    gave_away_ = true;
    return range;
}

std::optional<Range> Lane::TakeSpareBefore(std::uintptr_t address) {
    const std::lock_guard lock(lock_);
    FlushRecent();
    return TakeIfSpare(heap_.FindFreeBefore(address));
}

std::size_t Lane::TakeSpareEnds(std::size_t runs, std::uintptr_t& cursor,
                                std::vector<Offer>& holes) {
    assert(holes.capacity() >= holes.size() + (2 * runs));
    const auto take = [&](NodeId id) {
        if (const std::optional<Range> range = TakeIfSpare(id)) holes.push_back({*range, {}});
    };
    const std::lock_guard lock(lock_);
    FlushRecent();
    for (std::size_t seen = 0; seen < runs; ++seen) {
        const std::optional<Range> run = heap_.FindRun(cursor);
        if (!run) return seen;
        take(heap_.FindFreeAfter(run->begin));
        take(heap_.FindFreeBefore(run->End()));
        cursor = run->End();
    }
    return runs;
}

bool Lane::TakeIfFinished(const Range& range) {
    const std::lock_guard lock(lock_);
    const NodeId id = heap_.FindFreeAfter(range.begin);
    if (heap_[id].Size() != range.size || (stream_ && !stream_->Reached(GetTicket(id))))
        return false;
    heap_.Remove(id, range.begin, range.size);
    return true;
}

std::size_t Lane::MeasureSpare() {
    const std::lock_guard lock(lock_);
    return GetSpareBytes();
}

bool Lane::TakeHoles(std::size_t least, std::size_t most, std::uintptr_t& cursor,
                     std::vector<Offer>& holes) {
    assert(holes.capacity() >= holes.size() + most);
    const std::lock_guard lock(lock_);
    FlushRecent();
    SetKept(0);
    ReportUncovered();
    const auto any = [](NodeId /*id*/) { return true; };
    for (std::size_t step = 0; step < most; ++step) {
        NodeId id = 0;
        for (const Zone zone : {Zone::Small, Zone::Large}) {
            if (id == 0 && least != kUnlimited) id = heap_.FindIf(zone, least, kUnlimited, any);
        }
        if (id == 0) {
            const std::optional<Range> run = heap_.FindRun(cursor);
            if (!run) return false;
            id = heap_.FindFreeAfter(run->begin);
            if (id == 0) id = heap_.FindFreeBefore(run->End());
            if (id == 0) {
                cursor = run->End();
                continue;
            }
        }
        // The covered parts of a hole go first, so that they do not wait for the rest.
        Offer hole = MakeOffer(id);
        if (hole.range.size == 0) hole = {heap_[id].GetRange(), {stream_, GetTicket(id)}};
        heap_.Remove(id, hole.range.begin, hole.range.size);
        holes.push_back(hole);
    }
    return true;
}

void Lane::Receive(const Range& range, bool join_left, bool join_right) {
    const std::lock_guard lock(lock_);
    FlushRecent();
    heap_.Add(range, join_left, join_right, static_cast<std::uint32_t>(newest_ticket_));
}

Lane::IdleBytes Lane::MeasureIdle(bool largest_too) {
    const std::lock_guard lock(lock_);
    FlushRecent();
    return {heap_.GetFreeBytes(), pending_bytes_ + unfenced_.GetBytes(),
            largest_too ? heap_.GetLargestFree() : 0};
}

}  // namespace drv_gpu_lib::detail
