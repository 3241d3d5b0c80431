#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace drv_gpu_lib {

// NOLINTNEXTLINE(performance-enum-size): the underlying type is part of the specification.
enum class MemoryType {
    Device,   ///< On the device. The host reaches it by copies.
    Host,     ///< Ordinary pageable memory. Kernels cannot reach it.
    Shared,   ///< Pinned host memory that kernels read and write in place.
    SVM,      ///< One address for the host and for kernels.
    Unified,  ///< One address, with pages that the driver migrates.
};

inline constexpr std::array<MemoryType, 5> kMemoryTypes = {
    MemoryType::Device, MemoryType::Host, MemoryType::Shared, MemoryType::SVM, MemoryType::Unified};

[[nodiscard]] constexpr const char* ToString(MemoryType type) noexcept {
    constexpr std::array<const char*, 5> kNames = {"Device", "Host", "Shared", "SVM", "Unified"};
    const auto index = static_cast<std::size_t>(type);
    return index < kNames.size() ? kNames[index] : "invalid";
}

/// Bits for every `flags` argument. Unknown bits, and bits that do not apply to the memory type,
/// are refused.
struct MemoryFlags {
    // NOLINTBEGIN(readability-identifier-naming): they are used like enumerators.
    static constexpr unsigned Default = 0;
    /// A driver allocation of its own, of the exact size and never recycled: for IPC, GPU-aware
    /// MPI and libraries that need a base pointer.
    static constexpr unsigned Dedicated = 1U << 0U;
    /// Filled with zeros, in order on the stream of the allocation.
    static constexpr unsigned Zeroed = 1U << 1U;
    /// Device: when the device or the budget is full, give Shared memory instead of failing.
    static constexpr unsigned HostFallback = 1U << 2U;
    /// Shared: pinned for every device of the backend. Throws Unsupported where it cannot be.
    static constexpr unsigned Portable = 1U << 3U;
    /// Shared: reachable by kernels. Always so; the bit states the intent.
    static constexpr unsigned Mapped = 1U << 4U;
    /// Shared: a hint that the host only writes. Host reads may then be very slow.
    static constexpr unsigned WriteCombined = 1U << 5U;
    /// SVM and Unified: the kind of sharing, where the default is the best the device has.
    static constexpr unsigned CoarseGrain = 1U << 6U;
    static constexpr unsigned FineGrain = 1U << 7U;
    /// SVM and Unified: fine-grain, with atomics that host and device both see.
    static constexpr unsigned Atomics = 1U << 8U;
    /// SVM and Unified: ordinary host memory, on a device whose kernels can use any pointer.
    static constexpr unsigned System = 1U << 9U;
    /// Device: whole, zeroed pages of its own that are never recycled, for SendBuffer and
    /// ShareBuffer. It keeps one descriptor open.
    static constexpr unsigned Shareable = 1U << 10U;
    // NOLINTEND(readability-identifier-naming)
};

/// What MemoryPool::Suspend does with the contents of the Device memory that it gives back.
enum class SuspendMode : std::uint8_t {
    Keep,     ///< Saves them in pinned host memory.
    Discard,  ///< Drops them: the memory is zero after Resume.
    OnHost,   ///< Moves them to host pages at the same addresses, where kernels can go on using
              ///< them.
};

[[nodiscard]] constexpr const char* ToString(SuspendMode mode) noexcept {
    constexpr std::array<const char*, 3> kNames = {"Keep", "Discard", "OnHost"};
    const auto index = static_cast<std::size_t>(mode);
    return index < kNames.size() ? kNames[index] : "invalid";
}

namespace detail {

[[nodiscard]] constexpr std::size_t IndexOf(MemoryType type) noexcept {
    return static_cast<std::size_t>(type);
}

/// The flags that change what the driver allocates. Blocks that differ in them never mix.
inline constexpr unsigned kDriverFlags = MemoryFlags::WriteCombined | MemoryFlags::CoarseGrain |
                                         MemoryFlags::FineGrain | MemoryFlags::Atomics |
                                         MemoryFlags::System;

}  // namespace detail
}  // namespace drv_gpu_lib
