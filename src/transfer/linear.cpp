#include <cstring>

#include "src/transfer/copy_team.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/relay.hpp"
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

void CopyLinearRemotely(const Channel& channel, const Endpoint& dst, const Endpoint& src,
                        std::size_t bytes) {
    const auto copy_all = [&](const Channel& far) { EnqueueCopy(far, dst, src, bytes); };
    const auto download = [&](const Channel& from, std::size_t at, const Region& slot,
                              std::size_t size) {
        from.stream->GetQueue().Copy(slot, src.region + at, size);
    };
    const auto upload = [&](const Channel& to, std::size_t at, const Region& slot,
                            std::size_t size) {
        const Endpoint part = dst + at;
        static_cast<void>(CopyPageable(to, Route::Staged, part, {nullptr, slot, nullptr},
                                       {CopyShape::Kind::Linear, size},
                                       LinearWays(to.stream->GetQueue(), part.region, slot, size)));
    };
    CopyRemotely(channel, {dst, src, bytes, copy_all, download, upload});
}

}  // namespace

bool EnqueueCopy(const Channel& channel, Endpoint dst, Endpoint src, std::size_t bytes) {
    const CopyShape shape{CopyShape::Kind::Linear, bytes};
    Outcome outcome{ChooseRoute(channel, dst, src, shape)};
    if (outcome.route == Route::Relayed) {
        CopyLinearRemotely(channel, dst, src, bytes);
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
    Count(channel, outcome.route, dst, src, bytes);
    return outcome.finished;
}

}  // namespace drv_gpu_lib::detail
