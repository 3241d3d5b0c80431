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

class LinearWays final : public PageableWays {
public:
    LinearWays(IQueue& queue, const Region& dst, const Region& src, std::size_t bytes) noexcept
        : queue_(queue), dst_(dst), src_(src), bytes_(bytes) {}

    [[nodiscard]] PumpJob MakeJob() const override {
        const bool upload = src_.OnHost();
        return {upload ? Direction::Upload : Direction::Download, bytes_,
                [this, upload](std::size_t at, std::byte* staging, std::size_t size) {
                    StreamCopy(upload ? staging : dst_.Address() + at,
                               upload ? src_.Address() + at : staging, size);
                },
                [this, upload](std::size_t at, const Region& staging, std::size_t size) {
                    queue_.Copy(upload ? dst_ + at : staging, upload ? staging : src_ + at, size);
                }};
    }
    void CopyByDriverAndFinish() const override { queue_.CopyAndFinish(dst_, src_, bytes_); }

private:
    IQueue& queue_;
    const Region& dst_;
    const Region& src_;
    std::size_t bytes_;
};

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
            const Endpoint part = dst + (chunk * step);
            static_cast<void>(
                CopyPageable(upload, Route::Staged, part, {nullptr, slot, nullptr},
                             {CopyShape::Kind::Linear, size_of(chunk)},
                             LinearWays(to.stream->GetQueue(), part.region, slot, size_of(chunk))));
        }
    });
}

/// For a copy with an end that the channel cannot reach. It is complete on return.
void CopyRemotely(const Channel& channel, const Endpoint& dst, const Endpoint& src,
                  std::size_t bytes) {
    const bool dst_remote = IsRemote(channel, dst);
    const bool one_device =
        dst.region.OnHost() || src.region.OnHost() || (dst_remote && IsRemote(channel, src));
    Drain(channel);
    OnOwnChannel(dst_remote ? dst : src, [&](const Channel& far) {
        if (one_device) {
            EnqueueCopy(far, dst, src, bytes);
        } else if (dst_remote) {
            Relay(far, dst, channel, src, bytes);
        } else {
            AndDrain(channel, [&] { Relay(channel, dst, far, src, bytes); });
        }
    });
    if (!one_device) Count(channel, Route::Relayed, bytes);
}

}  // namespace

bool EnqueueCopy(const Channel& channel, Endpoint dst, Endpoint src, std::size_t bytes) {
    const CopyShape shape{CopyShape::Kind::Linear, bytes};
    Outcome outcome{ChooseRoute(channel, dst, src, shape)};
    if (outcome.route == Route::Relayed) {
        CopyRemotely(channel, dst, src, bytes);
        return true;
    }
    if (outcome.route == Route::Host) {
        Drain(channel);
        MoveOnHost(dst.region.Address(), src.region.Address(), bytes);
        outcome.finished = true;
    } else if (HasPageableEnd(dst, src)) {
        outcome =
            CopyPageable(channel, outcome.route, dst, src, shape,
                         LinearWays(channel.stream->GetQueue(), dst.region, src.region, bytes));
    } else if (outcome.route == Route::Direct) {
        channel.stream->GetQueue().Copy(dst.region, src.region, bytes);
    } else {
        EnqueueMove(*channel.backend, channel.stream, dst.region, src.region, bytes);
    }
    Count(channel, outcome.route, bytes);
    return outcome.finished;
}

}  // namespace drv_gpu_lib::detail
