#include "DrvGPU/detail/storage/storage.hpp"

#include <memory>
#include <vector>

#include "DrvGPU/core/errors.hpp"
#include "src/storage/hand_over.hpp"
#include "src/storage/stream_uses.hpp"

namespace drv_gpu_lib::detail {

struct StorageParts {
    StorageParts(IMapping* mapping, bool mapped) noexcept : hand_over(mapping, mapped) {}

    HandOver hand_over;
    StreamUses uses;
};

namespace {

void OrderStreams(const TimelinePtr& earlier, Timeline& later) {
    // A bare handle has another timeline while it captures.
    if (earlier->IsTransient() && later.IsTransient() &&
        earlier->GetQueue().GetNative() == later.GetQueue().GetNative() && IsCapturing(later)) {
        return;
    }
    // Between two capturing streams, the order is the graph's business.
    if (Fence::After(earlier).Precede(later) || IsCapturing(later)) return;
    ThrowInCapture(Uncapturable::WaitForOwnStream);
}

std::vector<TimelinePtr> ListOthers(StreamUses* uses) {
    return uses == nullptr ? std::vector<TimelinePtr>() : uses->GetStreams();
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

bool Storage::IsMapped() const noexcept {
    if (const StorageParts* const parts = parts_.load(std::memory_order_acquire)) {
        return parts->hand_over.IsMapped();
    }
    return block_.mapping != nullptr ? block_.mapping->IsMapped() : GetType() != MemoryType::Device;
}

Region Storage::GetRegion() const noexcept {
    const bool handed_over = block_.mapping != nullptr && !IsMapped();
    switch (GetType()) {
        case MemoryType::Device:
            return {Space::Device, block_.pointer, 0};
        case MemoryType::Host:
            return {Space::Pageable, block_.pointer, 0};
        case MemoryType::Shared:
            return handed_over ? Region{Space::Device, block_.handle, 0}
                               : Region{Space::Pinned, block_.pointer, 0};
        default:
            if ((flags_ & MemoryFlags::System) != 0) return {Space::Pageable, block_.pointer, 0};
            return {block_.mapping == nullptr || handed_over ? Space::Managed : Space::Pageable,
                    block_.pointer, 0};
    }
}

TimelinePtr Storage::GetOwnStream() {
    RequireRunningProcess();
    const TimelinePtr& first = GetFirstStream();
    if (!first->IsClosed()) return first;
    const TimelinePtr& fallback = GetDevice().GetDefaultStream();
    StreamUses& uses = GetParts().uses;
    if (!uses.IsOnDefaultStream()) {
        OrderStreams(first, *fallback);
        uses.Add(first);
        uses.MoveToDefaultStream();
    }
    return fallback;
}

void Storage::Use(const TimelinePtr& stream) {
    const TimelinePtr own = GetOwnStream();
    if (IsCapturing(*stream)) {
        GetDevice().KeepForGraph(*stream,
                                 GetParts().uses.GetGraphHold([&] { return MakeLateRelease(); }));
    }
    if (stream == own) return;
    OrderStreams(own, *stream);
    GetParts().uses.Add(stream);
}

void Storage::UseAfterAll(const TimelinePtr& stream) {
    for (const TimelinePtr& other : ListOthers(FindUses())) OrderStreams(other, *stream);
    Use(stream);
}

void Storage::FollowCopies(Timeline& stream, const CopiedRange& range) {
    if (StreamUses* const uses = FindUses()) uses->FollowCopies(stream, range);
}

void Storage::NoteCopy(const TimelinePtr& stream, const CopiedRange& range, const Event& done) {
    // Every other stream waits for the buffer's own anyway, and a captured copy has not run.
    if (range.begin == range.end || stream == GetOwnStream() || IsCapturing(*stream)) return;
    GetParts().uses.NoteCopy(*stream, range, done);
}

TimelinePtr Storage::Join() {
    TimelinePtr own = GetOwnStream();
    for (const TimelinePtr& other : ListOthers(FindUses())) other->Finish();
    return own;
}

bool Storage::IsReady() {
    bool ready = GetOwnStream()->IsIdle();
    for (const TimelinePtr& other : ListOthers(FindUses())) ready = other->IsIdle() && ready;
    return ready;
}

void Storage::PrepareMap() {
    if (GetType() == MemoryType::Device) {
        throw InvalidArgument("Device memory cannot be mapped: copy it, or use Shared memory");
    }
    Wait();
}

void Storage::PrepareUnmap() {
    RequireRunningProcess();
    if ((marks_ & kHostSideBusy) == 0) return;
    if (block_.mapping != nullptr) Wait();
    marks_ &= static_cast<std::uint8_t>(~kHostSideBusy);
}

void Storage::Map() {
    PrepareMap();
    GetParts().hand_over.Set(/*mapped=*/true);
}

void Storage::Unmap() {
    PrepareUnmap();
    GetParts().hand_over.Set(/*mapped=*/false);
}

void Storage::BeginAccess() {
    static_cast<void>(GetOwnStream());  // If the first has gone, the default one must wait for it.
    PrepareUnmap();
    GetParts().hand_over.BeginAccess();
}

void Storage::EndAccess() {
    RequireRunningProcess();
    HandOver& hand_over = GetParts().hand_over;
    try {
        if (hand_over.IsWantedByHost()) {
            // What a capturing stream was given has not run, and is no reason to keep the host out.
            const TimelinePtr own = GetOwnStream();
            for (const TimelinePtr& other : ListOthers(FindUses()))
                static_cast<void>(other->TryFinish());
            static_cast<void>(own->TryFinish());
        }
    } catch (...) {
        hand_over.EndAccess(/*finished=*/false);
        throw;
    }
    hand_over.EndAccess(/*finished=*/true);
}

void Storage::BeginMapping() {
    PrepareMap();
    GetParts().hand_over.BeginMapping();
}

void Storage::EndMapping() {
    if (IsProcessHalted()) return;
    HandOver& hand_over = GetParts().hand_over;
    if (hand_over.IsAboutToUnmap()) Attempt("~Mapping", [&] { PrepareUnmap(); });
    hand_over.EndMapping();
}

void Storage::MarkEscaped() noexcept {
    marks_ |= kEscaped;
    if (!IsProcessHalted())
        Attempt("GetCLMem", [&] { static_cast<void>(GetEarlierUses().Wait()); });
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
    FenceSet fences;
    const auto add = [&](const TimelinePtr& stream) {
        const Fence fence = Fence::After(stream);
        // If the wait fails too, the device runs nothing more.
        if (!Succeeds([&] { fences.Add(fence); }))
            Succeeds([&] { static_cast<void>(fence.Wait()); });
    };
    add(GetFirstStream());
    if (GetFirstStream()->IsClosed()) add(GetDevice().GetDefaultStream());
    if (const StreamUses* const uses = FindUses()) {
        for (const TimelinePtr& stream : uses->PeekStreams()) add(stream);
        if (StreamUses::GraphHold* const hold = uses->PeekGraphHold()) {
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
