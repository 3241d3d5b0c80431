#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "src/transfer/pump.hpp"
#include "src/transfer/routing.hpp"
#include "src/transfer/stream_copy.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Above this, a piece gains nothing from company.
constexpr std::size_t kLargestPiece = kMiB;
/// Below this many copies, the driver's batch call costs more than it saves.
constexpr std::size_t kLeastBatch = 8;

[[nodiscard]] bool Continues(const Region& first, std::size_t bytes,
                             const Region& second) noexcept {
    return first.base == second.base && first.offset + bytes == second.offset;
}

void Submit(const Channel& channel, const std::vector<RegionCopy>& copies) {
    IQueue& queue = channel.stream->GetQueue();
    auto* const ability =
        copies.size() < kLeastBatch ? nullptr : channel.backend->Find<IBatchCopy>();
    if (ability != nullptr && ability->CopyBatch(queue, copies)) return;
    for (const RegionCopy& copy : copies) queue.Copy(copy.dst, copy.src, copy.bytes);
}

/// Small pieces in one direction between the host and the channel's device, laid end to end.
class PackedPieces {
public:
    explicit PackedPieces(Direction direction) noexcept : direction_(direction) {}

    void Add(const Region& host, const Region& device, std::size_t bytes) {
        pieces_.push_back({0, bytes, host.Address(), device});
    }

    void Run(const Channel& channel) {
        if (pieces_.empty()) return;
        RefuseInCapture(*channel.stream, Uncapturable::PageableCopy);
        const std::size_t total = LayOut();
        const bool upload = direction_ == Direction::Upload;
        const auto host_side = [&](std::size_t begin, std::byte* staging, std::size_t size) {
            ForEachPart(
                begin, size,
                [&](const Piece& piece, std::size_t skip, std::size_t at, std::size_t bytes) {
                    StreamCopy(upload ? staging + at : piece.host + skip,
                               upload ? piece.host + skip : staging + at, bytes);
                });
        };
        const auto device_side = [&](std::size_t begin, const Region& staging, std::size_t size) {
            std::vector<RegionCopy> copies;
            ForEachPart(
                begin, size,
                [&](const Piece& piece, std::size_t skip, std::size_t at, std::size_t bytes) {
                    const Region device = piece.device + skip;
                    RegionCopy* const last = copies.empty() ? nullptr : &copies.back();
                    if (last != nullptr &&
                        Continues(upload ? last->dst : last->src, last->bytes, device)) {
                        last->bytes += bytes;
                    } else {
                        copies.push_back({upload ? device : staging + at,
                                          upload ? staging + at : device, bytes});
                    }
                });
            Submit(channel, copies);
        };
        const bool pinned = Pump(channel, {direction_, total, host_side, device_side});
        Count(channel, pinned ? Route::Staged : Route::Direct, total);
    }

private:
    struct Piece {
        std::size_t begin;
        std::size_t bytes;
        std::byte* host;
        Region device;
    };

    /// Puts the pieces in the device's order, so that neighbours there travel as one copy, and
    /// gives their total size.
    [[nodiscard]] std::size_t LayOut() {
        const auto place = [](const Piece& piece) {
            return std::pair(reinterpret_cast<std::uintptr_t>(piece.device.base),
                             piece.device.offset);
        };
        const auto precedes = [&](const Piece& a, const Piece& b) { return place(a) < place(b); };
        if (!std::is_sorted(pieces_.begin(), pieces_.end(), precedes)) {
            std::sort(pieces_.begin(), pieces_.end(), precedes);
        }
        std::size_t total = 0;
        for (Piece& piece : pieces_) piece.begin = std::exchange(total, total + piece.bytes);
        return total;
    }

    /// `visit` gets a piece, the bytes of it to skip, the offset from `begin`, and the size.
    template <typename Visit>
    void ForEachPart(std::size_t begin, std::size_t size, Visit visit) const {
        auto piece = std::upper_bound(
            pieces_.begin(), pieces_.end(), begin,
            [](std::size_t offset, const Piece& other) { return offset < other.begin; });
        --piece;
        for (std::size_t done = 0; done < size; ++piece) {
            const std::size_t skip = begin + done - piece->begin;
            const std::size_t bytes = std::min(piece->bytes - skip, size - done);
            visit(*piece, skip, done, bytes);
            done += bytes;
        }
    }

    Direction direction_;
    std::vector<Piece> pieces_;
};

}  // namespace

void EnqueueBatch(const Channel& channel, const std::vector<EndpointCopy>& copies) {
    PackedPieces uploads(Direction::Upload);
    PackedPieces downloads(Direction::Download);
    std::vector<RegionCopy> direct;
    std::vector<const EndpointCopy*> rest;
    for (const EndpointCopy& copy : copies) {
        auto [dst, src, bytes] = copy;
        const CopyShape shape{CopyShape::Kind::Piece, bytes};
        const Route route = ChooseRoute(channel, dst, src, shape);
        if (route == Route::Direct || (route == Route::OnDevice && !Overlap(dst, src, shape))) {
            direct.push_back({dst.region, src.region, bytes});
        } else if (route == Route::Staged && bytes <= kLargestPiece) {
            src.region.OnHost() ? uploads.Add(src.region, dst.region, bytes)
                                : downloads.Add(dst.region, src.region, bytes);
        } else {
            rest.push_back(&copy);
        }
    }
    uploads.Run(channel);
    if (!direct.empty()) Submit(channel, direct);
    for (const RegionCopy& copy : direct) {
        const bool on_device = !copy.dst.OnHost() && !copy.src.OnHost();
        Count(channel, on_device ? Route::OnDevice : Route::Direct, copy.bytes);
    }
    for (const EndpointCopy* const copy : rest) {
        EnqueueCopy(channel, copy->dst, copy->src, copy->bytes);
    }
    downloads.Run(channel);
}

}  // namespace drv_gpu_lib::detail
