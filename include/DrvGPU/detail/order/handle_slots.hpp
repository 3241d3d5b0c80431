#pragma once

#include <cstddef>
#include <cstdint>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/order/timeline.hpp"
#include "DrvGPU/detail/system/atomic_array.hpp"

namespace drv_gpu_lib::detail {

/// The name of a bare handle: its value, unless that means another stream on each thread.
[[nodiscard]] inline std::uint64_t GetName(void* native, const StreamIdentity& identity) noexcept {
    return identity.per_thread ? identity.key : reinterpret_cast<std::uintptr_t>(native);
}

/// From the name of a bare handle to the slot of its timeline, with no lock. The answer is a hint,
/// which the lane of that slot checks. One thread at a time may change it.
class HandleSlots {
public:
    [[nodiscard]] std::uint32_t Find(std::uint64_t name) const noexcept {
        const std::uint64_t entry = entries_.Get(Probe(Hash(name)));
        return entry == 0 ? StreamKey::kNoSlot : static_cast<std::uint32_t>(entry);
    }

    /// `live` is how many names may still be needed. A full table starts again empty.
    void Set(std::uint64_t name, std::uint32_t slot, std::size_t live) {
        if (Find(name) == slot) return;
        if (2 * used_ >= entries_.GetSize()) {
            entries_.Set(4 * live, 0);
            Clear();
        }
        const std::size_t index = Probe(Hash(name));
        if (entries_.Get(index) == 0) ++used_;
        entries_.Set(index, (Hash(name) << 32U) | slot);
    }

    void Clear() {
        for (std::size_t i = 0; i < entries_.GetSize(); ++i) entries_.Set(i, 0);
        used_ = 0;
    }

private:
    /// 32 bits, and never 0.
    [[nodiscard]] static std::uint64_t Hash(std::uint64_t name) noexcept {
        return ((name * 0x9E3779B97F4A7C15U) >> 32U) | 0x80000000U;
    }

    /// The entry with that hash, or the empty one where it would be.
    [[nodiscard]] std::size_t Probe(std::uint64_t hash) const noexcept {
        const std::size_t size = entries_.GetSize();
        for (std::size_t step = 0; step < size; ++step) {
            const std::size_t index = (hash + step) & (size - 1);
            const std::uint64_t entry = entries_.Get(index);
            if (entry >> 32U == hash || entry == 0) return index;
        }
        return size;
    }

    AtomicArray<std::uint64_t> entries_;
    std::size_t used_ = 0;
};

}  // namespace drv_gpu_lib::detail
