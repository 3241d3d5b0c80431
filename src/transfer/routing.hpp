#pragma once

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/transfer/engine.hpp"
#include "src/transfer/staging.hpp"

// The decisions that linear, pitched and batched copies share.

namespace drv_gpu_lib::detail {

[[nodiscard]] inline bool IsLocal(const Channel& channel, const Endpoint& end) noexcept {
    return end.backend != nullptr &&
           (end.backend == channel.backend ||
            end.backend->GetNativeContext() == channel.backend->GetNativeContext());
}

/// Whether an end is device memory that the channel's queue cannot name.
[[nodiscard]] inline bool IsRemote(const Channel& channel, const Endpoint& end) {
    if (end.region.OnHost() || IsLocal(channel, end)) return false;
    auto* const peers = channel.backend->Find<IPeerCopy>();
    return peers == nullptr || !peers->CanReach(*end.backend);
}

/// Whether `bytes` of pageable memory are faster through staging than through the driver. Staging
/// an upload gains on one thread already; a download needs several, and waking them takes time.
[[nodiscard]] inline bool PaysToStage(const Channel& channel, bool upload, std::size_t bytes) {
    const TransferOptions options = GetTransferOptions();
    return bytes >= options.staging_threshold / (upload ? 16 : 1) && options.threads != 0 &&
           (options.always_stage || !channel.backend->GetDeviceInfo().integrated);
}

/// Finds out what a host end really is to the channel's driver, where the answer matters.
inline void Classify(const Channel& channel, Endpoint& end, std::size_t span, bool matters) {
    if (!end.region.OnHost() || (end.region.space == Space::Pinned && IsLocal(channel, end)))
        return;
    end.region.space = Space::Pageable;
    auto* const driver = matters ? channel.backend->Find<IPointerImport>() : nullptr;
    if (driver == nullptr) return;
    end.region.space = driver->ClassifyHostRange(end.region.Address(), span);
    if (!end.region.OnHost()) end.backend = channel.backend;
}

/// Whether pageable memory begins in a pinned range. The driver refuses to copy that by itself.
/// It is rare, and asking takes time, so this is for after a refusal.
[[nodiscard]] inline bool IsPartlyPinned(const Channel& channel, const Region& host,
                                         std::size_t span) {
    auto* const driver = channel.backend->Find<IPointerImport>();
    return driver != nullptr && driver->ClassifyHostRange(host.Address(), 1) == Space::Pinned &&
           driver->ClassifyHostRange(host.Address(), span) == Space::Pageable;
}

[[nodiscard]] inline bool Overlap(const Endpoint& a, std::size_t a_span, const Endpoint& b,
                                  std::size_t b_span) {
    return Locate(a.backend, a.region).Overlaps(a_span, Locate(b.backend, b.region), b_span);
}

/// Whether a host pointer at one end lies in the managed range at the other.
[[nodiscard]] inline bool AreOneMemory(const Endpoint& a, std::size_t a_span, const Endpoint& b,
                                       std::size_t b_span) {
    return ((a.region.OnHost() && b.region.space == Space::Managed) ||
            (b.region.OnHost() && a.region.space == Space::Managed)) &&
           Overlap(a, a_span, b, b_span);
}

/// Classifies both ends. Two that overlap come out as one kind, so that the overlap is seen.
inline void ClassifyBoth(const Channel& channel, Endpoint& dst, std::size_t dst_span, Endpoint& src,
                         std::size_t src_span, bool matters) {
    if (AreOneMemory(dst, dst_span, src, src_span)) {
        Endpoint& host = dst.region.OnHost() ? dst : src;
        const Endpoint& managed = dst.region.OnHost() ? src : dst;
        host = {managed.backend, {Space::Managed, host.region.Address(), 0}, managed.stream};
    }
    Classify(channel, dst, dst_span, matters);
    Classify(channel, src, src_span, matters);
}

/// The host is about to touch the memory itself, which a graph cannot replay.
inline void RefuseCapture(const Channel& channel) {
    if (channel.stream && channel.stream->GetQueue().IsCapturing()) {
        throw InvalidArgument(
            "only asynchronous copies of device and pinned memory can run in a graph capture");
    }
}

inline void Count(const Channel& channel, Route route, std::size_t bytes) {
    if (channel.backend != nullptr) Staging::Of(*channel.backend).Count(route, bytes);
}

/// The route of a copy that the driver makes by itself.
[[nodiscard]] inline Route GetDriverRoute(const Channel& channel, const Endpoint& dst,
                                          const Endpoint& src) noexcept {
    if (dst.region.OnHost() || src.region.OnHost()) return Route::Direct;
    return IsLocal(channel, dst) && IsLocal(channel, src) ? Route::OnDevice : Route::Peer;
}

/// Lets the host touch the memory: waits for the channel's earlier work.
inline void Drain(const Channel& channel) {
    if (channel.stream) channel.stream->Finish();
}

/// Runs `work`, which hands the driver memory that is about to go, and waits for it either way.
template <typename Work>
void AndDrain(const Channel& channel, Work work) {
    try {
        work();
        Drain(channel);
    } catch (...) {
        Succeeds([&] { Drain(channel); });
        throw;
    }
}

/// A channel on which `end`, of another device, can be reached.
[[nodiscard]] inline Channel GetOwnChannel(const Endpoint& end) {
    return {end.backend, end.stream ? end.stream : BackendStreams::Default(*end.backend), true};
}

}  // namespace drv_gpu_lib::detail
