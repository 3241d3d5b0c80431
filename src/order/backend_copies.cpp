#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/core/pool_gate.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/order/copy_log.hpp"
#include "src/order/moves.hpp"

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

void CopyAcross(IBackend& backend, IQueue& queue, const Region& dst, const Region& src,
                std::size_t bytes) {
    const bool upload = src.OnHost();
    try {
        queue.CopyAndFinish(dst, src, bytes);
        return;
    } catch (const DeviceError&) {
        if (!detail::IsPartlyPinned(backend, upload ? src : dst, bytes)) throw;
    }
    std::vector<std::byte> bounce(std::min(bytes, kBounceBytes));
    const Region middle{Space::Pageable, bounce.data(), 0};
    for (std::size_t at = 0; at < bytes; at += bounce.size()) {
        const std::size_t piece = std::min(bounce.size(), bytes - at);
        if (upload) {
            std::memcpy(bounce.data(), (src + at).Address(), piece);
            queue.CopyAndFinish(dst + at, middle, piece);
        } else {
            queue.CopyAndFinish(middle, src + at, piece);
            std::memcpy((dst + at).Address(), bounce.data(), piece);
        }
    }
}

void CopyAndWait(IBackend& backend, const char* operation, const Region& dst, const Region& src,
                 std::size_t bytes) {
    detail::RequireRunningProcess();
    if (bytes == 0) return;
    if (dst.base == nullptr || src.base == nullptr || bytes > detail::kLargestRequest) {
        throw InvalidArgument(std::string(operation) + " of " + std::to_string(bytes) +
                              " bytes: a pointer is null, or the size is impossible");
    }
    detail::PoolPass pass;
    for (const Region& end : {dst, src}) pass.Enter(end.base);
    const detail::DeviceContext& device = detail::DeviceContext::Of(backend);
    if (device.GetTraits().device_memory_is_handle) {
        for (const Region& end : {dst, src}) CheckKind(operation, end);
    }
    const detail::TimelinePtr& stream = device.GetDefaultStream();
    detail::RefuseInCapture(*stream, detail::Uncapturable::BlockingCopy);
    detail::FinishIfThrows(stream.get(), [&] {
        const detail::TracedCopy traced(&backend, stream.get(), /*blocking=*/true);
        const bool crosses = dst.OnHost() || src.OnHost();
        detail::TracedCopy::Add(crosses ? Route::Direct : Route::OnDevice, dst, src, bytes);
        if (crosses) {
            CopyAcross(backend, stream->GetQueue(), dst, src, bytes);
        } else {
            detail::EnqueueMove(backend, stream, dst, src, bytes);
            stream->Finish();
        }
    });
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

detail::RootedRegion detail::Locate(IBackend* backend, const Region& region) {
    if (region.space == Space::Device && region.base != nullptr) {
        if (auto* const handles = backend->Find<IHandleImport>()) {
            const Region root = handles->GetRoot(region);
            return {root.base, root.offset};
        }
    }
    return {nullptr, reinterpret_cast<std::uintptr_t>(region.base) + region.offset};
}

bool detail::IsPartlyPinned(IBackend& backend, const Region& host, std::size_t span) {
    auto* const driver = backend.Find<IPointerImport>();
    return driver != nullptr && driver->ClassifyHostRange(host.Address(), 1) == Space::Pinned &&
           driver->ClassifyHostRange(host.Address(), span) == Space::Pageable;
}

void detail::EnqueueMove(IBackend& backend, const std::shared_ptr<Timeline>& stream,
                         const Region& dst, const Region& src, std::size_t bytes) {
    IQueue& queue = stream->GetQueue();
    const RootedRegion to = Locate(&backend, dst);
    const RootedRegion from = Locate(&backend, src);
    const std::size_t distance = std::max(to.begin, from.begin) - std::min(to.begin, from.begin);
    if (to.root != from.root || distance >= bytes) {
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
    RefuseInCapture(*stream, Uncapturable::OverlappingCopy);
    DeviceContext& device = DeviceContext::Of(backend);
    device.ReleaseFinished();
    Allocation bounce = backend.AllocateMemory({std::min(bytes, kBounceBytes)});
    const Region middle{Space::Device, bounce.block.pointer, 0};
    FinishIfThrows(stream.get(), [&] {
        for_each_piece(bounce.size, [&](std::size_t at, std::size_t piece) {
            queue.Copy(middle, src + at, piece);
            queue.Copy(dst + at, middle, piece);
        });
        FenceSet fences;
        fences.Add(Fence::After(stream));
        if (!bounce.IsOpaque()) device.ReleaseAfter(std::move(fences), std::move(bounce.owner));
    });
}

}  // namespace drv_gpu_lib
