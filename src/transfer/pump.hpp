#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "src/transfer/engine.hpp"

namespace drv_gpu_lib::detail {

enum class Direction : std::uint8_t { Upload, Download };

/// The most that a thread takes at once. Files are read faster in larger pieces; memory is not.
inline constexpr std::size_t kLargestMemoryPiece = 256 * kKiB;
inline constexpr std::size_t kLargestFilePiece = 512 * kKiB;

/// A transfer between the host and a device, seen as one packed run of bytes. Linear, pitched and
/// batched copies and files differ only in how the two sides map that run to their own memory.
struct PumpJob {
    Direction direction = Direction::Upload;
    std::size_t bytes = 0;
    /// Fills or empties `size` bytes of staging, for the run from `offset`. Called on any thread.
    std::function<void(std::size_t offset, std::byte* staging, std::size_t size)> host_side;
    /// Enqueues the copies between that staging and the device. Called on the caller's thread.
    std::function<void(std::size_t offset, const Region& staging, std::size_t size)> device_side;
    std::size_t largest_piece = kLargestMemoryPiece;
};

/// Runs a job through a ring of slots, with the copy threads and the device working at once. On
/// return an upload is wholly enqueued, and a download is complete. `slot_bytes` is a power of two,
/// 64 KiB at least, and no more of a slot is used than the job has bytes.
void PumpThrough(Timeline& stream, const PumpJob& job, const std::vector<Region>& slots,
                 std::size_t slot_bytes);

/// The same through the backend's staging. Gives false, having done nothing, if no slot can be had.
[[nodiscard]] bool PumpPinned(const Channel& channel, const PumpJob& job);

/// As PumpPinned, but falls back on ordinary memory for the ring, and says which route it took.
bool Pump(const Channel& channel, const PumpJob& job);

}  // namespace drv_gpu_lib::detail
