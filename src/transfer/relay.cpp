#include "src/transfer/relay.hpp"

#include <algorithm>
#include <vector>

#include "src/transfer/routing.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// The source device fills its own staging a few slots ahead, while each full one is uploaded.
void Relay(const Channel& to, const Channel& from, const RemoteCopy& copy) {
    const Staging::Lease lease(from, std::min(copy.bytes, 16 * kMiB));
    const std::size_t step = lease.GetSlotBytes();
    std::vector<Region> slots = lease.GetRegions();
    std::vector<std::byte> fallback(slots.empty() ? step : 0);
    if (slots.empty()) slots.push_back({Space::Pageable, fallback.data(), 0});

    Channel upload = to;
    upload.blocking = false;
    const std::size_t chunks = (copy.bytes + step - 1) / step;
    const auto size_of = [&](std::size_t chunk) {
        return std::min(step, copy.bytes - (chunk * step));
    };
    std::vector<Event> events(slots.size());
    AndDrain(from, [&] {
        std::size_t asked = 0;
        for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
            for (; asked < std::min(chunks, chunk + slots.size()); ++asked) {
                copy.download(from, asked * step, slots[asked % slots.size()], size_of(asked));
                events[asked % slots.size()] = from.stream->Record();
            }
            events[chunk % slots.size()].Wait();
            const Region slot{Space::Pageable, slots[chunk % slots.size()].Address(), 0};
            copy.upload(upload, chunk * step, slot, size_of(chunk));
        }
    });
}

}  // namespace

void CopyRemotely(const Channel& channel, const RemoteCopy& copy) {
    const bool dst_remote = IsRemote(channel, copy.dst);
    const bool one_device = copy.dst.region.OnHost() || copy.src.region.OnHost() ||
                            (dst_remote && IsRemote(channel, copy.src));
    Drain(channel);
    OnOwnChannel(dst_remote ? copy.dst : copy.src, [&](const Channel& far) {
        if (one_device) {
            copy.copy_all(far);
        } else if (dst_remote) {
            Relay(far, channel, copy);
        } else {
            AndDrain(channel, [&] { Relay(channel, far, copy); });
        }
    });
    if (!one_device) Count(channel, Route::Relayed, copy.dst, copy.src, copy.bytes);
}

}  // namespace drv_gpu_lib::detail
