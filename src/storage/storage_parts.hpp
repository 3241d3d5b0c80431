#pragma once

#include <atomic>
#include <cstddef>

#include "src/storage/hand_over.hpp"
#include "src/storage/stream_uses.hpp"

namespace drv_gpu_lib::detail {

/// What a Storage makes at first need.
struct StorageParts {
    StorageParts(IMapping* mapping, bool mapped) noexcept : hand_over(mapping, mapped) {}

    HandOver hand_over;
    StreamUses uses;
    /// For a slice: what it is a part of, and where.
    StoragePtr whole;
    std::size_t offset = 0;
    std::atomic<std::size_t> slices{0};
};

}  // namespace drv_gpu_lib::detail
