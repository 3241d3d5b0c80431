#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/order/device_context.hpp"

// What IBackend's own copies and the copy engine share.

namespace drv_gpu_lib::detail {

/// A region under the one name that its bytes have: an offset within the outermost handle, or with
/// a null `root` an address.
struct RootedRegion {
    const void* root;
    std::uintptr_t begin;

    [[nodiscard]] bool Overlaps(std::size_t bytes, const RootedRegion& other,
                                std::size_t other_bytes) const noexcept {
        return root == other.root && begin < other.begin + other_bytes &&
               other.begin < begin + bytes;
    }
};

/// `backend` is the memory's own, and may be null unless that is Device memory.
[[nodiscard]] RootedRegion Locate(IBackend* backend, const Region& region);

/// Whether pageable memory begins in a pinned range. The driver refuses to copy that by itself.
/// It is rare, and asking takes time, so this is for after a refusal.
[[nodiscard]] bool IsPartlyPinned(IBackend& backend, const Region& host, std::size_t span);

/// Enqueues a copy between device or managed ranges that may overlap, as memmove would do it.
void EnqueueMove(IBackend& backend, const TimelinePtr& stream, const Region& dst, const Region& src,
                 std::size_t bytes);

/// Runs `work`. If that throws, what it enqueued may still be using memory that is about to go, so
/// `stream` is finished first. It may be null.
template <typename Work>
auto FinishIfThrows(Timeline* stream, Work&& work) {
    try {
        return std::forward<Work>(work)();
    } catch (...) {
        // The first failure is the one to report.
        if (stream != nullptr) Succeeds([&] { stream->Finish(); });
        throw;
    }
}

}  // namespace drv_gpu_lib::detail
