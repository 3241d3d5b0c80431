#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Whether `bytes` of pageable memory are faster through staging than through the driver. Staging
/// an upload gains on one thread already; a download needs several, and waking them takes time.
bool PaysToStage(const Channel& channel, bool upload, std::size_t bytes) {
    const TransferOptions options = GetTransferOptions();
    return bytes >= options.staging_threshold / (upload ? 16 : 1) && options.threads != 0 &&
           (options.always_stage || !channel.backend->GetDeviceInfo().integrated);
}

/// Whether pageable memory begins in a pinned range. The driver refuses to copy that by itself.
/// It is rare, and asking takes time, so this is for after a refusal.
bool IsPartlyPinned(const Channel& channel, const Region& host, std::size_t span) {
    auto* const driver = channel.backend->Find<IPointerImport>();
    return driver != nullptr && driver->ClassifyHostRange(host.Address(), 1) == Space::Pinned &&
           driver->ClassifyHostRange(host.Address(), span) == Space::Pageable;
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
    if (!end.region.OnHost()) end.backend = channel.backend;
}

Route ChooseRoute(const Channel& channel, Endpoint& dst, Endpoint& src, const CopyShape& shape) {
    if (channel.backend == nullptr) return Route::Host;
    // The pieces of a batch are sent together. An asynchronous upload is staged whatever its size,
    // so that it need not wait for the stream.
    const auto would_stage = [&] {
        const bool upload = src.region.OnHost();
        return shape.kind == CopyShape::Kind::Piece || (upload && !channel.blocking) ||
               PaysToStage(channel, upload, shape.bytes);
    };
    // Asking the driver about a pointer takes a fifth of the time of a short blocking copy.
    const bool matters =
        shape.kind == CopyShape::Kind::Pitched ||
        (shape.kind == CopyShape::Kind::Linear &&
         (!channel.blocking || (dst.region.OnHost() && src.region.OnHost()) || would_stage()));
    UniteOverlap(dst, src, shape);
    Classify(channel, dst, shape.dst_span, matters);
    Classify(channel, src, shape.src_span, matters);

    if (dst.region.OnHost() && src.region.OnHost()) return Route::Host;
    if (IsRemote(channel, dst) || IsRemote(channel, src)) return Route::Relayed;
    if (!dst.region.OnHost() && !src.region.OnHost()) {
        return IsLocal(channel, dst) && IsLocal(channel, src) ? Route::OnDevice : Route::Peer;
    }
    return HasPageableEnd(dst, src) && would_stage() ? Route::Staged : Route::Direct;
}

Outcome CopyPageable(const Channel& channel, Route route, const Endpoint& dst, const Endpoint& src,
                     const CopyShape& shape, const PageableWays& ways) {
    // The host is about to touch the memory itself, which a graph cannot replay.
    if (!channel.blocking) RefuseInCapture(*channel.stream, Uncapturable::PageableCopy);
    if (route == Route::Staged && PumpPinned(channel, ways.MakeJob())) return {Route::Staged};
    try {
        ways.CopyByDriverAndFinish();
        return {Route::Direct, /*finished=*/true};
    } catch (const DeviceError&) {
        const bool upload = src.region.OnHost();
        const Region& host = (upload ? src : dst).region;
        if (!IsPartlyPinned(channel, host, upload ? shape.src_span : shape.dst_span)) throw;
    }
    return {Pump(channel, ways.MakeJob()) ? Route::Staged : Route::Direct};
}

}  // namespace drv_gpu_lib::detail
