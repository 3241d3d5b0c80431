#include "src/transfer/packed_pieces.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "src/transfer/kernel_moves.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {

/// Puts the pieces in the device's order, so that neighbours there travel as one copy, and gives
/// the size of the run. A small piece is aligned in it as on the device, so that the kernel can
/// move wide words. A large one is aligned as on the host: a file's pages are read much faster so.
std::size_t PackedPieces::LayOut() {
    constexpr std::size_t kWord = 16;
    constexpr std::size_t kPage = 4 * kKiB;
    const auto place = [](const Piece& piece) {
        return std::pair(reinterpret_cast<std::uintptr_t>(piece.device.base), piece.device.offset);
    };
    const auto precedes = [&](const Piece& a, const Piece& b) { return place(a) < place(b); };
    if (!std::is_sorted(pieces_.begin(), pieces_.end(), precedes)) {
        std::sort(pieces_.begin(), pieces_.end(), precedes);
    }
    std::size_t total = 0;
    for (Piece& piece : pieces_) {
        piece.begin = total;
        if (piece.bytes >= kMiB) {
            piece.begin += (piece.position - total) % kPage;
        } else if (piece.bytes >= kWord) {
            piece.begin += (piece.device.offset - total) % kWord;
        }
        total = piece.begin + piece.bytes;
    }
    return total;
}

/// `visit` gets a piece, the bytes of it to skip, the offset from `begin`, and the size.
template <typename Visit>
void PackedPieces::ForEachPart(std::size_t begin, std::size_t size, Visit visit) const {
    auto piece = std::partition_point(pieces_.begin(), pieces_.end(), [&](const Piece& other) {
        return other.begin + other.bytes <= begin;
    });
    for (; piece != pieces_.end() && piece->begin < begin + size; ++piece) {
        const std::size_t from = std::max(begin, piece->begin);
        const std::size_t to = std::min(begin + size, piece->begin + piece->bytes);
        visit(*piece, from - piece->begin, from - begin, to - from);
    }
}

void PackedPieces::Enqueue(const Channel& channel, std::size_t begin, const Region& staging,
                           std::size_t size) const {
    const auto enqueue = [&](const Region& packed) {
        const bool upload = direction_ == Direction::Upload;
        DirectCopies copies(channel);
        ForEachPart(begin, size,
                    [&](const Piece& piece, std::size_t skip, std::size_t at, std::size_t bytes) {
                        const Region device = piece.device + skip;
                        copies.Add(upload ? device : packed + at, upload ? packed + at : device,
                                   bytes);
                    });
        copies.Submit();
    };
    // A detour through device memory pays only for pieces that can share a launch.
    std::size_t gaps = 0;
    Region next;
    ForEachPart(
        begin, size,
        [&](const Piece& piece, std::size_t /*skip*/, std::size_t /*at*/, std::size_t /*bytes*/) {
            if (piece.device.base == next.base && piece.device.offset != next.offset) ++gaps;
            next = piece.device + piece.bytes;
        });
    if (gaps + 1 < kLeastBatch) {
        enqueue(staging);
    } else {
        BringWithinKernelReach(channel, direction_, staging, size, enqueue);
    }
}

void PackedPieces::Run(const Channel& channel, const HostSide& host_side,
                       std::size_t largest_piece) {
    if (pieces_.empty()) return;
    RefuseInCapture(*channel.stream, Uncapturable::PageableCopy);
    const auto on_host = [&](std::size_t begin, std::byte* staging, std::size_t size) {
        ForEachPart(begin, size,
                    [&](const Piece& piece, std::size_t skip, std::size_t at, std::size_t bytes) {
                        host_side(piece.position + skip, staging + at, bytes);
                    });
    };
    const auto on_device = [&](std::size_t begin, const Region& staging, std::size_t size) {
        Enqueue(channel, begin, staging, size);
    };
    const bool pinned = Pump(channel, {direction_, LayOut(), on_host, on_device, largest_piece});
    for (const CopySpace end : kCopySpaces) {
        CopyKind kind{pinned ? Route::Staged : Route::Direct};
        (direction_ == Direction::Upload ? kind.from : kind.to) = end;
        Count(channel, kind, bytes_by_space_[static_cast<std::size_t>(end)]);
    }
}

}  // namespace drv_gpu_lib::detail
