#include <algorithm>
#include <cstring>
#include <vector>

#include "src/transfer/copy_team.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/routing.hpp"
#include "src/transfer/stream_copy.hpp"

namespace drv_gpu_lib::detail {
namespace {

void MoveOnHost(std::byte* dst, const std::byte* src, std::size_t bytes) {
    const auto to = reinterpret_cast<std::uintptr_t>(dst);
    const auto from = reinterpret_cast<std::uintptr_t>(src);
    if (bytes < 4 * kMiB || (to < from + bytes && from < to + bytes)) {
        std::memmove(dst, src, bytes);
        return;
    }
    RunInParallel(bytes,
                  [&](std::size_t at, std::size_t size) { StreamCopy(dst + at, src + at, size); });
}

/// The result refers to `dst` and `src`.
PumpJob MakeJob(IQueue& queue, const Region& dst, const Region& src, std::size_t bytes) {
    const bool upload = src.OnHost();
    return {upload ? Direction::Upload : Direction::Download, bytes,
            [&, upload](std::size_t at, std::byte* staging, std::size_t size) {
                StreamCopy(upload ? staging : dst.Address() + at,
                           upload ? src.Address() + at : staging, size);
            },
            [&, upload](std::size_t at, const Region& staging, std::size_t size) {
                queue.Copy(upload ? dst + at : staging, upload ? staging : src + at, size);
            }};
}

struct Outcome {
    Route route;
    bool finished;
};

/// Both ends are the channel's own, or on the host.
Outcome CopyLocally(const Channel& channel, const Endpoint& dst, const Endpoint& src,
                    std::size_t bytes) {
    if (!dst.region.OnHost() && !src.region.OnHost()) {
        EnqueueMove(*channel.backend, channel.stream, dst.region, src.region, bytes);
        return {GetDriverRoute(channel, dst, src), false};
    }
    IQueue& queue = channel.stream->GetQueue();
    const bool upload = src.region.OnHost();
    const bool pinned = (upload ? src : dst).region.space == Space::Pinned;
    if (!channel.blocking) {
        if (pinned) {
            queue.Copy(dst.region, src.region, bytes);
            return {Route::Direct, false};
        }
        RefuseCapture(channel);
    }
    // An asynchronous upload is staged whatever its size, so that it need not wait for the stream.
    const bool stage =
        !pinned && (PaysToStage(channel, upload, bytes) || (upload && !channel.blocking));
    const auto job = [&] { return MakeJob(queue, dst.region, src.region, bytes); };
    if (stage && PumpPinned(channel, job())) return {Route::Staged, false};
    try {
        queue.CopyAndFinish(dst.region, src.region, bytes);
        return {Route::Direct, true};
    } catch (const DeviceError&) {
        if (!IsPartlyPinned(channel, (upload ? src : dst).region, bytes)) throw;
    }
    return {Pump(channel, job()) ? Route::Staged : Route::Direct, false};
}

/// The source device fills its own staging a few slots ahead, while each full one is uploaded.
void Relay(const Channel& to, const Endpoint& dst, const Channel& from, const Endpoint& src,
           std::size_t bytes) {
    const Staging::Lease lease(from, std::min(bytes, 16 * kMiB));
    const std::size_t step = lease.GetSlotBytes();
    std::vector<Region> slots = lease.GetRegions();
    std::vector<std::byte> fallback(slots.empty() ? step : 0);
    if (slots.empty()) slots.push_back({Space::Pageable, fallback.data(), 0});

    const Channel upload{to.backend, to.stream, /*blocking=*/false};
    const std::size_t chunks = (bytes + step - 1) / step;
    const auto size_of = [&](std::size_t chunk) { return std::min(step, bytes - (chunk * step)); };
    std::vector<std::shared_ptr<IEvent>> events(slots.size());
    IQueue& source = from.stream->GetQueue();
    AndDrain(from, [&] {
        std::size_t asked = 0;
        for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
            for (; asked < std::min(chunks, chunk + slots.size()); ++asked) {
                source.Copy(slots[asked % slots.size()], src.region + (asked * step),
                            size_of(asked));
                events[asked % slots.size()] = source.Record(/*timed=*/false);
            }
            events[chunk % slots.size()]->Wait();
            const Region slot{Space::Pageable, slots[chunk % slots.size()].Address(), 0};
            CopyLocally(upload, dst + (chunk * step), {nullptr, slot, nullptr}, size_of(chunk));
        }
    });
}

}  // namespace

bool EnqueueCopy(const Channel& channel, Endpoint dst, Endpoint src, std::size_t bytes) {
    if (channel.backend != nullptr) {
        const bool matters = !channel.blocking ||
                             PaysToStage(channel, src.region.OnHost(), bytes) ||
                             (dst.region.OnHost() && src.region.OnHost());
        ClassifyBoth(channel, dst, bytes, src, bytes, matters);
    }
    if (dst.region.OnHost() && src.region.OnHost()) {
        Drain(channel);
        MoveOnHost(dst.region.Address(), src.region.Address(), bytes);
        Count(channel, Route::Host, bytes);
        return true;
    }
    const bool dst_remote = IsRemote(channel, dst);
    const bool src_remote = IsRemote(channel, src);
    if (!dst_remote && !src_remote) {
        const Outcome outcome = CopyLocally(channel, dst, src, bytes);
        Count(channel, outcome.route, bytes);
        return outcome.finished;
    }
    Drain(channel);
    const Channel far = GetOwnChannel(dst_remote ? dst : src);
    if (dst.region.OnHost() || src.region.OnHost() || (dst_remote && src_remote)) {
        AndDrain(far, [&] { EnqueueCopy(far, dst, src, bytes); });
        return true;
    }
    const Channel& to = dst_remote ? far : channel;
    AndDrain(to, [&] { Relay(to, dst, dst_remote ? channel : far, src, bytes); });
    Count(channel, Route::Relayed, bytes);
    return true;
}

}  // namespace drv_gpu_lib::detail
