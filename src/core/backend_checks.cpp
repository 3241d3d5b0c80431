#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"

namespace drv_gpu_lib {
namespace {

/// The flags that a memory type takes.
unsigned GetAllowedFlags(MemoryType type) {
    constexpr unsigned kAny = MemoryFlags::Dedicated | MemoryFlags::Zeroed;
    switch (type) {
        case MemoryType::Device:
            return kAny | MemoryFlags::HostFallback | MemoryFlags::Shareable;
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

}  // namespace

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
    if ((request.flags & MemoryFlags::Shareable) != 0 &&
        ((request.flags & MemoryFlags::HostFallback) != 0 || request.alignment > 4 * kKiB)) {
        throw InvalidArgument(
            "MemoryFlags::Shareable excludes HostFallback, and an alignment above 4096");
    }
    if ((request.flags & MemoryFlags::Portable) != 0 && !GetDeviceInfo().portable_pinned) {
        throw Unsupported(Describe() +
                          " has no portable pinned memory: its context lacks the "
                          "other devices. OpenAllDevices puts them in one");
    }
}

}  // namespace drv_gpu_lib
