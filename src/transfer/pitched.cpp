#include <algorithm>
#include <cstring>

#include "src/core/host_allocation.hpp"
#include "src/transfer/kernel_moves.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/relay.hpp"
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

/// Cuts a part of a box's packed bytes into smaller boxes, five at most. `visit` gets the offset
/// in the pitched memory, the offset from `begin`, and the box.
template <typename Visit>
void ForEachBox(Pitch pitch, Extent extent, std::size_t begin, std::size_t size, Visit visit) {
    for (std::size_t done = 0; done < size;) {
        const std::size_t column = (begin + done) % extent.width;
        const std::size_t row = (begin + done) / extent.width % extent.height;
        const std::size_t slice = (begin + done) / extent.width / extent.height;
        Extent part{std::min(extent.width - column, size - done)};
        if (part.width == extent.width) {
            part.height = std::min(extent.height - row, (size - done) / extent.width);
        }
        if (part.width == extent.width && part.height == extent.height) {
            part.depth = (size - done) / extent.width / extent.height;
        }
        visit((slice * pitch.slice) + (row * pitch.row) + column, done, part);
        done += part.width * part.height * part.depth;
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

/// Whether two boxes have a byte in common. Their spans may well overlap where their rows do not.
[[nodiscard]] bool RowsOverlap(const Endpoint& dst, Pitch dst_pitch, const Endpoint& src,
                               Pitch src_pitch, Extent extent) {
    const auto find_row = [&](std::size_t begin, Pitch pitch, std::size_t row) {
        return begin + (row / extent.height * pitch.slice) + (row % extent.height * pitch.row);
    };
    const std::size_t dst_begin = Locate(dst.backend, dst.region).begin;
    const std::size_t src_begin = Locate(src.backend, src.region).begin;
    const std::size_t rows = extent.height * extent.depth;
    for (std::size_t i = 0, j = 0; i < rows && j < rows;) {
        const std::size_t to = find_row(dst_begin, dst_pitch, i);
        const std::size_t from = find_row(src_begin, src_pitch, j);
        if (std::max(to, from) - std::min(to, from) < extent.width) return true;
        ++(to < from ? i : j);
    }
    return false;
}

/// Whether the kernel is faster than the driver, which pays for each row and each slice.
[[nodiscard]] bool IsFineGrained(Extent extent) noexcept {
    return (extent.width <= 512 && extent.height * extent.depth >= 256) ||
           (extent.width * extent.height <= 32 * kKiB && extent.depth >= kLeastBatch);
}

/// For ends that the device reaches without the copy threads.
void CopyDirectly(const Channel& channel, const Region& dst, Pitch dst_pitch, const Region& src,
                  Pitch src_pitch, Extent extent) {
    IQueue& queue = channel.stream->GetQueue();
    if (IsPacked(dst_pitch, extent) && IsPacked(src_pitch, extent)) {
        queue.Copy(dst, src, GetSpan(dst_pitch, extent));
        return;
    }
    if (IsFineGrained(extent) && MoveBox(channel, dst, dst_pitch, src, src_pitch, extent)) return;
    auto* const ability = channel.backend->Find<IPitchedCopy>();
    if (ability != nullptr && ability->CopyPitched(queue, dst, dst_pitch, src, src_pitch, extent)) {
        return;
    }
    DirectCopies rows(channel);
    ForEachRow(dst_pitch, src_pitch, extent, [&](std::size_t to, std::size_t from) {
        rows.Add(dst + to, src + from, extent.width);
    });
    rows.Submit();
}

/// The device's end of a box that passes through slots.
struct DeviceBox {
    Region start;
    Pitch pitch;
    Extent extent;

    /// As ForEachBox, with the start and the pitch of each part.
    template <typename Visit>
    void ForEachPart(std::size_t begin, std::size_t size, Visit visit) const {
        if (IsPacked(pitch, extent)) {
            visit(start + begin, GetPacked({size}), 0, Extent{size});
            return;
        }
        ForEachBox(
            pitch, extent, begin, size, [&](std::size_t at, std::size_t packed, Extent part) {
                const std::size_t slice = part.depth == 1 ? pitch.row * part.height : pitch.slice;
                visit(start + at, Pitch{pitch.row, slice}, packed, part);
            });
    }

    /// Enqueues the copies between `size` of its packed bytes, from `begin`, and a slot.
    void Exchange(const Channel& channel, Direction direction, std::size_t begin,
                  const Region& slot, std::size_t size) const {
        const auto enqueue = [&](const Region& packed) {
            ForEachPart(
                begin, size, [&](const Region& own, Pitch own_pitch, std::size_t at, Extent part) {
                    if (direction == Direction::Upload) {
                        CopyDirectly(channel, own, own_pitch, packed + at, GetPacked(part), part);
                    } else {
                        CopyDirectly(channel, packed + at, GetPacked(part), own, own_pitch, part);
                    }
                });
        };
        if (start.space == Space::Device && !IsPacked(pitch, extent) && IsFineGrained(extent)) {
            BringWithinKernelReach(channel, direction, slot, size, enqueue);
        } else {
            enqueue(slot);
        }
    }
};

/// The result refers to `channel`.
PumpJob MakePitchedJob(const Channel& channel, Direction direction, const Region& host,
                       Pitch host_pitch, const DeviceBox& device) {
    const bool upload = direction == Direction::Upload;
    const Extent extent = device.extent;
    const auto host_side = [=](std::size_t begin, std::byte* staging, std::size_t size) {
        if (IsPacked(host_pitch, extent)) {
            std::byte* const own = host.Address() + begin;
            StreamCopy(upload ? staging : own, upload ? own : staging, size);
            return;
        }
        ForEachBox(
            host_pitch, extent, begin, size, [&](std::size_t at, std::size_t packed, Extent part) {
                ForEachRow(host_pitch, GetPacked(part), part,
                           [&](std::size_t row, std::size_t in_slot) {
                               std::byte* const own = host.Address() + at + row;
                               std::byte* const slot = staging + packed + in_slot;
                               StreamCopy(upload ? slot : own, upload ? own : slot, part.width);
                           });
            });
    };
    const auto device_side = [=, &channel](std::size_t begin, const Region& staging,
                                           std::size_t size) {
        device.Exchange(channel, direction, begin, staging, size);
    };
    return {direction, extent.width * extent.height * extent.depth, host_side, device_side};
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
        return src_.OnHost() ? MakePitchedJob(channel_, Direction::Upload, src_, src_pitch_,
                                              {dst_, dst_pitch_, extent_})
                             : MakePitchedJob(channel_, Direction::Download, dst_, dst_pitch_,
                                              {src_, src_pitch_, extent_});
    }
    void CopyByDriverAndFinish() const override {
        AndDrain(channel_,
                 [&] { CopyDirectly(channel_, dst_, dst_pitch_, src_, src_pitch_, extent_); });
    }

private:
    const Channel& channel_;
    const Region& dst_;
    Pitch dst_pitch_;
    const Region& src_;
    Pitch src_pitch_;
    Extent extent_;
};

/// Copies through a packed block on the host, for ends that overlap.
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

void CopyBoxRemotely(const Channel& channel, const Endpoint& dst, Pitch dst_pitch,
                     const Endpoint& src, Pitch src_pitch, Extent extent) {
    const auto copy_all = [&](const Channel& far) {
        EnqueuePitched(far, dst, dst_pitch, src, src_pitch, extent);
    };
    const auto download = [&](const Channel& from, std::size_t begin, const Region& slot,
                              std::size_t size) {
        DeviceBox{src.region, src_pitch, extent}.Exchange(from, Direction::Download, begin, slot,
                                                          size);
    };
    const auto upload = [&](const Channel& to, std::size_t begin, const Region& slot,
                            std::size_t size) {
        const auto send = [&](const Region& own, Pitch pitch, std::size_t at, Extent part) {
            const Region host = slot + at;
            static_cast<void>(CopyPageable(
                to, Route::Staged, {dst.backend, own, nullptr}, {nullptr, host, nullptr},
                {CopyShape::Kind::Pitched, part.width * part.height * part.depth},
                PitchedWays(to, own, pitch, host, GetPacked(part), part)));
        };
        DeviceBox{dst.region, dst_pitch, extent}.ForEachPart(begin, size, send);
    };
    const Channel near{channel.backend, channel.stream, channel.blocking,
                       IsInContext(channel, dst, dst) || IsInContext(channel, src, src)};
    CopyRemotely(
        near, {dst, src, extent.width * extent.height * extent.depth, copy_all, download, upload});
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
    if (Overlap(dst, src, shape) && RowsOverlap(dst, dst_pitch, src, src_pitch, extent)) {
        Bounce(channel, dst, dst_pitch, src, src_pitch, extent);
        return;
    }
    if (route == Route::Relayed) {
        CopyBoxRemotely(channel, dst, dst_pitch, src, src_pitch, extent);
        return;
    }
    const Channel own{channel.backend, channel.stream, channel.blocking,
                      IsInContext(channel, dst, src)};
    if (route == Route::Host) {
        Drain(channel);
        ForEachRow(dst_pitch, src_pitch, extent, [&](std::size_t to, std::size_t from) {
            std::memcpy(dst.region.Address() + to, src.region.Address() + from, extent.width);
        });
    } else if (HasPageableEnd(dst, src)) {
        const PitchedWays ways(own, dst.region, dst_pitch, src.region, src_pitch, extent);
        route = CopyPageable(own, route, dst, src, shape, ways).route;
    } else {
        CopyDirectly(own, dst.region, dst_pitch, src.region, src_pitch, extent);
    }
    Count(channel, route, dst, src, bytes);
}

}  // namespace drv_gpu_lib::detail
