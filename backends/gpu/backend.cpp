#include "backends/gpu/backend.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "backends/release.hpp"
#include "src/core/host_allocation.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/system/keep_together.hpp"
#include "src/system/read_only_pages.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Without concurrent managed access, the host may touch managed memory only while no kernel at
/// all is running on the device.
class WholeDeviceMapping final : public IMapping {
public:
    WholeDeviceMapping(std::shared_ptr<GpuContext> context, std::shared_ptr<void> memory)
        : context_(std::move(context)), memory_(std::move(memory)) {}

    void Map() override {
        context_->Fence();
        mapped_ = true;
    }
    void Unmap() override { mapped_ = false; }
    [[nodiscard]] bool IsMapped() const noexcept override { return mapped_; }

private:
    std::shared_ptr<GpuContext> context_;
    std::shared_ptr<void> memory_;
    std::atomic<bool> mapped_{true};
};

void AddWholeDeviceMapping(const std::shared_ptr<GpuContext>& context, Allocation& allocation) {
    auto mapping = std::make_shared<WholeDeviceMapping>(context, allocation.owner);
    allocation.block.mapping = mapping.get();
    allocation.owner = std::move(mapping);
}

void RefuseOtherDevice(const IBackend& backend, const void* pointer, const PointerFacts& facts) {
    if (facts.space == Space::Device && facts.device != backend.GetDeviceInfo().index) {
        throw InvalidArgument(FormatAddress(pointer) + " is memory of device " +
                              std::to_string(facts.device) + ", not of " + backend.Describe());
    }
}

/// How many bytes of device memory from `pointer` have pages behind them. It stops looking after
/// `wanted`, and gives that if the driver cannot tell, as for pages that this context may not use.
std::size_t MeasureMapped(GpuDriver& driver, const std::byte* pointer, std::size_t wanted) {
    std::size_t mapped = 0;
    while (mapped < wanted) {
        const std::byte* const end = driver.FindMappingEnd(pointer + mapped);
        if (end == nullptr || end <= pointer + mapped) break;
        mapped = static_cast<std::size_t>(end - pointer);
    }
    return mapped == 0 ? wanted : mapped;
}

}  // namespace

GpuBackend::GpuBackend(std::shared_ptr<GpuDriver> driver,
                       const std::shared_ptr<GpuContext>& context, void* default_stream)
    : GpuGraphs(*driver),
      GpuSharing(context),
      driver_(std::move(driver)),
      context_(context),
      events_(std::make_shared<GpuEventPool>(context)),
      default_stream_(default_stream) {
    if (!IsPerThreadStream(default_stream)) return;
    throw InvalidArgument(
        "the per-thread handle names many streams, so it cannot be the default one: pass it to "
        "each allocation instead");
}

std::optional<std::size_t> GpuBackend::GetFreeMemory() const {
    RequireRunningProcess();
    return driver_->GetFreeMemory();
}

void* GpuBackend::GetNativeDevice() const noexcept {
    return reinterpret_cast<void*>(static_cast<std::intptr_t>(GetDeviceInfo().index));
}

bool GpuBackend::IsDivisible(MemoryType type) const noexcept {
    return type != MemoryType::Unified || GetDeviceInfo().sharing.fine_grain;
}

StreamIdentity GpuBackend::IdentifyStream(void* native) const {
    // The top bits keep the three kinds of key apart.
    constexpr std::uint64_t kByThread = std::uint64_t{1} << 63U;
    constexpr std::uint64_t kByHandle = std::uint64_t{1} << 62U;
    if (IsPerThreadStream(native)) {
        return {kByThread | GetThreadSerial(), !driver_->IsCapturing(native), true};
    }
    // The legacy stream has two handles, and is never destroyed.
    if (reinterpret_cast<std::uintptr_t>(native) <= kLegacyStream) return {kByHandle, true, false};
    if (const std::optional<std::uint64_t> id = driver_->GetStreamId(native)) {
        return {*id, true, false};
    }
    return {kByHandle | reinterpret_cast<std::uintptr_t>(native), false, false};
}

BackendTraits GpuBackend::GetTraits() const noexcept {
    BackendTraits traits;
    traits.recognises_pointers = true;
    traits.identifies_outside_captures = true;
    traits.address_space = ToString(GetType());
    if (GetDeviceInfo().vendor == "NVIDIA") traits.address_granule = 2 * kMiB;
    return traits;
}

Space GpuBackend::GetSpace(MemoryType type) const noexcept {
    if (type == MemoryType::Device) return Space::Device;
    const bool managed = type == MemoryType::Unified ||
                         (type == MemoryType::SVM && GetDeviceInfo().sharing.fine_grain);
    return managed ? Space::Managed : Space::Pinned;
}

/// Faulting in huge pages on several threads and registering them is much faster than NVIDIA's own
/// allocator, which takes small pages one by one. A forked child shares them, as it does the
/// driver's. Private pages are quicker still, but a fork would copy them all, so children lack
/// them.
std::optional<Allocation> GpuBackend::PinHugePages(const AllocationRequest& request) {
    if (request.size < kHugePage || request.flags != 0 || GetDeviceInfo().vendor != "NVIDIA") {
        return std::nullopt;
    }
    const Allocation pages = ToAllocation(
        AllocateToPin(request.size, request.alignment, request.pinned_in_children), request.size);
    Allocation pinned;  // If the pages cannot be registered, the driver allocates its own.
    if (!Succeeds([&] { pinned = Pin(pages.block.pointer, pages.size, /*read_only=*/false); }) ||
        pinned.block.pointer != pages.block.pointer) {
        return std::nullopt;
    }
    pinned.owner = KeepTogether(pages.owner, std::move(pinned.owner));
    return pinned;
}

Allocation GpuBackend::AllocateFromDriver(const AllocationRequest& request) {
    const Space space = GetSpace(request.type);
    if (space == Space::Pinned) {
        if (std::optional<Allocation> pinned = PinHugePages(request)) return *std::move(pinned);
    }
    const bool write_combined = (request.flags & MemoryFlags::WriteCombined) != 0;
    // Neither driver states more than 256 bytes, and HIP states nothing: so look, and pad if
    // needed.
    for (std::size_t padding = request.alignment > kMinAlignment ? request.alignment : 0;;
         padding = request.alignment) {
        void* const base = driver_->Allocate(space, request.size + padding, write_combined);
        Allocation allocation{
            {}, request.size, context_->Own(base, [space](GpuDriver& driver, void* dying) {
                driver.Free(space, dying);
            })};
        const auto address = reinterpret_cast<std::uintptr_t>(base);
        const std::size_t skipped = AlignUp(address, request.alignment) - address;
        if (skipped > padding) continue;
        if (space == Space::Pinned && driver_->GetMappedAddress(base) != base) {
            throw Unsupported(Describe() + " gives this pinned memory another address in kernels");
        }
        if (space == Space::Pinned)
            allocation.owner = ListAsPinned(allocation.owner, request.size + padding, request.type);
        allocation.block.pointer = static_cast<std::byte*>(base) + skipped;
        if (!IsDivisible(request.type)) {
            AddWholeDeviceMapping(context_, allocation);
            allocation.block.mapping->Map();
        }
        return allocation;
    }
}

std::shared_ptr<IQueue> GpuBackend::OpenDefaultQueue() {
    return std::make_shared<GpuQueue>(events_, default_stream_, nullptr);
}

std::shared_ptr<IQueue> GpuBackend::CreateQueue(bool timed) {
    return CreatePriorityQueue(timed, 0);
}

std::shared_ptr<IQueue> GpuBackend::CreatePriorityQueue(bool /*timed*/, int priority) {
    void* const stream = driver_->CreateStream(priority);
    auto owner =
        context_->Own(stream, [](GpuDriver& driver, void* dying) { driver.DestroyStream(dying); });
    return std::make_shared<GpuQueue>(events_, stream, std::move(owner));
}

std::shared_ptr<IQueue> GpuBackend::BorrowQueue(void* native) {
    driver_->CheckStream(native);
    return std::make_shared<GpuQueue>(events_, native, nullptr);
}

bool GpuBackend::FreeForeign(void* pointer) {
    const PointerFacts facts = driver_->Examine(pointer);
    RefuseOtherDevice(*this, pointer, facts);
    const bool on_device = facts.space == Space::Device || facts.space == Space::Managed;
    if (!on_device || (facts.size != 0 && facts.base != pointer)) return false;
    driver_->Free(facts.space, pointer);
    return true;
}

ForeignMemory GpuBackend::ImportPointer(void* pointer, std::size_t bytes,
                                        std::optional<MemoryType> stated) {
    const PointerFacts facts = driver_->Examine(pointer);
    RefuseOtherDevice(*this, pointer, facts);
    ForeignMemory memory{{{pointer}, kUnlimited, nullptr}, MemoryType::Host, nullptr};
    if (facts.size != 0) {
        const auto* const begin = static_cast<const std::byte*>(pointer);
        auto room = static_cast<std::size_t>(facts.base + facts.size - begin);
        if (facts.space == Space::Pinned && bytes > room &&
            IsOnlyRegistered(begin, bytes, stated)) {
            return memory;
        }
        if (facts.space == Space::Device && bytes != 0) {
            room = std::min(room, MeasureMapped(*driver_, begin, std::min(bytes, room)));
        }
        memory.allocation.size = facts.space == Space::Pageable ? 0 : room;
    }
    if (facts.space == Space::Device) memory.type = MemoryType::Device;
    if (facts.space == Space::Managed) memory.type = MemoryType::Unified;
    if (facts.space == Space::Pinned) {
        memory.type = MemoryType::Shared;
        if (driver_->GetMappedAddress(pointer) != pointer) memory.type = MemoryType::Host;
    }
    if (stated == MemoryType::SVM && facts.space == GetSpace(MemoryType::SVM)) {
        memory.type = MemoryType::SVM;
    }
    if (!IsDivisible(memory.type)) AddWholeDeviceMapping(context_, memory.allocation);
    return memory;
}

/// The application's memory goes on where a registration ends, and an allocation does not. The
/// drivers do not say which of the two they have, so for one that is not ours the caller's word or
/// the last byte tells.
bool GpuBackend::IsOnlyRegistered(const std::byte* pointer, std::size_t bytes,
                                  std::optional<MemoryType> stated) {
    if (FindProtected(pointer)) return false;
    return stated == MemoryType::Host || pinned_->Find(pointer) ||
           driver_->Examine(pointer + bytes - 1).space == Space::Pinned;
}

std::function<void(void*)> GpuBackend::GetDeleter(void* pointer, MemoryType /*type*/) {
    const PointerFacts facts = driver_->Examine(pointer);
    if (facts.space == Space::Pageable || (facts.size != 0 && facts.base != pointer)) {
        throw InvalidArgument(FormatAddress(pointer) + " is not the start of an allocation that " +
                              ToString(GetType()) + " can free; borrow it, or pass a deleter");
    }
    return [events = events_, space = facts.space](void* dying) {
        ReleaseQuietly([&] { events->GetLiveDriver().Free(space, dying); });
    };
}

Space GpuBackend::ClassifyHostRange(const void* pointer, std::size_t bytes) {
    if (pinned_->Holds(pointer, bytes)) return Space::Pinned;
    const PointerFacts first = driver_->Examine(pointer);
    if (first.space == Space::Pageable) return Space::Pageable;
    const auto* const end = static_cast<const std::byte*>(pointer) + bytes;
    if (first.size != 0 && end <= first.base + first.size) return first.space;
    // A range that is only partly pinned must be treated as pageable.
    const bool whole = (first.size == 0 || first.space != Space::Pinned) &&
                       driver_->Examine(end - 1).space == first.space;
    if (whole) return first.space;
    if (first.space == Space::Pinned) return Space::Pageable;
    throw InvalidArgument(FormatBytes(bytes) + " at " + FormatAddress(pointer) +
                          " run past the end of their allocation");
}

bool GpuBackend::CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch, const Region& src,
                             Pitch src_pitch, Extent extent) {
    // Slices with no gap between them are one tall slice.
    if (dst_pitch.slice == dst_pitch.row * extent.height &&
        src_pitch.slice == src_pitch.row * extent.height) {
        extent = {extent.width, extent.height * extent.depth, 1};
    }
    for (std::size_t slice = 0; slice < extent.depth; ++slice) {
        const Rows rows{dst.Address() + (slice * dst_pitch.slice),
                        dst_pitch.row,
                        src.Address() + (slice * src_pitch.slice),
                        src_pitch.row,
                        extent.width,
                        extent.height};
        if (!driver_->CopyRows(rows, queue.GetNative())) return false;
    }
    return true;
}

bool GpuBackend::LoadMoveKernel() {
    // Without concurrent managed access, any kernel would take mapped Unified memory from the host.
    const bool harmless =
        IsDivisible(MemoryType::Unified) || !GetDeviceInfo().Supports(MemoryType::Unified);
    return harmless && driver_->FindMoveKernel() != nullptr;
}

bool GpuBackend::IsInKernelReach(const Region& region, bool /*written*/) {
    if (region.space != Space::Pinned) return true;
    if (const std::optional<AddressRanges::Rest> ours = pinned_->Find(region.Address())) {
        return ours->value != MemoryType::Host;
    }
    void* mapped = nullptr;  // Memory that is not mapped for this device is left to the driver.
    Succeeds([&] { mapped = driver_->GetMappedAddress(region.Address()); });
    return mapped == region.Address();
}

void GpuBackend::LaunchMove(IQueue& queue, const MoveLaunch& launch) {
    MoveShape shape = MakeMoveShape(launch);
    std::array<void*, 3> memory = {launch.dst.base, launch.src.base, launch.table.base};
    std::array<void*, 4> arguments = {static_cast<void*>(memory.data()),
                                      static_cast<void*>(&memory[1]),
                                      static_cast<void*>(&memory[2]), &shape};
    driver_->Launch(driver_->FindMoveKernel(), ChooseGrid(shape, GetDeviceInfo(), kMoveGroupSize),
                    arguments.data(), queue.GetNative());
}

bool GpuBackend::CanReach(IBackend& other) {
    auto* const peer = dynamic_cast<GpuBackend*>(&other);
    return peer != nullptr && peer->GetType() == GetType() && driver_->EnablePeer(*peer->driver_);
}

Allocation GpuBackend::RegisterHostMemory(void* pointer, std::size_t bytes) {
    const ReadOnlyPages read_only(pointer, bytes);
    if (read_only.HasShared() && !read_only.CoversAll()) {
        throw InvalidArgument("the range at " + FormatAddress(pointer) +
                              " is read-only in part: register each part by itself");
    }
    if (read_only.IsEmpty() || read_only.HasShared() || GetDeviceInfo().vendor != "NVIDIA") {
        return Pin(pointer, bytes, !read_only.IsEmpty());
    }
    // NVIDIA's driver 580 never returns from pinning a private mapping that is read-only. Pinned as
    // writable, its pages become the process's own copies.
    Allocation pinned;
    read_only.WhileWritable([&] { pinned = Pin(pointer, bytes, /*read_only=*/false); });
    return pinned;
}

Allocation GpuBackend::Pin(void* pointer, std::size_t bytes, bool read_only) {
    driver_->Register(pointer, bytes, read_only);
    const std::shared_ptr<void> owner =
        context_->Own(pointer, [](GpuDriver& driver, void* dying) { driver.Unregister(dying); });
    void* const mapped = driver_->GetMappedAddress(pointer);
    const MemoryType type = mapped == pointer ? MemoryType::Shared : MemoryType::Host;
    return {{mapped}, bytes, ListAsPinned(owner, bytes, type)};
}

/// Notes the memory that `owner` points to, and keeps it, for as long as the result lives.
std::shared_ptr<void> GpuBackend::ListAsPinned(const std::shared_ptr<void>& owner,
                                               std::size_t bytes, MemoryType type) {
    std::shared_ptr<void> listing =
        Own(owner.get(), [pinned = pinned_](void* dying) { pinned->Remove(dying); });
    pinned_->Add(owner.get(), bytes, type);
    return KeepTogether(owner, std::move(listing));
}

bool GpuBackend::Prefetch(IQueue& queue, void* pointer, std::size_t bytes, Location location) {
    if (!GetDeviceInfo().sharing.Migrates()) return false;
    driver_->Prefetch(pointer, bytes, location, queue.GetNative());
    return true;
}

bool GpuBackend::Advise(void* pointer, std::size_t bytes, Advice advice, Location location) {
    if (!GetDeviceInfo().sharing.Migrates()) return false;
    if (advice != Advice::Reset) {
        driver_->Advise(pointer, bytes, advice, location, /*set=*/true);
        return true;
    }
    for (const Advice kind : {Advice::ReadMostly, Advice::PreferredLocation, Advice::AccessedBy}) {
        driver_->Advise(pointer, bytes, kind, Location::Device, /*set=*/false);
    }
    driver_->Advise(pointer, bytes, Advice::AccessedBy, Location::Host, /*set=*/false);
    return true;
}

}  // namespace drv_gpu_lib::detail
