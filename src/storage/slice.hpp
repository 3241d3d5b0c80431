#pragma once

#include <cstddef>

#include "DrvGPU/detail/storage/storage.hpp"

namespace drv_gpu_lib::detail {

/// See MakeSlice. The range lies in `whole`, and is not empty.
[[nodiscard]] StoragePtr MakeSliceStorage(Storage& whole, std::size_t offset, std::size_t bytes,
                                          StreamRef named);

}  // namespace drv_gpu_lib::detail
