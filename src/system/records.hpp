#pragma once

#include <cassert>
#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/detail/system/thread_state.hpp"

namespace drv_gpu_lib::detail {

/// Gives the slabs of records that are wholly unused back to the heap.
void FreeSpareRecords() noexcept;

template <typename T>
struct RecordAllocator {
    // NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): the standard's terms.
    using value_type = T;

    RecordAllocator() = default;
    template <typename Other>
    RecordAllocator(const RecordAllocator<Other>& /*other*/) noexcept {}

    [[nodiscard]] T* allocate([[maybe_unused]] std::size_t count) {
        static_assert(sizeof(T) <= kRecordBytes);
        assert(count == 1);
        return static_cast<T*>(TakeRecord());
    }
    void deallocate(T* record, std::size_t /*count*/) noexcept { ReturnRecord(record); }
    // NOLINTEND(readability-identifier-naming,google-explicit-constructor)

    bool operator==(const RecordAllocator& /*other*/) const noexcept { return true; }
    bool operator!=(const RecordAllocator& /*other*/) const noexcept { return false; }
};

/// std::make_shared, in a record.
template <typename T, typename... Arguments>
[[nodiscard]] std::shared_ptr<T> MakeInRecord(Arguments&&... arguments) {
    return std::allocate_shared<T>(RecordAllocator<T>(), std::forward<Arguments>(arguments)...);
}

}  // namespace drv_gpu_lib::detail
