#include "DrvGPU/memory/copy.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "src/core/protected_ranges.hpp"
#include "src/memory/foreign_copies.hpp"
#include "src/memory/ordering.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib {
namespace {

using detail::Channel;
using detail::kForeignStep;
using detail::Operand;
using detail::Resolve;
using detail::RunOrdered;

/// For work that only the host can do: waits for the stream, does it, and records an event.
template <typename Work>
Event RunOnHost(Operand& dst, Operand& src, const StreamRef* stream, Work work) {
    if (stream == nullptr) {
        work();
        return {};
    }
    return RunOrdered<2>({&dst, &src}, stream, [&](const Channel& channel) {
        if (channel.stream) channel.stream->Finish();
        work();
    });
}

Event CopyLinear(const Destination& dst, const Source& src, std::size_t bytes,
                 const StreamRef* stream) {
    Operand to = Resolve(dst, bytes);
    Operand from = Resolve(src, bytes);
    if (bytes == 0 && stream == nullptr) return {};
    if (bytes != 0 && (to.foreign != nullptr || from.foreign != nullptr)) {
        return RunOnHost(to, from, stream, [&] { detail::CopyForeign(dst, to, src, from, bytes); });
    }
    return RunOrdered<2>({&to, &from}, stream, [&](const Channel& channel) {
        return bytes != 0 && detail::EnqueueCopy(channel, to.endpoint, from.endpoint, bytes);
    });
}

Pitch Complete(Pitch pitch, Extent extent) {
    if (pitch.row == 0) pitch.row = extent.width;
    const std::size_t rows = detail::SaturatingMultiply(pitch.row, extent.height);
    if (pitch.slice == 0 || extent.depth == 1) pitch.slice = rows;
    if (pitch.row < extent.width || pitch.slice < rows) {
        throw InvalidArgument("a pitch of " + std::to_string(pitch.row) + " bytes a row and " +
                              std::to_string(pitch.slice) + " a slice is too small for " +
                              std::to_string(extent.height) + " rows of " +
                              std::to_string(extent.width) + " bytes");
    }
    return pitch;
}

Event CopyBox(const PitchedCopy& box, const StreamRef* stream) {
    const Extent extent = box.extent;
    if (extent.width == 0 || extent.height == 0 || extent.depth == 0) {
        return CopyLinear(box.dst, box.src, 0, stream);
    }
    const Pitch dst_pitch = Complete(box.dst_pitch, extent);
    const Pitch src_pitch = Complete(box.src_pitch, extent);
    Operand to = Resolve(box.dst, detail::GetSpan(dst_pitch, extent));
    Operand from = Resolve(box.src, detail::GetSpan(src_pitch, extent));
    if (to.foreign == nullptr && from.foreign == nullptr) {
        return RunOrdered<2>({&to, &from}, stream, [&](const Channel& channel) {
            detail::EnqueuePitched(channel, to.endpoint, dst_pitch, from.endpoint, src_pitch,
                                   extent);
        });
    }
    return RunOnHost(to, from, stream, [&] {
        const std::size_t rows = extent.height * extent.depth;
        std::vector<std::byte> packed(extent.width * rows);
        const auto offset_of = [&](Pitch pitch, std::size_t row) {
            return (row / extent.height * pitch.slice) + (row % extent.height * pitch.row);
        };
        for (std::size_t row = 0; row < rows; ++row) {
            Copy(&packed[row * extent.width], box.src + offset_of(src_pitch, row), extent.width);
        }
        for (std::size_t row = 0; row < rows; ++row) {
            Copy(box.dst + offset_of(dst_pitch, row), &packed[row * extent.width], extent.width);
        }
    });
}

Event FillRange(const Destination& dst, std::size_t bytes, Pattern pattern,
                const StreamRef* stream) {
    if (pattern.data == nullptr || pattern.size == 0 || bytes % pattern.size != 0) {
        throw InvalidArgument("a fill of " + std::to_string(bytes) +
                              " bytes needs a pattern whose " + "size divides that, not one of " +
                              std::to_string(pattern.size));
    }
    Operand to = Resolve(dst, bytes);
    if (to.foreign != nullptr) {
        Operand none;
        return RunOnHost(to, none, stream, [&] {
            const std::size_t step =
                std::max(pattern.size, std::min(bytes, kForeignStep) / pattern.size * pattern.size);
            std::vector<std::byte> filled(step);
            Fill(filled.data(), step, pattern);
            for (std::size_t at = 0; at < bytes; at += step) {
                Copy(dst + at, filled.data(), std::min(step, bytes - at));
            }
        });
    }
    return RunOrdered<1>({&to}, stream, [&](const Channel& channel) {
        if (bytes != 0)
            detail::EnqueueFill(channel, to.endpoint, bytes, pattern.data, pattern.size);
    });
}

/// CopyLinear for a blocking copy between a plain pointer and a Device buffer that has only ever
/// had one stream, if that comes down to one call of the driver. After a pause every line of code
/// that a copy runs is a cache miss, and the whole of CopyLinear adds a fifth to the driver's time.
/// It gives false for anything else, bad arguments included.
template <typename DevicePlace, typename HostPlace>
bool CopyAtOnce(const DevicePlace& device, const HostPlace& host, std::size_t bytes) {
    constexpr bool kUpload = std::is_same_v<DevicePlace, Destination>;
    const detail::Storage* const storage =
        device.GetBuffer() == nullptr ? nullptr : detail::GetStorage(*device.GetBuffer());
    if (storage == nullptr || !detail::IsPlainPointer(host) || host.GetPointer() == nullptr ||
        host.GetOffset() != 0 || bytes == 0 ||
        bytes > std::min(host.GetLimit(), device.GetLimit()) ||
        detail::SaturatingAdd(device.GetOffset(), bytes) > storage->GetSize() ||
        storage->GetType() != MemoryType::Device || storage->GetBlock().mapping != nullptr ||
        (kUpload && storage->IsReadOnly()) || detail::IsProcessHalted()) {
        return false;
    }
    detail::DeviceContext& context = storage->GetDevice();
    detail::Timeline* const stream = storage->FindOnlyStream();
    const detail::CopyLog* const log = context.FindCopyLog();
    if (stream == nullptr || !context.CanUse(*stream) || stream->Sleeps() ||
        (log != nullptr && log->IsAttached()) ||
        detail::PaysToStage(context.GetBackend(), kUpload, bytes) ||
        (!context.GetTraits().recognises_pointers && detail::FindProtected(host.GetPointer()))) {
        return false;
    }
    context.ReleaseFinishedIfAny();
    detail::PoolPass pass;
    pass.Enter(storage->GetBlock().pointer);
    pass.Enter(host.GetPointer());
    const detail::Timeline::Hold hold = stream->TryHold();
    if (!hold || detail::IsCapturing(*stream)) return false;
    const Region there{Space::Device, storage->GetBlock().pointer, device.GetOffset()};
    const Region here{Space::Pageable, host.GetPointer(), 0};
    try {
        detail::FinishIfThrows(stream, [&] {
            stream->GetQueue().CopyAndFinish(kUpload ? there : here, kUpload ? here : there, bytes);
        });
    } catch (const DeviceError&) {
        if (detail::IsPartlyPinned(context.GetBackend(), here, bytes)) return false;
        throw;
    }
    detail::Staging::Of(context.GetBackend()).Count(Route::Direct, bytes);
    return true;
}

}  // namespace

void Copy(const Destination& dst, const Source& src, std::size_t bytes) {
    if (!CopyAtOnce(dst, src, bytes) && !CopyAtOnce(src, dst, bytes)) {
        CopyLinear(dst, src, bytes, nullptr);
    }
    detail::NoteBlockingCopy(!detail::IsPlainPointer(dst), bytes);
}

Event CopyAsync(const Destination& dst, const Source& src, std::size_t bytes, StreamRef stream) {
    return CopyLinear(dst, src, bytes, &stream);
}

void Copy(const PitchedCopy& box) {
    CopyBox(box, nullptr);
}

Event CopyAsync(const PitchedCopy& box, StreamRef stream) {
    return CopyBox(box, &stream);
}

void Fill(const Destination& dst, std::size_t bytes, Pattern pattern) {
    FillRange(dst, bytes, pattern, nullptr);
}

Event FillAsync(const Destination& dst, std::size_t bytes, Pattern pattern, StreamRef stream) {
    return FillRange(dst, bytes, pattern, &stream);
}

}  // namespace drv_gpu_lib
