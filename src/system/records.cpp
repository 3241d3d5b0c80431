#include "src/system/records.hpp"

#include <cstdint>
#include <mutex>
#include <new>

#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"

namespace drv_gpu_lib::detail {

__thread ThreadState this_thread;

namespace {

/// Records come in slabs. One by one from the heap, those of many buffers would lie on more pages
/// than the processor's address cache holds.
constexpr std::size_t kSlabBytes = 8192;
constexpr std::uint32_t kRecordsInSlab = (kSlabBytes / kRecordBytes) - 1;

/// The head of a slab, in the place of its first record.
struct Slab {
    SpareRecord* spare = nullptr;
    std::uint32_t spare_count = 0;
    Slab* next = nullptr;  // of those that have a spare record
};

/// The records that no thread is keeping.
struct Depot {
    SpinLock lock;
    Slab* slabs = nullptr;
    std::size_t unused_slabs = 0;
} depot;

/// The rest of a slab's records, as a list.
Slab TakeSpares() {
    std::unique_lock lock(depot.lock);
    if (Slab* const slab = depot.slabs) {
        depot.slabs = slab->next;
        if (slab->spare_count == kRecordsInSlab) --depot.unused_slabs;
        return std::exchange(*slab, {});
    }
    lock.unlock();
    auto* const bytes =
        static_cast<std::byte*>(::operator new(kSlabBytes, std::align_val_t{kSlabBytes}));
    ::new (bytes) Slab;
    Slab taken;
    for (std::size_t at = kSlabBytes - kRecordBytes; at != 0; at -= kRecordBytes) {
        taken.spare = ::new (bytes + at) SpareRecord{taken.spare};
        ++taken.spare_count;
    }
    return taken;
}

/// Gives up to `count` records from the front of `list` back to their slabs, and returns the rest.
SpareRecord* ReturnSpares(SpareRecord* list, std::uint32_t count = UINT32_MAX) noexcept {
    if (IsForkedChild()) return nullptr;
    const std::lock_guard lock(depot.lock);
    for (; list != nullptr && count != 0; --count) {
        SpareRecord* const record = std::exchange(list, list->next);
        auto* const slab =
            reinterpret_cast<Slab*>(reinterpret_cast<std::uintptr_t>(record) & ~(kSlabBytes - 1));
        record->next = std::exchange(slab->spare, record);
        if (slab->spare_count++ == 0) slab->next = std::exchange(depot.slabs, slab);
        if (slab->spare_count == kRecordsInSlab) ++depot.unused_slabs;
    }
    return list;
}

/// Twice what it gives back at once, so that a thread that hovers at the limit does not trade.
constexpr std::uint32_t kMostKept = 2 * kRecordsInSlab;

enum class ThreadPhase : std::uint8_t { New, Keeping, Ended };
thread_local ThreadPhase thread_phase = ThreadPhase::New;

/// False once the thread's destructors have run: from then on it keeps none.
bool MayKeepRecords() noexcept {
    struct AtThreadEnd {
        ~AtThreadEnd() {
            thread_phase = ThreadPhase::Ended;
            this_thread.record_room = 0;
            ReturnSpares(std::exchange(this_thread.records, nullptr));
        }
    };
    if (thread_phase == ThreadPhase::New) {
        thread_local const AtThreadEnd at_end;
        thread_phase = ThreadPhase::Keeping;
        this_thread.record_room = kMostKept;
    }
    return thread_phase == ThreadPhase::Keeping && !IsForkedChild();
}

}  // namespace

void* TakeRecordSlowly() {
    if (IsForkedChild()) ThrowProcessHalted();
    const Slab taken = TakeSpares();
    if (MayKeepRecords()) {
        this_thread.records = taken.spare->next;
        this_thread.record_room = kMostKept - (taken.spare_count - 1);
    } else {
        ReturnSpares(taken.spare->next);
    }
    return taken.spare;
}

void ReturnRecordSlowly(void* record) noexcept {
    if (!MayKeepRecords()) {
        ReturnSpares(::new (record) SpareRecord{nullptr});
        return;
    }
    if (this_thread.record_room == 0) {
        this_thread.records = ReturnSpares(this_thread.records, kMostKept / 2);
        this_thread.record_room = kMostKept / 2;
    }
    this_thread.records = ::new (record) SpareRecord{this_thread.records};
    --this_thread.record_room;
}

void FreeSpareRecords() noexcept {
    Slab* unused = nullptr;
    std::unique_lock lock(depot.lock);
    for (Slab** link = &depot.slabs; depot.unused_slabs != 0;) {
        Slab* const slab = *link;
        if (slab->spare_count == kRecordsInSlab) {
            *link = std::exchange(slab->next, std::exchange(unused, slab));
            --depot.unused_slabs;
        } else {
            link = &slab->next;
        }
    }
    lock.unlock();
    while (unused != nullptr) {
        ::operator delete(std::exchange(unused, unused->next), std::align_val_t{kSlabBytes});
    }
}

}  // namespace drv_gpu_lib::detail
