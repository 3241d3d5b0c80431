#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::tools {

enum class CopyDirection : std::uint8_t { Upload, Download };

/// Host memory that successive copies take turns through, so that they do not find it in a cache.
struct HostArena {
    std::byte* data = nullptr;
    std::size_t size = 0;
};

/// Copies `bytes` between a host address and the start of the buffer under test, and waits.
using HostCopy = std::function<void(std::byte* host, std::size_t bytes)>;

/// A way to copy, and the host memory to try it on.
struct HostContender {
    HostCopy copy;
    HostArena arena;
};

/// Writes bytes that depend on `seed` and on their position.
void WritePattern(std::byte* data, std::size_t bytes, std::uint64_t seed);
/// Throws DeviceError unless the bytes are those of WritePattern.
void CheckPattern(const std::byte* data, std::size_t bytes, std::uint64_t seed);

/// Moves a fresh pattern by each contender, and checks it. Each arena holds `bytes` at least.
void CheckHostCopies(IMemoryBuffer& buffer, CopyDirection direction, std::size_t bytes,
                     const std::vector<HostContender>& contenders);

/// The seconds for one copy by each contender, by TimeInTurns. CheckHostCopies follows.
[[nodiscard]] std::vector<double> TimeHostCopies(IMemoryBuffer& buffer, CopyDirection direction,
                                                 std::size_t bytes, double duration,
                                                 const std::vector<HostContender>& contenders);

/// The same for ways to copy `bytes` from `src` to `dst`.
[[nodiscard]] std::vector<double> TimeDeviceCopies(
    IMemoryBuffer& dst, IMemoryBuffer& src, HostArena scratch, std::size_t bytes, double duration,
    const std::vector<std::function<void()>>& copies);

/// The library's blocking copy for a buffer and a direction.
[[nodiscard]] HostCopy GetOwnCopy(IMemoryBuffer& buffer, CopyDirection direction);

}  // namespace drv_gpu_lib::tools
