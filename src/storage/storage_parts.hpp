#pragma once

#include <atomic>
#include <cstddef>

#include "src/order/loans.hpp"
#include "src/storage/hand_over.hpp"
#include "src/storage/stream_uses.hpp"

namespace drv_gpu_lib::detail {

/// What a Storage makes at first need.
struct StorageParts {
    StorageParts(IMapping* mapping, bool mapped) noexcept : hand_over(mapping, mapped) {}
    StorageParts(const StorageParts&) = delete;
    StorageParts& operator=(const StorageParts&) = delete;
    ~StorageParts() {
        if (loans != nullptr && !IsProcessHalted()) loans.load()->Remove(this);
    }

    HandOver hand_over;
    StreamUses uses;
    /// For a slice: what it is a part of, and where.
    StoragePtr whole;
    std::size_t offset = 0;
    std::atomic<std::size_t> slices{0};
    std::atomic<bool> release_after_device{false};
    /// Where it is listed, if it was ever lent.
    std::atomic<Loans*> loans{nullptr};
};

}  // namespace drv_gpu_lib::detail
