#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <string_view>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;
inline constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

/// Every address the library hands out is a multiple of this.
inline constexpr std::size_t kMinAlignment = 256;

/// "512 B", "1.50 GiB".
[[nodiscard]] DRVGPU_API std::string FormatBytes(std::size_t bytes);

/// Reads a size as people type it: "4096", "2G", "1.5 GiB", "512mb", "unlimited", or a share of
/// `whole` such as "80%". Every unit is a power of 1024. Throws InvalidArgument.
[[nodiscard]] DRVGPU_API std::size_t ParseSize(std::string_view text, std::size_t whole = 0);

namespace detail {

/// No request above this can succeed, and rounding one below it cannot overflow.
inline constexpr std::size_t kLargestRequest = std::size_t{1} << 56U;

[[nodiscard]] constexpr std::size_t AlignUp(std::size_t value, std::size_t power_of_two) noexcept {
    return (value + power_of_two - 1) & ~(power_of_two - 1);
}

[[nodiscard]] constexpr bool IsPowerOfTwo(std::size_t value) noexcept {
    return value != 0 && (value & (value - 1)) == 0;
}

/// `value` must not be 0.
[[nodiscard]] constexpr unsigned FloorLog2(std::size_t value) noexcept {
    return 63U - static_cast<unsigned>(__builtin_clzll(value));
}

[[nodiscard]] constexpr std::size_t FloorPowerOfTwo(std::size_t value) noexcept {
    return std::size_t{1} << FloorLog2(value | 1U);
}

/// These two give kUnlimited on overflow, which no range check and no allocation accepts.
[[nodiscard]] inline std::size_t SaturatingAdd(std::size_t a, std::size_t b) noexcept {
    std::size_t sum = 0;
    return __builtin_add_overflow(a, b, &sum) ? kUnlimited : sum;
}

[[nodiscard]] inline std::size_t SaturatingMultiply(std::size_t a, std::size_t b) noexcept {
    std::size_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? kUnlimited : product;
}

[[noreturn]] DRVGPU_API void ThrowOutOfRange(std::size_t offset, std::size_t bytes,
                                             std::size_t capacity);

/// For a limit that is 0 when it is not known.
[[nodiscard]] constexpr std::size_t OrUnlimited(std::size_t limit) noexcept {
    return limit == 0 ? kUnlimited : limit;
}

/// Throws InvalidArgument unless `bytes` at `offset` lie within `capacity`.
inline void CheckRange(std::size_t offset, std::size_t bytes, std::size_t capacity) {
    if (offset > capacity || bytes > capacity - offset) ThrowOutOfRange(offset, bytes, capacity);
}

/// "0x7f12..."
[[nodiscard]] DRVGPU_API std::string FormatAddress(const void* pointer);

}  // namespace detail
}  // namespace drv_gpu_lib
