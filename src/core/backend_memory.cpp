#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/deferred.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"
#include "DrvGPU/core/system.hpp"
#include "src/core/backend_state.hpp"

namespace drv_gpu_lib {
namespace {

/// The flags that a memory type takes.
unsigned GetAllowedFlags(MemoryType type) {
    constexpr unsigned kAny = MemoryFlags::Dedicated | MemoryFlags::Zeroed;
    switch (type) {
        case MemoryType::Device:
            return kAny | MemoryFlags::HostFallback;
        case MemoryType::Host:
            return kAny;
        case MemoryType::Shared:
            return kAny | MemoryFlags::Portable | MemoryFlags::Mapped | MemoryFlags::WriteCombined;
        case MemoryType::SVM:
        case MemoryType::Unified:
            return kAny | MemoryFlags::CoarseGrain | MemoryFlags::FineGrain | MemoryFlags::Atomics |
                   MemoryFlags::System;
    }
    throw InvalidArgument("there is no memory type " + std::to_string(static_cast<int>(type)));
}

void CheckSharingFlags(const IBackend& backend, unsigned flags) {
    const SharingSupport& sharing = backend.GetDeviceInfo().sharing;
    const bool fine =
        (flags & (MemoryFlags::FineGrain | MemoryFlags::Atomics | MemoryFlags::System)) != 0;
    if (fine && (flags & MemoryFlags::CoarseGrain) != 0) {
        throw InvalidArgument("MemoryFlags::CoarseGrain excludes FineGrain, Atomics and System");
    }
    if ((flags & MemoryFlags::System) != 0 && !sharing.system) {
        throw Unsupported(backend.Describe() + " has no fine-grain system SVM");
    }
    if (fine && !sharing.fine_grain) {
        throw Unsupported(backend.Describe() + " has no fine-grain SVM");
    }
    if ((flags & MemoryFlags::Atomics) != 0 && !sharing.atomics) {
        throw Unsupported(backend.Describe() + " has no SVM atomics");
    }
}

void Zero(IBackend& backend, const Allocation& allocation, MemoryType type) {
    if (type != MemoryType::Device) {
        std::memset(allocation.block.pointer, 0, allocation.size);
        return;
    }
    detail::Timeline& stream = *detail::BackendStreams::Default(backend);
    if (stream.GetQueue().IsCapturing()) {
        throw InvalidArgument("zeroing memory on the default stream would break a graph capture");
    }
    stream.GetQueue().Fill({Space::Device, allocation.block.pointer, 0}, allocation.size, 0, 1);
    stream.Finish();
}

}  // namespace

IBackend::IBackend() : state_(std::make_unique<State>()) {}

IBackend::~IBackend() {
    if (detail::IsProcessHalted() || !state_->default_timeline) return;
    state_->transfer_state.reset();
    if (!state_->raw_allocations.empty()) {
        detail::Succeeds([&] { state_->default_timeline->Finish(); });
    }
    detail::ReleaseDomain(state_->default_timeline->GetDomain());
    // The application may now destroy a stream that we adopted.
    state_->default_timeline->Close(/*has_tickets=*/state_->default_timeline.use_count() > 1);
}

std::string IBackend::Describe() const {
    const DeviceInfo& info = GetDeviceInfo();
    return std::string(ToString(GetType())) + " device " + std::to_string(info.index) + " (" +
           info.name + ")";
}

void IBackend::CheckRequest(const AllocationRequest& request) const {
    if (const unsigned stray = request.flags & ~GetAllowedFlags(request.type); stray != 0) {
        throw InvalidArgument("flag bits " + std::to_string(stray) +
                              " are not MemoryFlags that apply to " + ToString(request.type) +
                              " memory");
    }
    if (!detail::IsPowerOfTwo(request.alignment) || request.alignment > kGiB) {
        throw InvalidArgument("alignment " + std::to_string(request.alignment) +
                              " is not a power of two of at most 1 GiB");
    }
    if (request.type != MemoryType::Host && !GetDeviceInfo().Supports(request.type)) {
        throw Unsupported(Describe() + " has no " + ToString(request.type) + " memory");
    }
    CheckSharingFlags(*this, request.flags);
    if ((request.flags & MemoryFlags::Portable) != 0 && !GetDeviceInfo().portable_pinned) {
        throw Unsupported(Describe() +
                          " has no portable pinned memory: its context lacks the "
                          "other devices. OpenAllDevices puts them in one");
    }
}

Allocation IBackend::AllocateMemory(const AllocationRequest& request) {
    detail::RequireRunningProcess();
    CheckRequest(request);
    if (request.size == 0) return {};
    if (request.size > detail::kLargestRequest) {
        throw OutOfMemory(std::to_string(request.size) + " bytes are more than " + Describe() +
                          " can address");
    }
    AllocationRequest exact = request;
    exact.flags &= detail::kDriverFlags | MemoryFlags::Dedicated;
    exact.alignment = std::max(request.alignment, kMinAlignment);
    Allocation allocation =
        request.type == MemoryType::Host || (request.flags & MemoryFlags::System) != 0
            ? detail::AllocateHostMemory(exact.size, exact.alignment)
            : AllocateFromDriver(exact);
    if ((request.flags & MemoryFlags::Zeroed) != 0) Zero(*this, allocation, request.type);
    detail::ProtectFromRawFree(allocation, request.type);
    return allocation;
}

void* IBackend::Allocate(std::size_t size_bytes, unsigned int flags) {
    if ((flags & MemoryFlags::HostFallback) != 0) {
        throw InvalidArgument("MemoryFlags::HostFallback needs a MemoryManager");
    }
    Allocation allocation =
        detail::AllocateUnpooled(*this, {size_bytes, MemoryType::Device, flags});
    void* const pointer = allocation.block.pointer;
    if (pointer == nullptr) return nullptr;
    const std::lock_guard lock(state_->mutex);
    state_->raw_allocations.emplace(pointer, std::move(allocation));
    return pointer;
}

void IBackend::Free(void* ptr) noexcept {
    if (ptr == nullptr || detail::IsProcessHalted()) return;
    detail::Attempt("IBackend::Free", [&] {
        detail::FenceSet fences;
        fences.Add(detail::Fence::After(detail::BackendStreams::Default(*this)));
        std::unique_lock lock(state_->mutex);
        auto entry = state_->raw_allocations.extract(ptr);
        lock.unlock();
        if (entry) {
            if (!entry.mapped().IsOpaque()) {
                detail::ReleaseAfter(std::move(fences), std::move(entry.mapped().owner));
            }
        } else if (detail::FindProtected(ptr)) {
            throw InvalidArgument(detail::FormatAddress(ptr) +
                                  " belongs to a MemoryManager, a buffer or another backend");
        } else if (fences.Wait(); !FreeForeign(ptr)) {
            throw InvalidArgument(detail::FormatAddress(ptr) +
                                  " is not the start of a live allocation on " + Describe());
        }
    });
}

void detail::AwaitUnpooledFrees(IBackend& backend) noexcept {
    ReleaseDomain(backend.GetNativeContext());
    // Handles are released at once, and the driver keeps their memory until its queues are done.
    if (backend.Find<IHandleImport>() != nullptr) Succeeds([&] { backend.Synchronize(); });
}

void detail::RefuseAllocationInCapture(const Timeline& stream) {
    if (!stream.IsCapturing()) return;
    throw InvalidArgument(
        "cannot allocate on a stream that is capturing a graph: allocate before the capture");
}

Allocation detail::AllocateUnpooled(IBackend& backend, const AllocationRequest& request) {
    constexpr std::size_t kMostPendingBytes = 256 * kMiB;
    RequireRunningProcess();
    RefuseAllocationInCapture(*BackendStreams::Default(backend));
    ReleaseFinished();
    if (CountHeld() > std::max<std::size_t>(2, kMostPendingBytes / std::max(request.size, kMiB))) {
        ReleaseDomain(backend.GetNativeContext());
    }
    try {
        return backend.AllocateMemory(request);
    } catch (const OutOfMemory&) {
        AwaitUnpooledFrees(backend);
        return backend.AllocateMemory(request);
    }
}

std::shared_ptr<IBackend> detail::KeepAlive(IBackend* backend) {
    if (backend == nullptr) throw InvalidArgument("the backend is null");
    RequireRunningProcess();
    if (std::shared_ptr<IBackend> shared = backend->weak_from_this().lock()) return shared;
    return {std::shared_ptr<IBackend>(), backend};
}

}  // namespace drv_gpu_lib
