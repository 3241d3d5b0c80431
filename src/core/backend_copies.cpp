#include <algorithm>
#include <cstdint>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"

namespace drv_gpu_lib {
namespace {

constexpr std::size_t kBounceBytes = 16 * kMiB;
// Up to this many direct copies are cheaper than allocating a bounce buffer.
constexpr std::size_t kMostDirectSteps = 64;

/// Where Device memory is a handle, the driver would take an address for one, or one for an
/// address.
void CheckKind(const char* operation, const Region& end) {
    const std::optional<MemoryType> type = detail::FindProtected(end.base);
    if (!type || (type == MemoryType::Device) != end.OnHost()) return;
    throw InvalidArgument(std::string(operation) + ": " + detail::FormatAddress(end.base) + " is " +
                          ToString(*type) + " memory; Copy takes a buffer of any type");
}

void CopyAndWait(IBackend& backend, const char* operation, const Region& dst, const Region& src,
                 std::size_t bytes) {
    detail::RequireRunningProcess();
    if (bytes == 0) return;
    if (dst.base == nullptr || src.base == nullptr || bytes > detail::kLargestRequest) {
        throw InvalidArgument(std::string(operation) + " of " + std::to_string(bytes) +
                              " bytes: a pointer is null, or the size is impossible");
    }
    if (backend.Find<IHandleImport>() != nullptr) {
        for (const Region& end : {dst, src}) CheckKind(operation, end);
    }
    const auto& stream = detail::BackendStreams::Default(backend);
    if (stream->GetQueue().IsCapturing()) {
        throw InvalidArgument(std::string(operation) +
                              " blocks, which would break a graph capture");
    }
    try {
        if (dst.OnHost() || src.OnHost()) {
            stream->GetQueue().CopyAndFinish(dst, src, bytes);
        } else {
            detail::EnqueueMove(backend, stream, dst, src, bytes);
            stream->Finish();
        }
    } catch (...) {
        // The copy may still be using the caller's memory.
        detail::Succeeds([&] { stream->Finish(); });
        throw;
    }
}

}  // namespace

void IBackend::MemcpyHostToDevice(void* dst, const void* src, std::size_t size_bytes) {
    CopyAndWait(*this, "MemcpyHostToDevice", {Space::Device, dst, 0},
                {Space::Pageable, const_cast<void*>(src), 0}, size_bytes);
}

void IBackend::MemcpyDeviceToHost(void* dst, const void* src, std::size_t size_bytes) {
    CopyAndWait(*this, "MemcpyDeviceToHost", {Space::Pageable, dst, 0},
                {Space::Device, const_cast<void*>(src), 0}, size_bytes);
}

void IBackend::MemcpyDeviceToDevice(void* dst, const void* src, std::size_t size_bytes) {
    CopyAndWait(*this, "MemcpyDeviceToDevice", {Space::Device, dst, 0},
                {Space::Device, const_cast<void*>(src), 0}, size_bytes);
}

detail::Position detail::Locate(IBackend* backend, const Region& region) {
    if (region.space == Space::Device && region.base != nullptr) {
        if (auto* const handles = backend->Find<IHandleImport>()) {
            const Region root = handles->GetRoot(region);
            return {root.base, root.offset};
        }
    }
    return {nullptr, reinterpret_cast<std::uintptr_t>(region.base) + region.offset};
}

void detail::EnqueueMove(IBackend& backend, const std::shared_ptr<Timeline>& stream,
                         const Region& dst, const Region& src, std::size_t bytes) {
    IQueue& queue = stream->GetQueue();
    const Position to = Locate(&backend, dst);
    const Position from = Locate(&backend, src);
    const std::size_t distance = std::max(to.begin, from.begin) - std::min(to.begin, from.begin);
    if (to.object != from.object || distance >= bytes) {
        queue.Copy(dst, src, bytes);
        return;
    }
    if (distance == 0) return;

    // Pieces go in the order that reads each byte before it is overwritten.
    const auto for_each_piece = [&](std::size_t step, auto&& copy) {
        for (std::size_t done = 0; done < bytes; done += step) {
            const std::size_t piece = std::min(step, bytes - done);
            copy(to.begin < from.begin ? done : bytes - done - piece, piece);
        }
    };
    if (distance >= kBounceBytes || bytes / distance <= kMostDirectSteps) {
        for_each_piece(distance, [&](std::size_t at, std::size_t piece) {
            queue.Copy(dst + at, src + at, piece);
        });
        return;
    }
    if (queue.IsCapturing()) {
        throw InvalidArgument("a copy between overlapping ranges cannot be captured in a graph");
    }
    ReleaseFinished();
    Allocation bounce = backend.AllocateMemory({std::min(bytes, kBounceBytes)});
    const Region middle{Space::Device, bounce.block.pointer, 0};
    try {
        for_each_piece(bounce.size, [&](std::size_t at, std::size_t piece) {
            queue.Copy(middle, src + at, piece);
            queue.Copy(dst + at, middle, piece);
        });
        FenceSet fences;
        fences.Add(Fence::After(stream));
        if (!bounce.IsOpaque()) ReleaseAfter(std::move(fences), std::move(bounce.owner));
    } catch (...) {
        Succeeds([&] { stream->Finish(); });
        throw;
    }
}

}  // namespace drv_gpu_lib
