#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <vector>

#include "DrvGPU/detail/core/trace.hpp"
#include "src/transfer/pump.hpp"

namespace drv_gpu_lib::detail {

/// Pieces that go in one direction between the host and the channel's device, laid end to end and
/// pumped as one run.
class PackedPieces {
public:
    /// Fills or empties `size` bytes of staging, from a position on the host's side: an address, or
    /// an offset in a file. Called on any thread.
    using HostSide =
        std::function<void(std::size_t position, std::byte* staging, std::size_t size)>;

    explicit PackedPieces(Direction direction) noexcept : direction_(direction) {}

    void Add(CopySpace host, std::size_t position, const Region& device, std::size_t bytes) {
        bytes_by_space_[static_cast<std::size_t>(host)] += bytes;
        pieces_.push_back({0, bytes, position, device});
    }

    /// As Pump, and counts the bytes.
    void Run(const Channel& channel, const HostSide& host_side,
             std::size_t largest_piece = kLargestMemoryPiece);

private:
    struct Piece {
        std::size_t begin;
        std::size_t bytes;
        std::size_t position;
        Region device;
    };

    [[nodiscard]] std::size_t LayOut();
    template <typename Visit>
    void ForEachPart(std::size_t begin, std::size_t size, Visit visit) const;
    void Enqueue(const Channel& channel, std::size_t begin, const Region& staging,
                 std::size_t size) const;

    Direction direction_;
    std::vector<Piece> pieces_;
    std::array<std::size_t, kCopySpaces.size()> bytes_by_space_{};
};

}  // namespace drv_gpu_lib::detail
