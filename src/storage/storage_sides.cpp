// Storage: whether the host or kernels have it.

#include "DrvGPU/core/errors.hpp"
#include "src/core/suspended_ranges.hpp"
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
    if (block_.mapping != nullptr) Wait();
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
            const TimelinePtr own = owner.GetOwnStream();
            for (const TimelinePtr& other : owner.ListOtherStreams())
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
