#pragma once

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/storage/storage.hpp"
#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib {

/// Whether it wraps memory that its owner lent only for reading: by ExternalOptions::read_only, or
/// by DLPack's flag. Every call of the library that would write to such a buffer, or to a slice of
/// it, fails with InvalidArgument. Do not write through its pointers.
[[nodiscard]] inline bool IsReadOnly(const IMemoryBuffer& buffer) noexcept {
    const detail::Storage* const storage = detail::GetStorage(buffer);
    return storage != nullptr && storage->IsReadOnly();
}

namespace detail {

inline void RequireWritable(const IMemoryBuffer& buffer) {
    if (IsReadOnly(buffer)) throw InvalidArgument("the buffer is read-only");
}

}  // namespace detail
}  // namespace drv_gpu_lib
