#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "DrvGPU/core/memory_kinds.hpp"

namespace drv_gpu_lib::detail {

/// A thread-safe set of ranges that do not overlap, each with a value.
template <typename Value>
class RangesOf {
public:
    struct Rest {
        std::size_t bytes;
        Value value;
    };

    void Add(const void* begin, std::size_t bytes, Value value) {
        const std::lock_guard lock(mutex_);
        ranges_[reinterpret_cast<std::uintptr_t>(begin)] = {bytes, std::move(value)};
    }

    void Remove(const void* begin) noexcept {
        const std::lock_guard lock(mutex_);
        ranges_.erase(reinterpret_cast<std::uintptr_t>(begin));
    }

    /// From `pointer` to the end of the range that holds it.
    [[nodiscard]] std::optional<Rest> Find(const void* pointer) {
        const auto address = reinterpret_cast<std::uintptr_t>(pointer);
        const std::lock_guard lock(mutex_);
        const auto after = ranges_.upper_bound(address);
        if (after == ranges_.begin()) return std::nullopt;
        const auto& [begin, range] = *std::prev(after);
        if (address - begin >= range.bytes) return std::nullopt;
        return Rest{range.bytes - (address - begin), range.value};
    }

    /// Whether one range holds all of `bytes` from `pointer`.
    [[nodiscard]] bool Holds(const void* pointer, std::size_t bytes) {
        const std::optional<Rest> rest = Find(pointer);
        return rest && rest->bytes >= bytes;
    }

private:
    std::mutex mutex_;
    std::map<std::uintptr_t, Rest> ranges_;
};

using AddressRanges = RangesOf<MemoryType>;

}  // namespace drv_gpu_lib::detail
