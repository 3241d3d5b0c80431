// Storage: the streams that it is used on, and its end.

#include "DrvGPU/detail/storage/storage.hpp"

#include <algorithm>
#include <memory>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "src/core/suspended_ranges.hpp"
#include "src/order/capture_order.hpp"
#include "src/storage/storage_parts.hpp"

namespace drv_gpu_lib::detail {

namespace {

/// The call names `later`, and not `earlier`.
void OrderStreams(DeviceContext& device, const TimelinePtr& earlier, Timeline& later) {
    if (earlier.get() == &later) return;
    // A bare handle has another timeline while it captures.
    if (earlier->IsTransient() && later.IsTransient() &&
        earlier->GetQueue().GetNative() == later.GetQueue().GetNative() && IsCapturing(later)) {
        return;
    }
    if (!device.CanUse(*earlier)) {
        device.FinishUnnamed(*earlier);
        return;
    }
    // Between two capturing streams, the order is the graph's business.
    if (Fence::After(earlier).Precede(later) || IsCapturing(later)) return;
    ThrowInCapture(Uncapturable::WaitForOwnStream);
}

CopiedRange Shift(const CopiedRange& range, std::size_t offset) noexcept {
    return {range.begin + offset, range.end + offset, range.written};
}

}  // namespace

StorageParts& Storage::GetParts() {
    StorageParts* known = parts_.load(std::memory_order_acquire);
    if (known != nullptr) return *known;
    auto fresh = std::make_unique<StorageParts>(block_.mapping, IsMapped());
    marks_ |= kHasParts;
    return parts_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

StreamUses* Storage::FindUses() const noexcept {
    StorageParts* const parts = parts_.load(std::memory_order_acquire);
    return parts == nullptr ? nullptr : &parts->uses;
}

Storage* Storage::FindWhole() const noexcept {
    const StorageParts* const parts = parts_.load(std::memory_order_acquire);
    return parts == nullptr ? nullptr : parts->whole.Get();
}

void Storage::Mark(std::uint8_t marks) noexcept {
    for (Storage* each = this; each != nullptr; each = each->FindWhole()) each->marks_ |= marks;
}

void Storage::TellWholes(const TimelinePtr& stream) const {
    for (Storage* whole = FindWhole(); whole != nullptr; whole = whole->FindWhole()) {
        whole->GetParts().uses.Add(stream);
    }
}

std::vector<Event> Storage::ListCopiesOfWholes() {
    Storage* whole = this;
    std::size_t offset = 0;
    for (; whole->FindWhole() != nullptr; whole = whole->FindWhole()) {
        offset += whole->GetParts().offset;
    }
    if (whole == this) return {};
    return whole->GetParts().uses.ListCopies({offset, offset + size_, /*written=*/true});
}

void Storage::BecomePartOf(Storage& whole, std::size_t offset) {
    StorageParts& parts = GetParts();
    parts.whole = StoragePtr(&whole);
    parts.offset = offset;
    if (whole.IsReadOnly()) MarkReadOnly();
    if (whole.IsExposed() && (marks_ & kUnnamed) != 0) Mark(kExposed);
    ++whole.GetParts().slices;
    OrderStreams(GetDevice(), whole.GetOwnStream(), *GetFirstStream());
    TellWholes(GetFirstStream());
}

void Storage::LeaveWhole() noexcept {
    Storage* const whole = FindWhole();
    if (whole == nullptr) return;
    const TimelinePtr own = FindUses()->GetOwn();
    if ((own ? own : GetFirstStream())->IsClosed() && !IsProcessHalted()) {
        const TimelinePtr& fallback = GetDevice().GetDefaultStream();
        // If the wait fails too, the device runs nothing more.
        if (!Succeeds([&] { TellWholes(fallback); })) Succeeds([&] { fallback->Finish(); });
    }
    --whole->GetParts().slices;
}

std::vector<TimelinePtr> Storage::ListOtherStreams() {
    if (FindUses() == nullptr) return {};
    std::vector<TimelinePtr> others = FindUses()->GetStreams();
    // A slice whose stream has gone is on the default one, perhaps without knowing it yet.
    const auto is_closed = [](const TimelinePtr& stream) { return stream->IsClosed(); };
    if (GetParts().slices != 0 && std::any_of(others.begin(), others.end(), is_closed)) {
        others.push_back(GetDevice().GetDefaultStream());
    }
    return others;
}

TimelinePtr Storage::GetOwnStream() {
    RequireRunningProcess();
    TimelinePtr own = FindUses() != nullptr ? FindUses()->GetOwn() : nullptr;
    if (!own) own = GetFirstStream();
    const TimelinePtr& fallback = GetDevice().GetDefaultStream();
    if (!own->IsClosed()) return own;
    StreamUses& uses = GetParts().uses;
    OrderStreams(GetDevice(), own, *fallback);
    uses.Add(own);
    TellWholes(fallback);
    uses.SetOwn(fallback, {});
    return fallback;
}

void Storage::RequireNotSuspended() const {
    RequirePresent(block_.pointer);
}

void Storage::FinishTaking() {
    if (IsProcessHalted()) return;
    RequireNotSuspended();
    if ((marks_ & kUnnamed) != 0) Mark(kExposed);
    Acquire();
}

void* Storage::TakePointer(StreamRef stream) {
    Use(stream.Resolve(GetBackend()));
    return GetDevice().NamesNoStream(stream) ? TakePointer() : block_.pointer;
}

void* Storage::TakeHandle(StreamRef queue) {
    static_cast<void>(TakePointer(queue));
    if (block_.handle != nullptr && IsExposed() &&
        !GetDevice().GetTraits().timed_events_cover_device) {
        Mark(kEscaped);
    }
    return block_.handle;
}

void Storage::ReleaseAfterDevice() {
    GetParts().release_after_device = true;
    if (Storage* const whole = FindWhole()) whole->ReleaseAfterDevice();
}

void Storage::Use(const TimelinePtr& stream) {
    RequireNotSuspended();
    MarkTaken();
    if (IsLent() || (block_.mapping != nullptr && GetType() == MemoryType::Device))
        LendTo(stream.get());
    const TimelinePtr own = GetOwnStream();
    bool from_capture = false;
    if (IsCapturing(*stream)) {
        Storage* owner = this;
        while (owner->FindWhole() != nullptr) owner = owner->FindWhole();
        from_capture = owner == this && IsFromCapture(*stream);
        if (!from_capture) {
            GetDevice().KeepForGraph(*stream, owner->GetParts().uses.GetGraphHold(
                                                  [&] { return owner->MakeLateRelease(); }));
        }
    }
    if (stream == own) return;
    // The graph may have used the block before, on the buffer's own stream.
    if (!from_capture || !AddEdges(GetBackend(), *own, *stream))
        OrderStreams(GetDevice(), own, *stream);
    GetParts().uses.Add(stream);
    TellWholes(stream);
}

void Storage::UseAfterAll(const TimelinePtr& stream) {
    for (const TimelinePtr& other : ListOtherStreams()) OrderStreams(GetDevice(), other, *stream);
    Use(stream);
}

void Storage::SetOwnStream(StreamRef named) {
    const TimelinePtr stream = named.Resolve(GetBackend());
    RefuseInCapture(*stream, Uncapturable::OwnStream);
    StorageParts& parts = GetParts();
    OrderStreams(GetDevice(), GetOwnStream(), *stream);
    std::vector<TimelinePtr> others = ListOtherStreams();
    for (const TimelinePtr& other : others) OrderStreams(GetDevice(), other, *stream);
    TellWholes(stream);
    if (parts.slices != 0) others.clear();  // They go on using their streams.
    parts.uses.SetOwn(stream, others);
    if (IsExposed()) Mark(kExposed);  // The pointer that was taken is still out there.
    if (!GetDevice().NamesNoStream(named)) marks_ &= static_cast<std::uint8_t>(~kUnnamed);
}

void Storage::FollowCopies(Timeline& stream, const CopiedRange& range) {
    if (Storage* const whole = FindWhole()) {
        whole->FollowCopies(stream, Shift(range, GetParts().offset));
    } else if (StreamUses* const uses = FindUses()) {
        uses->FollowCopies(stream, range);
    }
}

void Storage::NoteCopy(const TimelinePtr& stream, const CopiedRange& range, const Event& done) {
    if (Storage* const whole = FindWhole()) {
        whole->NoteCopy(stream, Shift(range, GetParts().offset), done);
        return;
    }
    // Every stream but a slice's waits for the buffer's own anyway, and a captured copy has not
    // run.
    const bool has_slices = FindUses() != nullptr && GetParts().slices != 0;
    if (range.begin == range.end || (!has_slices && stream == GetOwnStream()) ||
        IsCapturing(*stream)) {
        return;
    }
    GetParts().uses.NoteCopy(*stream, range, done);
}

TimelinePtr Storage::Join() {
    TimelinePtr own = GetOwnStream();
    for (const TimelinePtr& other : ListOtherStreams()) GetDevice().FinishUnnamed(*other);
    for (const Event& copy : ListCopiesOfWholes()) copy.Wait();
    return own;
}

void Storage::FenceIfExposed() {
    if (IsExposed()) GetDevice().FenceDevice();
}

void Storage::Wait() {
    FinishStreams();
    FenceIfExposed();
    if (!IsLent()) return;
    // The memory is lent as a whole.
    FindWhole() != nullptr ? FindWhole()->Wait() : EndLoan();
}

void Storage::PrepareToShrink() {
    GetDevice().ReleaseFinished();
    if (FindUses() != nullptr && (GetParts().slices != 0 || FindUses()->IsHeldByGraph())) {
        throw InvalidArgument("a buffer cannot shrink while a slice or a graph has it");
    }
    Wait();
}

bool Storage::IsReady() {
    DeviceContext& device = GetDevice();
    std::vector<TimelinePtr> streams = ListOtherStreams();
    streams.push_back(GetOwnStream());
    const auto needs_fence = [&](const TimelinePtr& stream) {
        return !device.CanUse(*stream) && (!stream->IsClosed() || !stream->Reached(stream->Now()));
    };
    const auto are_streams_idle = [&] {
        bool idle = true;
        for (const TimelinePtr& stream : streams)
            idle = (!device.CanUse(*stream) || stream->IsIdle()) && idle;
        return idle && ListCopiesOfWholes().empty();
    };
    const bool by_fence = IsExposed() || std::any_of(streams.begin(), streams.end(), needs_fence);
    if (!(by_fence ? device.IsIdle(are_streams_idle) : are_streams_idle())) return false;
    if (!IsLent()) return true;
    if (FindWhole() != nullptr) return FindWhole()->IsReady();
    EndLoan();
    return true;
}

void Storage::MarkEscaped() noexcept {
    Mark(kEscaped | kExposed);
    if (IsProcessHalted()) return;
    Attempt("GetCLMem", [&] {
        for (const Storage* each = this; each != nullptr; each = each->FindWhole())
            static_cast<void>(each->GetEarlierUses().Wait());
        Acquire();
    });
}

std::optional<FenceSet> Storage::Retire() noexcept {
    if (IsProcessHalted()) {
        DropParts();
        return std::nullopt;
    }
    if ((marks_ & kAdvised) != 0) {
        Attempt("resetting advice", [&] {
            GetBackend().Find<IMigration>()->Advise(block_.pointer, size_, Advice::Reset,
                                                    Location::Device);
        });
    }
    DeviceContext& device = GetDevice();
    FenceSet fences;
    const auto add = [&](const TimelinePtr& stream) {
        // Only the fence of its own device reaches a transient handle.
        const bool listable =
            stream->HasSafeHandle() || stream->GetDomain() == GetBackend().GetNativeContext();
        if (listable && Succeeds([&] { device.OrderFree(stream, /*named=*/false, fences); }))
            return;
        // If the wait fails too, the device runs nothing more.
        Succeeds([&] { device.FinishUnnamed(*stream); });
    };
    // The default stream takes over from an own stream that was closed.
    const auto add_own = [&](const TimelinePtr& stream) {
        add(stream);
        if (stream->IsClosed()) add(device.GetDefaultStream());
    };
    if (IsExposed() || (FindUses() != nullptr && GetParts().release_after_device))
        add(device.GetWholeDevice());
    // Memory for any stream came to us idle.
    if ((marks_ & kUnnamed) == 0 || WasTaken() || !IsPlain()) add_own(GetFirstStream());
    if (StreamUses* const uses = FindUses()) {
        if (const TimelinePtr own = uses->GetOwn()) add_own(own);
        for (const TimelinePtr& stream : uses->PeekStreams()) add(stream);
        if (StreamUses::GraphHold* const hold = uses->PeekGraphHold()) {
            // By the graph's end there may be nobody left to call the fence.
            if (fences.NeedsDeviceFence()) device.FenceDeviceOrGiveUp();
            hold->fences = std::move(fences);
            DropParts();
            return std::nullopt;
        }
        DropParts();
    }
    return fences;
}

void Storage::DropParts() noexcept {
    if (!IsForkedChild()) delete parts_.exchange(nullptr);
}

}  // namespace drv_gpu_lib::detail
