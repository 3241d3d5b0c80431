#include <algorithm>
#include <cstring>

#include "src/core/host_allocation.hpp"
#include "src/transfer/copy_team.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/routing.hpp"
#include "src/transfer/stream_copy.hpp"

namespace drv_gpu_lib::detail {
namespace {

[[nodiscard]] Pitch GetPacked(Extent extent) noexcept {
    return {extent.width, extent.width * extent.height};
}

[[nodiscard]] bool IsPacked(Pitch pitch, Extent extent) noexcept {
    return GetSpan(pitch, extent) == extent.width * extent.height * extent.depth;
}

/// Cuts a part of a box's packed bytes into rectangles, each within one slice. `visit` gets the
/// offset in the pitched memory, the offset from `begin`, and the rectangle.
template <typename Visit>
void ForEachRectangle(Pitch pitch, Extent extent, std::size_t begin, std::size_t size,
                      Visit visit) {
    for (std::size_t done = 0; done < size;) {
        const std::size_t column = (begin + done) % extent.width;
        const std::size_t row = (begin + done) / extent.width % extent.height;
        const std::size_t slice = (begin + done) / extent.width / extent.height;
        Extent part{std::min(extent.width - column, size - done)};
        if (part.width == extent.width) {
            part.height = std::min(extent.height - row, (size - done) / extent.width);
        }
        visit((slice * pitch.slice) + (row * pitch.row) + column, done, part);
        done += part.width * part.height;
    }
}

template <typename Visit>
void ForEachRow(Pitch dst_pitch, Pitch src_pitch, Extent extent, Visit visit) {
    for (std::size_t slice = 0; slice < extent.depth; ++slice) {
        for (std::size_t row = 0; row < extent.height; ++row) {
            visit((slice * dst_pitch.slice) + (row * dst_pitch.row),
                  (slice * src_pitch.slice) + (row * src_pitch.row));
        }
    }
}

void CopyByDriver(const Channel& channel, const Region& dst, Pitch dst_pitch, const Region& src,
                  Pitch src_pitch, Extent extent) {
    IQueue& queue = channel.stream->GetQueue();
    if (IsPacked(dst_pitch, extent) && IsPacked(src_pitch, extent)) {
        queue.Copy(dst, src, GetSpan(dst_pitch, extent));
        return;
    }
    auto* const ability = channel.backend->Find<IPitchedCopy>();
    if (ability != nullptr && ability->CopyPitched(queue, dst, dst_pitch, src, src_pitch, extent)) {
        return;
    }
    ForEachRow(dst_pitch, src_pitch, extent, [&](std::size_t to, std::size_t from) {
        queue.Copy(dst + to, src + from, extent.width);
    });
}

/// The result refers to `channel` and the regions.
PumpJob MakePitchedJob(const Channel& channel, bool upload, const Region& host, Pitch host_pitch,
                       const Region& device, Pitch device_pitch, Extent extent) {
    const auto host_side = [=, &host](std::size_t begin, std::byte* staging, std::size_t size) {
        ForEachRectangle(
            host_pitch, extent, begin, size, [&](std::size_t at, std::size_t packed, Extent part) {
                for (std::size_t row = 0; row < part.height; ++row) {
                    std::byte* const own = host.Address() + at + (row * host_pitch.row);
                    std::byte* const slot = staging + packed + (row * part.width);
                    StreamCopy(upload ? slot : own, upload ? own : slot, part.width);
                }
            });
    };
    const auto device_side = [=, &channel, &device](std::size_t begin, const Region& staging,
                                                    std::size_t size) {
        // Memory that is packed on the device is one long row there.
        const Extent shape =
            IsPacked(device_pitch, extent) ? Extent{GetSpan(device_pitch, extent)} : extent;
        ForEachRectangle(device_pitch, shape, begin, size,
                         [&](std::size_t at, std::size_t packed, Extent part) {
                             const Pitch pitch{device_pitch.row, device_pitch.row * part.height};
                             if (upload) {
                                 CopyByDriver(channel, device + at, pitch, staging + packed,
                                              GetPacked(part), part);
                             } else {
                                 CopyByDriver(channel, staging + packed, GetPacked(part),
                                              device + at, pitch, part);
                             }
                         });
    };
    return {upload ? Direction::Upload : Direction::Download,
            extent.width * extent.height * extent.depth, host_side, device_side};
}

class PitchedWays final : public PageableWays {
public:
    PitchedWays(const Channel& channel, const Region& dst, Pitch dst_pitch, const Region& src,
                Pitch src_pitch, Extent extent) noexcept
        : channel_(channel),
          dst_(dst),
          dst_pitch_(dst_pitch),
          src_(src),
          src_pitch_(src_pitch),
          extent_(extent) {}

    [[nodiscard]] PumpJob MakeJob() const override {
        return src_.OnHost()
                   ? MakePitchedJob(channel_, true, src_, src_pitch_, dst_, dst_pitch_, extent_)
                   : MakePitchedJob(channel_, false, dst_, dst_pitch_, src_, src_pitch_, extent_);
    }
    void CopyByDriverAndFinish() const override {
        AndDrain(channel_,
                 [&] { CopyByDriver(channel_, dst_, dst_pitch_, src_, src_pitch_, extent_); });
    }

private:
    const Channel& channel_;
    const Region& dst_;
    Pitch dst_pitch_;
    const Region& src_;
    Pitch src_pitch_;
    Extent extent_;
};

/// Copies through a packed block on the host: for ends that overlap, or are on two devices.
void Bounce(const Channel& channel, const Endpoint& dst, Pitch dst_pitch, const Endpoint& src,
            Pitch src_pitch, Extent extent) {
    Drain(channel);
    const Pitch packed = GetPacked(extent);
    const Allocation memory = AllocateHostMemory(packed.slice * extent.depth, kMinAlignment);
    const Endpoint middle{nullptr, {Space::Pageable, memory.block.pointer, 0}, nullptr};
    const auto reach = [&](const Endpoint& end, const auto& work) {
        const Channel near{channel.backend, channel.stream, true};
        IsRemote(channel, end) ? OnOwnChannel(end, work) : AndDrain(near, [&] { work(near); });
    };
    reach(src, [&](const Channel& from) {
        EnqueuePitched(from, middle, packed, src, src_pitch, extent);
    });
    reach(dst,
          [&](const Channel& to) { EnqueuePitched(to, dst, dst_pitch, middle, packed, extent); });
}

}  // namespace

void EnqueuePitched(const Channel& channel, Endpoint dst, Pitch dst_pitch, Endpoint src,
                    Pitch src_pitch, Extent extent) {
    const std::size_t bytes = extent.width * extent.height * extent.depth;
    if (IsPacked(dst_pitch, extent) && IsPacked(src_pitch, extent)) {
        EnqueueCopy(channel, std::move(dst), std::move(src), bytes);
        return;
    }
    const CopyShape shape{CopyShape::Kind::Pitched, bytes, GetSpan(dst_pitch, extent),
                          GetSpan(src_pitch, extent)};
    Route route = ChooseRoute(channel, dst, src, shape);
    if (route == Route::Relayed || Overlap(dst, src, shape)) {
        Bounce(channel, dst, dst_pitch, src, src_pitch, extent);
        return;
    }
    if (route == Route::Host) {
        Drain(channel);
        ForEachRow(dst_pitch, src_pitch, extent, [&](std::size_t to, std::size_t from) {
            std::memcpy(dst.region.Address() + to, src.region.Address() + from, extent.width);
        });
    } else if (HasPageableEnd(dst, src)) {
        const PitchedWays ways(channel, dst.region, dst_pitch, src.region, src_pitch, extent);
        route = CopyPageable(channel, route, dst, src, shape, ways).route;
    } else {
        CopyByDriver(channel, dst.region, dst_pitch, src.region, src_pitch, extent);
    }
    Count(channel, route, bytes);
}

}  // namespace drv_gpu_lib::detail
