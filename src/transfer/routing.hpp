#pragma once

#include <cstdint>

#include "src/order/copy_log.hpp"
#include "src/order/moves.hpp"
#include "src/transfer/engine.hpp"
#include "src/transfer/pump.hpp"
#include "src/transfer/staging.hpp"

// The decisions that linear, pitched and batched copies share.

namespace drv_gpu_lib::detail {

struct CopyShape {
    enum class Kind : std::uint8_t {
        Linear,
        Pitched,
        Piece,  ///< An item of a batch. A plain pointer in it counts as pageable.
    };

    Kind kind;
    std::size_t bytes;
    /// From the first byte of an end to its last.
    std::size_t dst_span = bytes;
    std::size_t src_span = bytes;
};

/// Whether a blocking copy of pageable memory is faster through staging than through the driver.
[[nodiscard]] bool PaysToStage(const IBackend& backend, bool upload, std::size_t bytes);
/// For the end of a blocking copy: it tells PaysToStage whether the next follows a pause.
void NoteBlockingCopy(bool upload, std::size_t bytes);

/// The route of every copy. It also finds out what each host end really is to the channel's
/// driver. Relayed stands for any copy with an end that the channel cannot reach.
[[nodiscard]] Route ChooseRoute(const Channel& channel, Endpoint& dst, Endpoint& src,
                                const CopyShape& shape);

/// The two ways to make one copy between pageable memory and the device.
class PageableWays {
public:
    [[nodiscard]] virtual PumpJob MakeJob() const = 0;
    virtual void CopyByDriverAndFinish() const = 0;

protected:
    ~PageableWays() = default;
};

struct Outcome {
    Route route;
    /// The copy, and all before it on the stream, is complete.
    bool finished = false;
};

/// Makes such a copy by its route, or by the other if that one cannot be taken.
[[nodiscard]] Outcome CopyPageable(const Channel& channel, Route route, const Endpoint& dst,
                                   const Endpoint& src, const CopyShape& shape,
                                   const PageableWays& ways);

[[nodiscard]] inline bool HasPageableEnd(const Endpoint& dst, const Endpoint& src) noexcept {
    return dst.region.space == Space::Pageable || src.region.space == Space::Pageable;
}

[[nodiscard]] inline bool IsLocal(const Channel& channel, const Endpoint& end) noexcept {
    return end.backend != nullptr &&
           (end.backend == channel.backend ||
            end.backend->GetNativeContext() == channel.backend->GetNativeContext());
}

/// For Channel::in_one_context.
[[nodiscard]] inline bool IsInContext(const Channel& channel, const Endpoint& dst,
                                      const Endpoint& src) noexcept {
    const auto is_here = [&](const Endpoint& end) {
        return end.region.OnHost() || (IsLocal(channel, end) && !end.recognised);
    };
    return is_here(dst) && is_here(src);
}

/// Whether an end is device memory that the channel's queue cannot name.
[[nodiscard]] bool IsRemote(const Channel& channel, const Endpoint& end);

/// Finds out what a host end really is to the channel's driver, where the answer matters.
void Classify(const Channel& channel, Endpoint& end, std::size_t span, bool matters);

[[nodiscard]] inline bool Overlap(const Endpoint& dst, const Endpoint& src,
                                  const CopyShape& shape) {
    return Locate(dst.backend, dst.region)
        .Overlaps(shape.dst_span, Locate(src.backend, src.region), shape.src_span);
}

/// Both put a copy in the statistics and the trace.
inline void Count(const Channel& channel, CopyKind kind, std::size_t bytes) {
    if (channel.backend == nullptr) return;
    Staging::Of(*channel.backend).Count(kind.route, bytes);
    TracedCopy::Add(kind, bytes);
}
inline void Count(const Channel& channel, Route route, const Endpoint& dst, const Endpoint& src,
                  std::size_t bytes) {
    if (channel.backend == nullptr) return;
    Staging::Of(*channel.backend).Count(route, bytes);
    TracedCopy::Add(route, dst.region, src.region, bytes);
}

/// Lets the host touch the memory: waits for the channel's earlier work.
inline void Drain(const Channel& channel) {
    if (channel.stream) channel.stream->Finish();
}

/// Runs `work`, which hands the driver memory that is about to go, and waits for it either way.
template <typename Work>
void AndDrain(const Channel& channel, Work work) {
    FinishIfThrows(channel.stream.get(), [&] {
        work();
        Drain(channel);
    });
}

/// The same on a channel of another device, on which `end` can be reached: `work(channel)`.
template <typename Work>
void OnOwnChannel(const Endpoint& end, Work work) {
    const Timeline::Hold hold = end.stream ? end.stream->TryHold() : Timeline::Hold();
    const Channel own{end.backend,
                      hold ? end.stream : DeviceContext::Of(*end.backend).GetDefaultStream(), true};
    if (end.stream && !hold) end.stream->Finish();
    AndDrain(own, [&] { work(own); });
}

}  // namespace drv_gpu_lib::detail
