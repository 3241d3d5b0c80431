// Memory straight from the driver.

#include <algorithm>
#include <cstring>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/core/host_allocation.hpp"
#include "src/core/protected_ranges.hpp"
#include "src/core/shared_pages.hpp"
#include "src/order/neighbours.hpp"
#include "src/order/shared_context.hpp"

namespace drv_gpu_lib {
namespace {

void Zero(detail::Timeline& stream, const Allocation& allocation, MemoryType type) {
    if (type != MemoryType::Device) {
        std::memset(allocation.block.pointer, 0, allocation.size);
        return;
    }
    detail::RefuseInCapture(stream, detail::Uncapturable::Zeroing);
    stream.GetQueue().Fill({Space::Device, allocation.block.pointer, 0}, allocation.size, 0, 1);
    stream.Finish();
}

}  // namespace

Allocation detail::DeviceContext::AllocateOnce(const AllocationRequest& request) {
    detail::RequireRunningProcess();
    backend_.CheckRequest(request);
    if (request.size == 0) return {};
    if (request.size > detail::kLargestRequest) {
        throw OutOfMemory(std::to_string(request.size) + " bytes are more than " +
                          backend_.Describe() + " can address");
    }
    if ((request.flags & MemoryFlags::Shareable) != 0) {
        const std::size_t bytes = MeasureShareable(backend_, request.size);
        Allocation pages =
            ListSharedPages(backend_.Find<ISharedMemory>()->AllocateShareable(bytes));
        ProtectFromRawFree(pages, request.type);
        return pages;
    }
    AllocationRequest exact = request;
    exact.flags &= detail::kDriverFlags | MemoryFlags::Dedicated;
    exact.alignment = std::max(request.alignment, kMinAlignment);
    Allocation allocation =
        request.type == MemoryType::Host || (request.flags & MemoryFlags::System) != 0
            ? detail::AllocateHostMemory(exact.size, exact.alignment)
            : backend_.AllocateFromDriver(exact);
    if ((request.flags & MemoryFlags::Zeroed) != 0)
        Zero(*default_stream_, allocation, request.type);
    detail::ProtectFromRawFree(allocation, request.type);
    return allocation;
}

Allocation detail::DeviceContext::AllocateUnpooled(const AllocationRequest& request) {
    constexpr std::size_t kMostPendingBytes = 256 * kMiB;
    RequireRunningProcess();
    if ((request.flags & MemoryFlags::HostFallback) != 0) {
        throw InvalidArgument("MemoryFlags::HostFallback needs a MemoryManager");
    }
    RefuseInCapture(*default_stream_, Uncapturable::Allocation);
    LimitPendingReleases(
        std::max<std::size_t>(2, kMostPendingBytes / std::max(request.size, kMiB)));
    return backend_.AllocateMemory(request);
}

void detail::DeviceContext::LimitPendingReleases(std::size_t most) noexcept {
    ReleaseFinished();
    if (pending_releases_ > most) shared_->GetDeferred().ReleaseAll();
}

void detail::DeviceContext::AwaitUnpooledFrees() noexcept {
    shared_->GetDeferred().ReleaseAll();
    // If the wait fails, so does the allocation that the caller tries next.
    if (traits_.releases_lazily) Succeeds([&] { FenceDevice(); });
}

Allocation IBackend::AllocateMemory(const AllocationRequest& request) {
    detail::DeviceContext& device = detail::DeviceContext::Of(*this);
    const bool possible = request.size <= detail::kLargestRequest;
    for (unsigned attempt = 0;; ++attempt) {
        try {
            return device.AllocateOnce(request);
        } catch (const OutOfMemory& error) {
            const detail::Neighbours neighbours(*this, nullptr);
            if (attempt == 3 || !possible) {
                const std::string others = neighbours.Describe();
                if (others.empty()) throw;
                throw OutOfMemory(error.what() + ('.' + others));
            }
            if (attempt != 0) neighbours.ReleaseIdle(/*wait=*/attempt == 2);
            if (attempt != 0) device.ReleaseStaging();
            device.AwaitUnpooledFrees();
        }
    }
}

void* IBackend::Allocate(std::size_t size_bytes, unsigned int flags) {
    detail::DeviceContext& device = detail::DeviceContext::Of(*this);
    Allocation allocation = device.AllocateUnpooled({size_bytes, MemoryType::Device, flags});
    void* const pointer = allocation.block.pointer;
    if (pointer == nullptr) return nullptr;
    const std::lock_guard lock(device.mutex_);
    device.raw_allocations_.emplace(pointer, std::move(allocation));
    return pointer;
}

void IBackend::Free(void* ptr) noexcept {
    if (ptr == nullptr || detail::IsProcessHalted()) return;
    detail::Attempt("IBackend::Free", [&] {
        detail::DeviceContext& device = detail::DeviceContext::Of(*this);
        detail::FenceSet fences;
        device.OrderFree(device.GetWholeDevice(), /*named=*/false, fences);
        std::unique_lock lock(device.mutex_);
        auto entry = device.raw_allocations_.extract(ptr);
        lock.unlock();
        if (entry) {
            if (!entry.mapped().IsOpaque()) {
                device.ReleaseAfter(std::move(fences), std::move(entry.mapped().owner));
            }
        } else if (detail::FindProtected(ptr)) {
            throw InvalidArgument(detail::FormatAddress(ptr) +
                                  " belongs to a MemoryManager, a buffer or another backend");
        } else if (device.Await(fences); !FreeForeign(ptr)) {
            throw InvalidArgument(detail::FormatAddress(ptr) +
                                  " is not the start of a live allocation on " + Describe());
        }
    });
}

}  // namespace drv_gpu_lib
