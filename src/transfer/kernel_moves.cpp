#include "src/transfer/kernel_moves.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "src/transfer/staging.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// One group of threads moves an entry of the table, so a larger piece gets several.
constexpr std::size_t kLargestEntry = 16 * kKiB;

using CopyIterator = std::vector<RegionCopy>::iterator;

/// Above these sizes the driver's call costs little beside the copy itself.
[[nodiscard]] bool IsSmall(const RegionCopy& copy) noexcept {
    return copy.bytes <= (copy.dst.OnHost() || copy.src.OnHost() ? 128 * kKiB : kMiB);
}

[[nodiscard]] std::size_t CountEntries(const RegionCopy& copy) noexcept {
    return (copy.bytes + kLargestEntry - 1) / kLargestEntry;
}

/// A kernel would move the pages of managed memory to the device, so that stays with the driver.
[[nodiscard]] bool Reaches(IMoveKernel& kernel, const Region& region, bool written) {
    return (region.space == Space::Device || region.space == Space::Pinned) &&
           kernel.IsInKernelReach(region, written);
}

/// Asks the backend only when the memory is another than last time.
class ReachCache {
public:
    ReachCache(IMoveKernel& kernel, bool written) noexcept : kernel_(kernel), written_(written) {}

    [[nodiscard]] bool Has(const Region& region) {
        if (std::exchange(base_, region.base) != region.base) {
            reached_ = Reaches(kernel_, region, written_);
        }
        return reached_;
    }

private:
    IMoveKernel& kernel_;
    bool written_;
    const void* base_ = nullptr;
    bool reached_ = false;
};

/// One launch, for as many of the copies as a slot has room to list. It gives the first of the
/// rest, which is `first` if no staging can be had. With `by_handle`, they all have the same two
/// ends.
CopyIterator LaunchTable(const Channel& channel, IMoveKernel& kernel, bool by_handle,
                         CopyIterator first, CopyIterator end) {
    const std::size_t room = Staging::GetSlotBytes() / sizeof(MovePiece);
    std::size_t entries = 0;
    std::size_t bytes = 0;
    auto last = first;
    for (; last != end && entries + CountEntries(*last) <= room; ++last) {
        entries += CountEntries(*last);
        bytes += last->bytes;
    }
    const Staging::Lease lease(channel, entries * sizeof(MovePiece));
    if (lease.GetRegions().empty() || lease.GetSlotBytes() < entries * sizeof(MovePiece)) {
        return first;
    }
    const auto locate = [&](const Region& region) -> std::uint64_t {
        return by_handle ? region.offset : reinterpret_cast<std::uintptr_t>(region.Address());
    };
    auto* entry = reinterpret_cast<MovePiece*>(lease.GetRegions().front().Address());
    for (auto copy = first; copy != last; ++copy) {
        for (std::size_t at = 0; at < copy->bytes; at += kLargestEntry) {
            *entry++ = {locate(copy->dst) + at, locate(copy->src) + at,
                        std::min(kLargestEntry, copy->bytes - at)};
        }
    }
    const Region dst{Space::Device, by_handle ? first->dst.base : nullptr, 0};
    const Region src{Space::Device, by_handle ? first->src.base : nullptr, 0};
    bool launched = false;
    const auto launch = [&](const Region& table) {
        if (!Reaches(kernel, table, /*written=*/false)) return;
        kernel.LaunchMove(channel.stream->GetQueue(),
                          {dst, src, table, {bytes / entries, entries}, {}, {}});
        Staging::Of(*channel.backend).CountForKernel(bytes);
        launched = true;
    };
    BringWithinKernelReach(channel, Direction::Upload, lease.GetRegions().front(),
                           entries * sizeof(MovePiece), launch);
    return launched ? last : first;
}

/// Launches the copies that the kernel can take, and leaves the others.
void TakeForKernel(const Channel& channel, IMoveKernel& kernel, std::vector<RegionCopy>& copies) {
    ReachCache targets(kernel, /*written=*/true);
    ReachCache sources(kernel, /*written=*/false);
    const auto taken = std::partition(copies.begin(), copies.end(), [&](const RegionCopy& copy) {
        return !IsSmall(copy) || !targets.Has(copy.dst) || !sources.Has(copy.src);
    });
    // A launch names one handle at each end, and any number of addresses.
    const bool by_handle = DeviceContext::Of(*channel.backend).GetTraits().device_memory_is_handle;
    const auto precedes = [&](const RegionCopy& a, const RegionCopy& b) {
        const auto ends = [](const RegionCopy& copy) {
            return std::pair(reinterpret_cast<std::uintptr_t>(copy.dst.base),
                             reinterpret_cast<std::uintptr_t>(copy.src.base));
        };
        return by_handle && ends(a) < ends(b);
    };
    if (!std::is_sorted(taken, copies.end(), precedes)) std::sort(taken, copies.end(), precedes);

    auto left = taken;
    for (auto first = taken; first != copies.end();) {
        const auto end = std::upper_bound(first, copies.end(), *first, precedes);
        while (static_cast<std::size_t>(end - first) >= kLeastBatch) {
            const auto rest = LaunchTable(channel, kernel, by_handle, first, end);
            if (std::exchange(first, rest) == rest) break;
        }
        while (first != end) *left++ = *first++;
    }
    copies.erase(left, copies.end());
}

}  // namespace

IMoveKernel* FindMoveKernel(const Channel& channel) {
    // A graph would replay a launch after its table has gone.
    auto* const kernel = channel.in_one_context ? channel.backend->Find<IMoveKernel>() : nullptr;
    return kernel != nullptr && !IsCapturing(*channel.stream) && kernel->LoadMoveKernel() ? kernel
                                                                                          : nullptr;
}

bool MoveBox(const Channel& channel, const Region& dst, Pitch dst_pitch, const Region& src,
             Pitch src_pitch, Extent extent) {
    // A processor's own driver copies rows and fills faster than it runs a kernel.
    if (!channel.backend->GetDeviceInfo().is_gpu && !GetTransferOptions().always_stage)
        return false;
    auto* const kernel = channel.backend->Find<IMoveKernel>();
    if (kernel == nullptr || !channel.in_one_context || !Reaches(*kernel, dst, /*written=*/true) ||
        !Reaches(*kernel, src, /*written=*/false) || FindMoveKernel(channel) == nullptr) {
        return false;
    }
    kernel->LaunchMove(channel.stream->GetQueue(), {dst, src, {}, extent, dst_pitch, src_pitch});
    Staging::Of(*channel.backend).CountForKernel(extent.width * extent.height * extent.depth);
    return true;
}

void BringWithinKernelReach(const Channel& channel, Direction direction, const Region& staging,
                            std::size_t size, const std::function<void(const Region&)>& work) {
    const bool upload = direction == Direction::Upload;
    IMoveKernel* const kernel = staging.space == Space::Pinned ? FindMoveKernel(channel) : nullptr;
    if (kernel != nullptr && !kernel->IsInKernelReach(staging, /*written=*/!upload)) {
        const Staging::Lease scratch(channel, size, MemoryType::Device);
        if (!scratch.GetRegions().empty() && size <= scratch.GetSlotBytes()) {
            const Region& packed = scratch.GetRegions().front();
            if (upload) channel.stream->GetQueue().Copy(packed, staging, size);
            work(packed);
            if (!upload) channel.stream->GetQueue().Copy(staging, packed, size);
            return;
        }
    }
    work(staging);
}

void DirectCopies::Submit() {
    if (static_cast<std::size_t>(std::count_if(copies_.begin(), copies_.end(), IsSmall)) >=
        kLeastBatch) {
        if (IMoveKernel* const kernel = FindMoveKernel(channel_)) {
            TakeForKernel(channel_, *kernel, copies_);
        }
    }
    IQueue& queue = channel_.stream->GetQueue();
    auto* const driver =
        copies_.size() < kLeastBatch ? nullptr : channel_.backend->Find<IBatchCopy>();
    if (driver == nullptr || !driver->CopyBatch(queue, copies_)) {
        for (const RegionCopy& copy : copies_) queue.Copy(copy.dst, copy.src, copy.bytes);
    }
    copies_.clear();
}

}  // namespace drv_gpu_lib::detail
