#include <utility>

#include "src/transfer/copy_team.hpp"
#include "src/transfer/packed_pieces.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// `access(offset, memory, size)` reads or writes a part of the file.
void Transfer(const Channel& channel, Direction direction, const std::vector<FilePiece>& pieces,
              const PackedPieces::HostSide& access) {
    PackedPieces packed(direction);
    bool drained = false;
    for (const FilePiece& piece : pieces) {
        const Region& memory = piece.memory.region;
        if (!memory.OnHost()) {
            packed.Add(CopySpace::File, piece.offset, memory, piece.bytes);
            continue;
        }
        if (!std::exchange(drained, true)) Drain(channel);
        RunInParallel(piece.bytes, [&](std::size_t at, std::size_t size) {
            access(piece.offset + at, memory.Address() + at, size);
        });
        CopyKind kind{Route::Host, CopySpace::File, TracedCopy::Examine(memory)};
        if (direction == Direction::Download) std::swap(kind.from, kind.to);
        Count(channel, kind, piece.bytes);
    }
    packed.Run(channel, access, kLargestFilePiece);
}

}  // namespace

void EnqueueRead(const Channel& channel, const File& file, const std::vector<FilePiece>& pieces) {
    Transfer(
        channel, Direction::Upload, pieces,
        [&](std::size_t at, std::byte* memory, std::size_t size) { file.Read(memory, size, at); });
}

void WriteToFile(const Channel& channel, const File& file, const Endpoint& src, std::size_t bytes) {
    Transfer(
        channel, Direction::Download, {{src, 0, bytes}},
        [&](std::size_t at, std::byte* memory, std::size_t size) { file.Write(memory, size, at); });
}

}  // namespace drv_gpu_lib::detail
