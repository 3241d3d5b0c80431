#include "src/transfer/routing.hpp"

#include <atomic>
#include <chrono>

namespace drv_gpu_lib::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// When the last blocking copy ended that was large enough to stage in a burst.
std::atomic<Clock::time_point> last_copy{Clock::time_point()};

std::size_t GetLeastStaged(const TransferOptions& options, bool upload) noexcept {
    return options.staging_threshold / (upload ? 16 : 1);
}

/// If a host pointer at one end lies in the managed range at the other, both become managed, so
/// that the overlap is seen.
void UniteOverlap(Endpoint& dst, Endpoint& src, const CopyShape& shape) {
    Endpoint& host = dst.region.OnHost() ? dst : src;
    const Endpoint& other = dst.region.OnHost() ? src : dst;
    if (host.region.OnHost() && other.region.space == Space::Managed && Overlap(dst, src, shape)) {
        host = {other.backend, {Space::Managed, host.region.Address(), 0}, other.stream};
    }
}

}  // namespace

// An upload gains from staging on one thread already, and a download only with several. After a
// pause it takes more bytes: the code and the slots have left the caches, and the threads sleep.
bool PaysToStage(const IBackend& backend, bool upload, std::size_t bytes) {
    constexpr std::chrono::microseconds kPause{250};
    const TransferOptions options = GetTransferOptions();
    if (bytes < GetLeastStaged(options, upload) || options.threads == 0) return false;
    if (options.always_stage) return true;
    return !backend.GetDeviceInfo().integrated &&
           (bytes / (upload ? 1 : 4) >= options.staging_threshold ||
            Clock::now() - last_copy.load(std::memory_order_relaxed) < kPause);
}

void NoteBlockingCopy(bool upload, std::size_t bytes) {
    if (bytes < GetLeastStaged(GetTransferOptions(), upload)) return;
    last_copy.store(Clock::now(), std::memory_order_relaxed);
}

bool IsRemote(const Channel& channel, const Endpoint& end) {
    if (end.region.OnHost() || IsLocal(channel, end)) return false;
    auto* const peers = channel.backend->Find<IPeerCopy>();
    return peers == nullptr || !peers->CanReach(*end.backend);
}

void Classify(const Channel& channel, Endpoint& end, std::size_t span, bool matters) {
    if (!end.region.OnHost() || (end.region.space == Space::Pinned && IsLocal(channel, end)))
        return;
    end.region.space = Space::Pageable;
    auto* const driver = matters ? channel.backend->Find<IPointerImport>() : nullptr;
    if (driver == nullptr) return;
    end.region.space = driver->ClassifyHostRange(end.region.Address(), span);
    end.recognised = !end.region.OnHost();
    if (end.recognised) end.backend = channel.backend;
}

Route ChooseRoute(const Channel& channel, Endpoint& dst, Endpoint& src, const CopyShape& shape) {
    if (channel.backend == nullptr) return Route::Host;
    // The pieces of a batch are sent together. An asynchronous upload is staged whatever its size,
    // so that it need not wait for the stream.
    const bool upload = src.region.OnHost();
    // The driver is several times slower with a box, so staging pays for a smaller one.
    const std::size_t weight =
        SaturatingMultiply(shape.bytes, shape.kind == CopyShape::Kind::Pitched ? 16 : 1);
    const bool would_stage = shape.kind == CopyShape::Kind::Piece ||
                             (upload && !channel.blocking) ||
                             PaysToStage(*channel.backend, upload, weight);
    // Asking the driver about a pointer takes a fifth of the time of a short blocking copy.
    const bool matters =
        shape.kind == CopyShape::Kind::Pitched ||
        (shape.kind == CopyShape::Kind::Linear &&
         (!channel.blocking || (dst.region.OnHost() && src.region.OnHost()) || would_stage));
    UniteOverlap(dst, src, shape);
    Classify(channel, dst, shape.dst_span, matters);
    Classify(channel, src, shape.src_span, matters);

    if (dst.region.OnHost() && src.region.OnHost()) return Route::Host;
    if (IsRemote(channel, dst) || IsRemote(channel, src)) return Route::Relayed;
    if (!dst.region.OnHost() && !src.region.OnHost()) {
        return IsLocal(channel, dst) && IsLocal(channel, src) ? Route::OnDevice : Route::Peer;
    }
    return HasPageableEnd(dst, src) && would_stage ? Route::Staged : Route::Direct;
}

Outcome CopyPageable(const Channel& channel, Route route, const Endpoint& dst, const Endpoint& src,
                     const CopyShape& shape, const PageableWays& ways) {
    // The host is about to touch the memory itself, which a graph cannot replay.
    if (!channel.blocking) RefuseInCapture(*channel.stream, Uncapturable::PageableCopy);
    const bool upload = src.region.OnHost();
    if (route == Route::Staged && PumpPinned(channel, ways.MakeJob())) {
        return {Route::Staged, /*finished=*/!upload};
    }
    if (channel.stream->Sleeps()) Drain(channel);  // The driver would spin until its turn.
    try {
        ways.CopyByDriverAndFinish();
        return {Route::Direct, /*finished=*/true};
    } catch (const DeviceError&) {
        const Region& host = (upload ? src : dst).region;
        if (!IsPartlyPinned(*channel.backend, host, upload ? shape.src_span : shape.dst_span))
            throw;
    }
    return {Pump(channel, ways.MakeJob()) ? Route::Staged : Route::Direct};
}

}  // namespace drv_gpu_lib::detail
