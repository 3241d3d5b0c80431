#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace drv_gpu_lib::detail {

/// A thread-safe set of ranges that do not overlap.
class AddressRanges {
public:
    void Add(const void* begin, std::size_t bytes) {
        const std::lock_guard lock(mutex_);
        sizes_[reinterpret_cast<std::uintptr_t>(begin)] = bytes;
    }

    void Remove(const void* begin) noexcept {
        const std::lock_guard lock(mutex_);
        sizes_.erase(reinterpret_cast<std::uintptr_t>(begin));
    }

    /// The bytes from `pointer` to the end of the range that holds it.
    [[nodiscard]] std::optional<std::size_t> Find(const void* pointer) {
        const auto address = reinterpret_cast<std::uintptr_t>(pointer);
        const std::lock_guard lock(mutex_);
        const auto after = sizes_.upper_bound(address);
        if (after == sizes_.begin()) return std::nullopt;
        const auto [begin, bytes] = *std::prev(after);
        return address - begin < bytes ? std::optional(bytes - (address - begin)) : std::nullopt;
    }

private:
    std::mutex mutex_;
    std::map<std::uintptr_t, std::size_t> sizes_;
};

}  // namespace drv_gpu_lib::detail
