// Storage: whether the host or kernels have it.

#include "DrvGPU/core/errors.hpp"
#include "src/core/suspended_ranges.hpp"
#include "src/order/shared_context.hpp"
#include "src/storage/storage_parts.hpp"

namespace drv_gpu_lib::detail {

Storage& Storage::GetSideOwner() noexcept {
    Storage* const whole = block_.mapping != nullptr ? FindWhole() : nullptr;
    return whole != nullptr ? whole->GetSideOwner() : *this;
}

bool Storage::IsMapped() const noexcept {
    if (block_.mapping != nullptr && FindWhole() != nullptr) return FindWhole()->IsMapped();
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

void Storage::PrepareMap() {
    if (GetType() == MemoryType::Device) {
        throw InvalidArgument("Device memory cannot be mapped: copy it, or use Shared memory");
    }
    (IsMapped() ? *this : GetSideOwner()).Wait();
}

void Storage::PrepareUnmap() {
    RequireRunningProcess();
    if ((marks_ & kHostSideBusy) == 0) return;
    if (block_.mapping != nullptr) FinishStreams();
    marks_ &= static_cast<std::uint8_t>(~kHostSideBusy);
}

void Storage::Map() {
    PrepareMap();
    GetSideOwner().GetParts().hand_over.Set(/*mapped=*/true);
}

void Storage::Unmap() {
    GetSideOwner().PrepareUnmap();
    GetSideOwner().GetParts().hand_over.Set(/*mapped=*/false);
}

void Storage::BeginAccess() {
    RequirePresent(block_.pointer);
    static_cast<void>(GetOwnStream());  // If the first has gone, the default one must wait for it.
    GetSideOwner().PrepareUnmap();
    GetSideOwner().GetParts().hand_over.BeginAccess();
}

void Storage::EndAccess() {
    RequireRunningProcess();
    Storage& owner = GetSideOwner();
    HandOver& hand_over = owner.GetParts().hand_over;
    try {
        if (hand_over.IsWantedByHost()) {
            // What a capturing stream was given has not run, and is no reason to keep the host out.
            std::vector<TimelinePtr> streams = owner.ListOtherStreams();
            streams.push_back(owner.GetOwnStream());
            bool by_fence = owner.IsExposed();
            for (const TimelinePtr& stream : streams) {
                if (stream->HasSafeHandle()) {
                    static_cast<void>(stream->TryFinish());
                } else {
                    by_fence = true;
                }
            }
            if (by_fence) GetDevice().FenceDevice();
        }
    } catch (...) {
        hand_over.EndAccess(/*finished=*/false);
        throw;
    }
    hand_over.EndAccess(/*finished=*/true);
}

void Storage::Lend(StreamRef queue) {
    if (block_.mapping == nullptr) return;
    LendTo(GetDevice().NamesNoStream(queue) ? nullptr : queue.Resolve(GetBackend()).get());
}

bool Storage::LendTo(const Timeline* stream) {
    Storage& owner = GetSideOwner();
    StorageParts& parts = owner.GetParts();
    if (parts.hand_over.IsMapped()) owner.PrepareUnmap();
    const bool lent = parts.hand_over.Lend();
    if (!parts.hand_over.IsLent()) return false;
    Loans& loans = GetDevice().GetShared()->GetLoans();
    parts.loans = &loans;
    const bool named = stream != nullptr && stream != GetDevice().GetDefaultStream().get();
    loans.Add(&parts, named ? stream->GetQueue().GetNative() : nullptr,
              [&parts] { parts.hand_over.TakeBack(); });
    return lent;
}

bool Storage::IsLent() noexcept {
    if (block_.mapping == nullptr) return false;
    const StorageParts* const parts = GetSideOwner().parts_.load(std::memory_order_acquire);
    return parts != nullptr && parts->hand_over.IsLent();
}

void Storage::EndLoan() {
    StorageParts& parts = GetParts();
    if (Loans* const loans = parts.loans) loans->Remove(&parts);
    parts.hand_over.TakeBack();
}

void* Storage::TakeMappedPointer() {
    if (GetType() == MemoryType::Device) return nullptr;
    if (IsLent()) Attempt("GetMappedPointer", [&] { Wait(); });
    return IsMapped() ? TakePointer() : nullptr;
}

void Storage::BeginMapping() {
    PrepareMap();
    GetSideOwner().GetParts().hand_over.BeginMapping();
}

void Storage::EndMapping() {
    if (IsProcessHalted()) return;
    Storage& owner = GetSideOwner();
    HandOver& hand_over = owner.GetParts().hand_over;
    if (hand_over.IsAboutToUnmap()) Attempt("~Mapping", [&] { owner.PrepareUnmap(); });
    hand_over.EndMapping();
}

}  // namespace drv_gpu_lib::detail
