#include <cstdint>
#include <vector>

#include "src/transfer/kernel_moves.hpp"
#include "src/transfer/packed_pieces.hpp"
#include "src/transfer/routing.hpp"
#include "src/transfer/stream_copy.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Above this, a pageable piece gains nothing from company.
constexpr std::size_t kLargestPageablePiece = kMiB;
/// Up to this, the host copies a pinned piece sooner than the driver takes a call for it.
constexpr std::size_t kLargestPinnedPiece = 16 * kKiB;

/// Sorts the pieces of a batch by the way that they take.
class Batch {
public:
    Batch(const Channel& channel, std::size_t count) noexcept
        : channel_(channel), count_(count), direct_(channel) {}

    void Add(const PieceRun& run, const std::vector<MovePiece>& pieces) {
        Endpoint dst = run.dst;
        Endpoint src = run.src;
        // With no span, the bytes between the pieces have no say in the route.
        const Route route = ChooseRoute(channel_, dst, src, {CopyShape::Kind::Piece, 0});
        const RootedRegion to = Locate(dst.backend, dst.region);
        const RootedRegion from = Locate(src.backend, src.region);
        const bool upload = src.region.OnHost();
        const Region& host = (upload ? src : dst).region;
        const Region& device = (upload ? dst : src).region;
        const CopySpace host_space = TracedCopy::Examine(host);
        std::size_t largest_packed = route == Route::Staged ? kLargestPageablePiece : 0;
        if (route == Route::Direct && MayPackPinned(host, /*written=*/!upload)) {
            largest_packed = kLargestPinnedPiece;
            reads_pinned_ = reads_pinned_ || upload;
        }

        std::size_t direct_bytes = 0;
        for (std::size_t i = run.first; i < run.first + run.count; ++i) {
            const MovePiece& piece = pieces[i];
            const bool overlaps = RootedRegion{to.root, to.begin + piece.dst}.Overlaps(
                piece.bytes, {from.root, from.begin + piece.src}, piece.bytes);
            if (!overlaps && piece.bytes <= largest_packed) {
                (upload ? uploads_ : downloads_)
                    .Add(host_space,
                         reinterpret_cast<std::uintptr_t>(host.Address()) +
                             (upload ? piece.src : piece.dst),
                         device + (upload ? piece.dst : piece.src), piece.bytes);
            } else if (!overlaps && (route == Route::Direct || route == Route::OnDevice)) {
                direct_.Add(dst.region + piece.dst, src.region + piece.src, piece.bytes);
                direct_bytes += piece.bytes;
            } else {
                rest_.push_back({&run, piece});
            }
        }
        Count(channel_, route, dst, src, direct_bytes);
    }

    void Run() {
        if (reads_pinned_) Drain(channel_);
        if (channel_.backend != nullptr) direct_.Submit();
        uploads_.Run(channel_, [](std::size_t address, std::byte* staging, std::size_t size) {
            StreamCopy(staging, reinterpret_cast<const void*>(address), size);
        });
        for (const auto& [run, piece] : rest_) {
            EnqueueCopy(channel_, run->dst + piece.dst, run->src + piece.src, piece.bytes);
        }
        downloads_.Run(channel_, [](std::size_t address, std::byte* staging, std::size_t size) {
            StreamCopy(reinterpret_cast<void*>(address), staging, size);
        });
    }

private:
    struct Single {
        const PieceRun* run;
        MovePiece piece;
    };

    /// Pinned pieces that the kernel cannot reach go as pageable ones do, if the caller waits
    /// anyway.
    [[nodiscard]] bool MayPackPinned(const Region& host, bool written) const {
        auto* const kernel = channel_.backend->Find<IMoveKernel>();
        return channel_.blocking && count_ >= kLeastBatch && kernel != nullptr &&
               !kernel->IsInKernelReach(host, written) && FindMoveKernel(channel_) != nullptr;
    }

    const Channel& channel_;
    std::size_t count_;
    PackedPieces uploads_{Direction::Upload};
    PackedPieces downloads_{Direction::Download};
    DirectCopies direct_;
    std::vector<Single> rest_;
    bool reads_pinned_ = false;
};

/// For a capture, before any piece has joined its graph.
void RefuseIfStaged(const Channel& channel, Endpoint dst, Endpoint src) {
    if (ChooseRoute(channel, dst, src, {CopyShape::Kind::Piece, 0}) != Route::Staged) return;
    ThrowInCapture(Uncapturable::PageableCopy);
}

}  // namespace

void EnqueueBatch(const Channel& channel, const std::vector<PieceRun>& runs,
                  const std::vector<MovePiece>& pieces) {
    const bool capturing = !channel.blocking && channel.stream && IsCapturing(*channel.stream);
    Channel own = channel;
    for (const PieceRun& run : runs) {
        if (capturing) RefuseIfStaged(channel, run.dst, run.src);
        own.in_one_context = own.in_one_context && IsInContext(channel, run.dst, run.src);
    }
    Batch batch(own, pieces.size());
    for (const PieceRun& run : runs) batch.Add(run, pieces);
    batch.Run();
}

}  // namespace drv_gpu_lib::detail
