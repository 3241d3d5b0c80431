#include "DrvGPU/memory/copy.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "src/memory/ordering.hpp"

namespace drv_gpu_lib {
namespace {

using detail::Channel;
using detail::Operand;
using detail::Resolve;

/// Buffers of other classes are reached through their own copy methods, this much at a time.
constexpr std::size_t kForeignStep = 8 * kMiB;

template <std::size_t kCount, typename Work>
Event RunOrdered(const std::array<Operand*, kCount>& ends, const StreamRef* stream, Work work) {
    return detail::Operation(ends.data(), ends.size(), stream).Run(work);
}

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

void RequireDone(bool done, const char* method) {
    if (!done) throw DeviceError(std::string(method) + " of the application's buffer class failed");
}

/// Calls `work(offset, scratch, size)` for each step of `bytes`, from the end if `backwards`.
template <typename Work>
void InSteps(std::size_t bytes, bool backwards, Work work) {
    std::vector<std::byte> scratch(std::min(bytes, kForeignStep));
    for (std::size_t done = 0; done < bytes; done += scratch.size()) {
        const std::size_t size = std::min(scratch.size(), bytes - done);
        work(backwards ? bytes - done - size : done, scratch.data(), size);
    }
}

void CopyForeign(const Destination& dst, const Operand& to, const Source& src, const Operand& from,
                 std::size_t bytes) {
    const auto is_host_pointer = [](const Operand& end) {
        return end.foreign == nullptr && end.endpoint.backend == nullptr;
    };
    if (is_host_pointer(from)) {
        RequireDone(to.foreign->CopyFromHost(from.endpoint.region.Address(), bytes, to.range.begin),
                    "CopyFromHost");
    } else if (is_host_pointer(to)) {
        RequireDone(from.foreign->CopyToHost(to.endpoint.region.Address(), bytes, from.range.begin),
                    "CopyToHost");
    } else {
        InSteps(bytes, dst.GetOffset() > src.GetOffset(),
                [&](std::size_t at, std::byte* scratch, std::size_t size) {
                    Copy(scratch, src + at, size);
                    Copy(dst + at, scratch, size);
                });
    }
}

Event CopyLinear(const Destination& dst, const Source& src, std::size_t bytes,
                 const StreamRef* stream) {
    Operand to = Resolve(dst, bytes);
    Operand from = Resolve(src, bytes);
    if (bytes == 0 && stream == nullptr) return {};
    if (bytes != 0 && (to.foreign != nullptr || from.foreign != nullptr)) {
        return RunOnHost(to, from, stream, [&] { CopyForeign(dst, to, src, from, bytes); });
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

Event CopyItems(const std::vector<CopyItem>& items, const StreamRef* stream) {
    std::vector<Operand> ends;
    ends.reserve(2 * items.size());
    for (const CopyItem& item : items) {
        ends.push_back(Resolve(item.dst, item.bytes));
        ends.push_back(Resolve(item.src, item.bytes));
    }
    std::vector<Operand*> pointers;
    pointers.reserve(ends.size());
    for (Operand& end : ends) pointers.push_back(&end);
    return detail::Operation(pointers.data(), pointers.size(), stream)
        .Run([&](const Channel& channel) {
            std::vector<detail::EndpointCopy> copies;
            copies.reserve(items.size());
            for (std::size_t i = 0; i < items.size(); ++i) {
                Operand& to = ends[2 * i];
                Operand& from = ends[(2 * i) + 1];
                if (items[i].bytes == 0) continue;
                if (to.foreign == nullptr && from.foreign == nullptr) {
                    copies.push_back(
                        {std::move(to.endpoint), std::move(from.endpoint), items[i].bytes});
                    continue;
                }
                if (channel.stream) channel.stream->Finish();
                CopyForeign(items[i].dst, to, items[i].src, from, items[i].bytes);
            }
            detail::EnqueueBatch(channel, copies);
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

}  // namespace

void Copy(const Destination& dst, const Source& src, std::size_t bytes) {
    CopyLinear(dst, src, bytes, nullptr);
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

void CopyBatch(const std::vector<CopyItem>& items) {
    CopyItems(items, nullptr);
}

Event CopyBatchAsync(const std::vector<CopyItem>& items, StreamRef stream) {
    return CopyItems(items, &stream);
}

void Fill(const Destination& dst, std::size_t bytes, Pattern pattern) {
    FillRange(dst, bytes, pattern, nullptr);
}

Event FillAsync(const Destination& dst, std::size_t bytes, Pattern pattern, StreamRef stream) {
    return FillRange(dst, bytes, pattern, &stream);
}

std::size_t ReadFile(const Destination& dst, const std::string& path, FileRange range) {
    const detail::File file = detail::File::OpenToRead(path);
    const std::size_t size = file.GetSize();
    const std::size_t bytes =
        range.bytes == kUnlimited ? size - std::min(size, range.offset) : range.bytes;
    if (range.offset > size || bytes > size - range.offset) {
        throw InvalidArgument("'" + path + "' has " + std::to_string(size) +
                              " bytes, too few for " + std::to_string(bytes) + " at offset " +
                              std::to_string(range.offset));
    }
    Operand to;
    try {
        to = Resolve(dst, bytes);
    } catch (const InvalidArgument& error) {
        throw InvalidArgument("cannot read '" + path + "': " + error.what());
    }
    if (to.foreign != nullptr) {
        InSteps(bytes, false, [&](std::size_t at, std::byte* scratch, std::size_t step) {
            file.Read(scratch, step, range.offset + at);
            Copy(dst + at, scratch, step);
        });
    } else if (bytes != 0) {
        RunOrdered<1>({&to}, nullptr, [&](const Channel& channel) {
            detail::EnqueueRead(channel, to.endpoint, file, range.offset, bytes);
        });
    }
    return bytes;
}

void WriteFile(const std::string& path, const Source& src, std::size_t bytes) {
    Operand from = Resolve(src, bytes);
    detail::File file = detail::File::OpenToReplace(path);
    if (from.foreign != nullptr) {
        InSteps(bytes, false, [&](std::size_t at, std::byte* scratch, std::size_t step) {
            Copy(scratch, src + at, step);
            file.Write(scratch, step, at);
        });
    } else if (bytes != 0) {
        RunOrdered<1>({&from}, nullptr, [&](const Channel& channel) {
            detail::WriteToFile(channel, file, from.endpoint, bytes);
        });
    }
    file.Commit();
}

}  // namespace drv_gpu_lib
