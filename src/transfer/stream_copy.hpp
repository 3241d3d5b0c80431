#pragma once

#include <cstddef>

namespace drv_gpu_lib::detail {

/// memcpy for data that this core will not read again. Its stores bypass the cache, which saves
/// reading each destination line before it is overwritten.
void StreamCopy(void* dst, const void* src, std::size_t bytes) noexcept;

}  // namespace drv_gpu_lib::detail
