#include "src/system/records.hpp"

#include <mutex>

#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"

namespace drv_gpu_lib::detail {

__thread ThreadState this_thread;

namespace {

/// A thread keeps up to two batches, so that one that hovers at a boundary does not trade them.
constexpr std::uint32_t kBatch = 64;
constexpr std::align_val_t kCacheLine{64};

SpinLock depot_lock;
SpareRecord* depot = nullptr;  // full batches

void FreeList(SpareRecord* list) noexcept {
    while (list != nullptr) ::operator delete(std::exchange(list, list->next), kCacheLine);
}

enum class ThreadPhase : std::uint8_t { New, Keeping, Ended };
thread_local ThreadPhase thread_phase = ThreadPhase::New;

/// False once the thread's destructors have run: from then on its records come from the heap.
bool MayKeepRecords() noexcept {
    struct AtThreadEnd {
        ~AtThreadEnd() {
            thread_phase = ThreadPhase::Ended;
            this_thread.record_room = 0;
            FreeList(std::exchange(this_thread.records, nullptr));
        }
    };
    if (thread_phase == ThreadPhase::New) {
        thread_local const AtThreadEnd at_end;
        thread_phase = ThreadPhase::Keeping;
        this_thread.record_room = 2 * kBatch;
    }
    return thread_phase == ThreadPhase::Keeping && !IsForkedChild();
}

}  // namespace

void* TakeRecordSlowly() {
    if (MayKeepRecords()) {
        const std::lock_guard lock(depot_lock);
        if (depot != nullptr) {
            SpareRecord* const first = std::exchange(depot, depot->next_batch);
            this_thread.records = first->next;
            this_thread.record_room = kBatch + 1;
            return first;
        }
    }
    return ::operator new(kRecordBytes, kCacheLine);
}

void ReturnRecordSlowly(void* record) noexcept {
    if (!MayKeepRecords()) {
        ::operator delete(record, kCacheLine);
        return;
    }
    if (this_thread.record_room == 0) {
        SpareRecord* const first = this_thread.records;
        SpareRecord* last = first;
        for (std::uint32_t count = 1; count < kBatch; ++count) last = last->next;
        this_thread.records = std::exchange(last->next, nullptr);
        this_thread.record_room = kBatch;
        const std::lock_guard lock(depot_lock);
        first->next_batch = std::exchange(depot, first);
    }
    ReturnRecord(record);
}

void FreeSpareRecords() noexcept {
    std::unique_lock lock(depot_lock);
    SpareRecord* batch = std::exchange(depot, nullptr);
    lock.unlock();
    while (batch != nullptr) FreeList(std::exchange(batch, batch->next_batch));
}

}  // namespace drv_gpu_lib::detail
