#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <string>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib::detail {

/// The size of a record: host memory that is recycled without malloc, for buffers and events.
inline constexpr std::size_t kRecordBytes = 128;

struct SpareRecord {
    SpareRecord* next;
};

/// All that an allocation needs of its thread, in one variable so that it is looked up once.
struct ThreadState {
    /// The name of the newest open ScopedTag, or null.
    const std::string* tag;
    SpareRecord* records;
    /// How many more records the thread may keep.
    std::uint32_t record_room;
    /// The slot of the stream whose blocks the thread touched last: where a free looks first.
    std::uint32_t stream_slot;
    /// Which of a stream's lanes the thread takes small blocks from. See Note [Lanes].
    std::uint32_t lane_choice;
    /// How many of Timeline::Hold the thread has.
    std::uint32_t stream_holds;
};

// An extern thread_local would be read through a wrapper that checks for a constructor.
DRVGPU_API extern __thread ThreadState this_thread;

/// These two trade batches of records with the other threads, or with the heap.
[[nodiscard]] DRVGPU_API void* TakeRecordSlowly();
DRVGPU_API void ReturnRecordSlowly(void* record) noexcept;

[[nodiscard]] inline void* TakeRecord() {
    SpareRecord* const record = this_thread.records;
    if (record == nullptr) return TakeRecordSlowly();
    this_thread.records = record->next;
    ++this_thread.record_room;
    return record;
}

/// Any thread may return a record.
inline void ReturnRecord(void* record) noexcept {
    if (this_thread.record_room == 0) {
        ReturnRecordSlowly(record);
        return;
    }
    --this_thread.record_room;
    this_thread.records = ::new (record) SpareRecord{this_thread.records};
}

}  // namespace drv_gpu_lib::detail
