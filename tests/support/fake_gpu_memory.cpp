// fake::Gpu: memory, and the work that touches it.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "tests/support/fake_gpu.hpp"

namespace drv_gpu_lib::test::fake {
namespace {

/// Allocations start this far into a page, since no driver promises more alignment.
constexpr std::size_t kSkew = 256;
/// New pages have one such byte, since no driver promises zeros.
constexpr char kStale = 0x5A;
/// The size of the allocation whose release is the device fence.
constexpr std::size_t kFenceBytes = 251;

/// Fresh pages, in place of those at `address` unless that is 0. Gives 0 if there are none.
std::uintptr_t MapAnonymous(std::uintptr_t address, std::size_t bytes, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address == 0 ? 0 : MAP_FIXED);
    void* const pointer = mmap(ToPointer(address), bytes, protection, flags, -1, 0);
    return pointer == MAP_FAILED ? 0 : ToNumber(pointer);
}

std::size_t RoundToPages(std::size_t bytes) {
    return (bytes + Gpu::kPage - 1) / Gpu::kPage * Gpu::kPage;
}

/// As on NVIDIA, no ordinary host memory shares a device page's addresses.
std::uintptr_t MapWholePages(std::size_t bytes, int protection) {
    const std::uintptr_t base = MapAnonymous(0, RoundToPages(bytes) + Gpu::kPage, protection);
    if (base == 0) return 0;
    const std::uintptr_t begin = RoundToPages(base);
    if (begin != base) munmap(ToPointer(base), begin - base);
    munmap(ToPointer(begin + RoundToPages(bytes)), base + Gpu::kPage - begin);
    return begin;
}

unsigned BitOf(int device) {
    return 1U << static_cast<unsigned>(device);
}

void CopyEachRow(void* dst, const void* src, const CopyShape& shape) {
    for (std::size_t row = 0; row < shape.height; ++row) {
        std::memmove(static_cast<std::byte*>(dst) + (row * shape.dst_pitch),
                     static_cast<const std::byte*>(src) + (row * shape.src_pitch), shape.width);
    }
}

}  // namespace

Area* Gpu::FindArea(std::uintptr_t address) {
    const auto after = areas_.upper_bound(address);
    if (after == areas_.begin()) return nullptr;
    Area& area = std::prev(after)->second;
    return address - area.begin < area.size ? &area : nullptr;
}

std::optional<Gpu::Span> Gpu::FindReservation(std::uintptr_t address) const {
    const auto after = reservations_.upper_bound(address);
    if (after == reservations_.begin()) return std::nullopt;
    const auto [begin, size] = *std::prev(after);
    if (address - begin >= size) return std::nullopt;
    return Span{begin, size};
}

Gpu::Reach Gpu::Classify(int device, Span span, bool by_kernel) {
    const std::uintptr_t end = span.begin + span.size;
    if (FindReservation(span.begin)) {
        for (std::uintptr_t at = span.begin; at < end;) {
            const Area* const area = FindArea(at);
            if (area == nullptr || (area->access & BitOf(device)) == 0) return Reach::Invalid;
            at = area->begin + area->size;
        }
        return Reach::Known;
    }
    const Area* const area = FindArea(span.begin);
    if (area == nullptr) return Reach::Pageable;
    const bool remote = by_kernel && area->kind == Kind::Device && area->device != device;
    if (remote && !GetDevice(device).reaches_peer) return Reach::Invalid;
    return end <= area->begin + area->size ? Reach::Known : Reach::Invalid;
}

void Gpu::RequireUnused(Span span) {
    std::vector<Serial> users;
    bool harmed = false;
    for (const auto& [serial, work] : pending_) {
        for (const Span& used : work.uses) {
            if (used.begin >= span.begin + span.size || span.begin >= used.begin + used.size) {
                continue;
            }
            users.push_back(serial);
            harmed = harmed || GetDevice(work.device).fault == Success;
        }
    }
    if (harmed) violations_.emplace_back(kReleaseInUse);
    Run(std::move(users));
}

Status Gpu::GetFreeMemory(int current, std::size_t* free, std::size_t* total) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    *free = settings_.claimed_free.value_or(kMemory - GetDevice(current).used);
    *total = kMemory;
    return Success;
}

Status Gpu::Allocate(int current, Kind kind, std::size_t bytes, void** pointer) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    if (bytes == 0) return Refuse("allocation of nothing", InvalidValue);
    std::size_t& used = GetDevice(current).used;
    if (bytes > (kind == Kind::Device ? kMemory - used : 2 * kMemory)) return NoMemory;
    const std::uintptr_t base = MapWholePages(bytes + kSkew, PROT_READ | PROT_WRITE);
    if (base == 0) return NoMemory;
    if (kind == Kind::Device) used += bytes;
    areas_[base + kSkew] = {base + kSkew, bytes, kind, current};
    *pointer = ToPointer(base + kSkew);
    return Success;
}

Status Gpu::Register(int current, void* pointer, std::size_t bytes, bool read_only) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    const std::uintptr_t begin = ToNumber(pointer);
    if (FindArea(begin) != nullptr ||
        areas_.lower_bound(begin) != areas_.lower_bound(begin + bytes)) {
        return AlreadyRegistered;
    }
    // The kernel refuses to write the first byte back to a page that is read-only.
    const iovec first{pointer, 1};
    const bool writable =
        process_vm_writev(getpid(), &first, 1, &first, 1, 0) == 1 || errno != EFAULT;
    if (!writable && !read_only) return InvalidValue;
    if (writable && read_only) violations_.emplace_back("read-only pinning of writable memory");
    areas_[begin] = {begin, bytes, Kind::Registered, current};
    return Success;
}

Status Gpu::Free(int current, Kind kind, const void* pointer) {
    Lock lock(mutex_);
    const auto found = areas_.find(ToNumber(pointer));
    if (found == areas_.end()) return Refuse("release of memory that is not live", InvalidValue);
    const Area area = found->second;
    if ((area.kind == Kind::Managed ? Kind::Device : area.kind) != kind) {
        return Refuse("release of memory by the wrong call", InvalidValue);
    }
    RequireUnused({area.begin, area.size});
    areas_.erase(found);
    if (area.kind == Kind::Device) GetDevice(area.device).used -= area.size;
    if (kind != Kind::Registered)
        munmap(ToPointer(area.begin - kSkew), RoundToPages(area.size + kSkew));
    // The library may lean on the wait of its fence, which `drvgpu check` proves, and on no other.
    if (area.kind == Kind::Device && area.size == kFenceBytes) {
        Finish(lock, area.device, ListWork(area.device), /*wait=*/true);
    }
    return Leave(current, area.kind == Kind::Device || current < 0 ? area.device : current);
}

std::optional<Area> Gpu::Examine(const void* pointer) {
    const Lock lock(mutex_);
    const Area* const area = FindArea(ToNumber(pointer));
    if (area == nullptr) return std::nullopt;
    const Span extent = FindReservation(area->begin).value_or(Span{area->begin, area->size});
    return Area{extent.begin, extent.size, area->kind, area->device, area->access, area->on_host};
}

Area Gpu::FindAddresses(const void* pointer) {
    const Lock lock(mutex_);
    const Span reserved = FindReservation(ToNumber(pointer)).value_or(Span{});
    return {reserved.begin, reserved.size};
}

std::optional<Area> Gpu::FindMapping(const void* pointer) {
    const Lock lock(mutex_);
    const Area* const area = FindArea(ToNumber(pointer));
    return area == nullptr ? std::nullopt : std::optional(*area);
}

Status Gpu::Hint(int current, const void* pointer, std::size_t bytes) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    if (!settings_.concurrent_managed) return Refuse("hint that cannot be taken", InvalidDevice);
    const Area* const area = FindArea(ToNumber(pointer));
    const bool managed = area != nullptr && area->kind == Kind::Managed &&
                         ToNumber(pointer) + bytes <= area->begin + area->size;
    return managed ? Success : Refuse("hint outside managed memory", InvalidValue);
}

Status Gpu::Reserve(std::size_t bytes, std::uintptr_t* address) {
    const Lock lock(mutex_);
    if (bytes == 0 || bytes % kPage != 0) return Refuse("reservation of odd size", InvalidValue);
    *address = MapWholePages(bytes, PROT_NONE);
    if (*address == 0) return NoMemory;
    reservations_[*address] = bytes;
    return Success;
}

Status Gpu::Unreserve(std::uintptr_t address, std::size_t bytes) {
    const Lock lock(mutex_);
    const auto found = reservations_.find(address);
    if (found == reservations_.end() || found->second != bytes ||
        areas_.lower_bound(address) != areas_.lower_bound(address + bytes)) {
        return Refuse("release of addresses that are mapped or not reserved", InvalidValue);
    }
    reservations_.erase(found);
    munmap(ToPointer(address), bytes);
    return Success;
}

Status Gpu::CreatePages(int device, std::size_t bytes, PageKind kind, std::uintptr_t* handle) {
    const Lock lock(mutex_);
    if (const Status status = Enter(device)) return status;
    if (bytes == 0 || bytes % kPage != 0) return Refuse("pages of odd size", InvalidValue);
    const std::size_t on_device = kind == PageKind::OnHost ? 0 : bytes;
    if (on_device > kMemory - GetDevice(device).used) return NoMemory;
    int file = -1;
    if (kind != PageKind::Plain) {
        file = memfd_create("fake pages", MFD_CLOEXEC);
        if (pwrite(file, &kStale, 1, static_cast<off_t>(bytes - 1)) != 1) return NoMemory;
    }
    GetDevice(device).used += on_device;
    *handle = ++next_;
    pages_[*handle] = {bytes, device, kind, file};
    return Success;
}

Status Gpu::ExportPages(std::uintptr_t handle, int* descriptor) {
    const Lock lock(mutex_);
    const auto pages = pages_.find(handle);
    if (pages == pages_.end() || pages->second.kind != PageKind::Shareable) {
        return Refuse("export of pages that were not made for it", InvalidValue);
    }
    *descriptor = fcntl(pages->second.file, F_DUPFD_CLOEXEC, 0);
    return Success;
}

Status Gpu::ImportPages(int current, int descriptor, std::uintptr_t* handle) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    struct stat file{};
    if (fstat(descriptor, &file) != 0 || fcntl(descriptor, F_GET_SEALS) != F_SEAL_SEAL)
        return Unknown;
    *handle = ++next_;
    pages_[*handle] = {static_cast<std::size_t>(file.st_size), current, PageKind::Imported,
                       fcntl(descriptor, F_DUPFD_CLOEXEC, 0)};
    return Success;
}

Status Gpu::ReleasePages(std::uintptr_t handle) {
    const Lock lock(mutex_);
    const auto dying = pages_.extract(handle);
    if (dying.empty()) return Refuse("release of dead pages", InvalidValue);
    const Pages& pages = dying.mapped();
    if (pages.kind <= PageKind::Shareable) GetDevice(pages.device).used -= pages.size;
    if (pages.file >= 0) close(pages.file);
    return Success;
}

Status Gpu::OpenIpc(int current, const void* pointer) {
    const Lock lock(mutex_);
    if (const Status status = Enter(current)) return status;
    if (areas_.count(ToNumber(pointer)) == 0) return InvalidHandle;
    opened_.insert(ToNumber(pointer));
    return Success;
}

Status Gpu::CloseIpc(const void* pointer) {
    const Lock lock(mutex_);
    return opened_.extract(ToNumber(pointer)).empty()
               ? Refuse("close of memory that is not open", InvalidValue)
               : Success;
}

Status Gpu::Map(std::uintptr_t address, std::size_t bytes, std::uintptr_t handle) {
    const Lock lock(mutex_);
    const auto found = pages_.find(handle);
    const Span room = FindReservation(address).value_or(Span{});
    if (found == pages_.end() || address % kPage != 0 || address + bytes > room.begin + room.size ||
        FindArea(address) != nullptr ||
        areas_.lower_bound(address) != areas_.lower_bound(address + bytes)) {
        return Refuse("mapping that does not fit", InvalidValue);
    }
    const Pages& pages = found->second;
    if (pages.size != bytes) {
        return pages.kind == PageKind::Imported
                   ? NotSupported
                   : Refuse("mapping of a part of the pages", NotSupported);
    }
    const int sharing = pages.file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    if (mmap(ToPointer(address), bytes, PROT_READ | PROT_WRITE, MAP_FIXED | sharing, pages.file,
             0) == MAP_FAILED) {
        return NoMemory;
    }
    if (pages.file < 0) *static_cast<char*>(ToPointer(address)) = kStale;
    areas_[address] = {address,      bytes, Kind::Mapped,
                       pages.device, 0,     pages.kind == PageKind::OnHost};
    return Success;
}

Status Gpu::Unmap(std::uintptr_t address, std::size_t bytes) {
    const Lock lock(mutex_);
    const auto found = areas_.find(address);
    if (found == areas_.end() || found->second.kind != Kind::Mapped ||
        found->second.size != bytes) {
        return Refuse("unmap of anything but one whole mapping", InvalidValue);
    }
    RequireUnused({address, bytes});
    areas_.erase(found);
    MapAnonymous(address, bytes, PROT_NONE);
    return Success;
}

Status Gpu::Grant(std::uintptr_t address, std::size_t bytes, int device) {
    const Lock lock(mutex_);
    for (std::uintptr_t at = address; at < address + bytes;) {
        Area* const area = FindArea(at);
        if (area == nullptr || area->kind != Kind::Mapped ||
            (area->device != device && !settings_.peers)) {
            return Refuse("access to pages that cannot have it", InvalidValue);
        }
        area->access |= BitOf(device);
        at = area->begin + area->size;
    }
    return Success;
}

Status Gpu::Copy(int current, void* stream, void* dst, const void* src, const CopyShape& shape) {
    Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    if (shape.width == 0 || shape.height == 0) return Success;
    if (shape.height > 1 && std::min(shape.dst_pitch, shape.src_pitch) < shape.width) {
        return InvalidValue;
    }
    const Span to{ToNumber(dst), ((shape.height - 1) * shape.dst_pitch) + shape.width};
    const Span from{ToNumber(src), ((shape.height - 1) * shape.src_pitch) + shape.width};
    const Reach dst_reach = Classify(current, to, /*by_kernel=*/false);
    const Reach src_reach = Classify(current, from, /*by_kernel=*/false);
    if (dst_reach == Reach::Invalid || src_reach == Reach::Invalid) {
        // A range that runs out of registered memory gets a plain error.
        const Area* const area = FindArea((dst_reach == Reach::Invalid ? to : from).begin);
        if (area != nullptr && area->kind == Kind::Registered) return InvalidValue;
        return Refuse("copy outside accessible memory", InvalidValue);
    }
    if (shape.height == 1 && to.begin < from.begin + from.size && from.begin < to.begin + to.size) {
        violations_.emplace_back("copy between ranges that overlap");
    }
    if (queue->capture != 0 && (dst_reach == Reach::Pageable || src_reach == Reach::Pageable)) {
        return BreakCapture(queue->capture, "capture of a copy of pageable memory");
    }
    Work work{[=] { CopyEachRow(dst, src, shape); }, {to, from}};
    if (dst_reach == Reach::Pageable) {
        return Finish(lock, current, {Enqueue(*queue, std::move(work))}, /*wait=*/true);
    }
    if (src_reach == Reach::Pageable) {
        std::string staged(shape.width * shape.height, '\0');
        CopyEachRow(staged.data(), src, {shape.width, shape.height, shape.width, shape.src_pitch});
        work.uses[1] = {};
        work.run = [dst, shape, staged = std::move(staged)] {
            CopyEachRow(dst, staged.data(),
                        {shape.width, shape.height, shape.dst_pitch, shape.width});
        };
    }
    Enqueue(*queue, std::move(work));
    return Success;
}

Status Gpu::Fill(int current, void* stream, void* dst, std::size_t count, std::uint32_t pattern,
                 std::size_t pattern_bytes) {
    const Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    if (count == 0) return Success;
    const Span span{ToNumber(dst), count * pattern_bytes};
    if (span.begin % pattern_bytes != 0 ||
        Classify(current, span, /*by_kernel=*/true) != Reach::Known) {
        return Refuse("fill that is misaligned or outside accessible memory", InvalidValue);
    }
    const auto fill = [=] {
        auto* const bytes = static_cast<std::byte*>(dst);
        std::memcpy(bytes, &pattern, pattern_bytes);
        for (std::size_t done = pattern_bytes; done < span.size; done *= 2) {
            std::memcpy(bytes + done, bytes, std::min(done, span.size - done));
        }
    };
    Enqueue(*queue, {fill, {span}});
    return Success;
}

Status Gpu::Launch(int current, void* stream, const void* memory, std::size_t bytes,
                   std::chrono::microseconds duration, std::function<void()> work) {
    const Lock lock(mutex_);
    Queue* queue = nullptr;
    if (const Status status = EnterQueue(current, stream, &queue)) return status;
    const Span span{bytes == 0 ? 0 : ToNumber(memory), bytes};
    if (bytes != 0 && Classify(current, span, /*by_kernel=*/true) != Reach::Known) {
        work = [this, current] { GetDevice(current).fault = IllegalAddress; };
    }
    Enqueue(*queue, {std::move(work), {span}}, duration);
    return Success;
}

}  // namespace drv_gpu_lib::test::fake
