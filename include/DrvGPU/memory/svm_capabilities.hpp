#pragma once

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"

// Xlib defines None as a macro.
#pragma push_macro("None")
#undef None

namespace drv_gpu_lib {

// NOLINTNEXTLINE(performance-enum-size): the underlying type is part of the specification.
enum class SVMType {
    None,             ///< The device has no SVM.
    CoarseGrain,      ///< Host and device take turns, by Map and Unmap.
    FineGrain,        ///< Both may use an allocation at once.
    FineGrainSystem,  ///< Both may use any host memory.
};

[[nodiscard]] constexpr const char* ToString(SVMType type) noexcept {
    if (type == SVMType::FineGrainSystem) return "fine-grain system";
    if (type == SVMType::FineGrain) return "fine-grain";
    return type == SVMType::CoarseGrain ? "coarse-grain" : "none";
}

struct SVMCapabilities {
    using Type = SVMType;

    bool supports_svm = false;
    bool supports_coarse_grain = false;
    bool supports_fine_grain = false;
    bool supports_fine_grain_system = false;
    bool supports_atomic = false;

    /// A null backend has none.
    [[nodiscard]] static SVMCapabilities Get(IBackend* backend) {
        return backend == nullptr ? SVMCapabilities{} : Of(backend->GetDeviceInfo());
    }

    [[nodiscard]] static SVMCapabilities Of(const DeviceInfo& device) noexcept {
        const SharingSupport& sharing = device.sharing;
        return {device.Supports(MemoryType::SVM), sharing.coarse_grain, sharing.fine_grain,
                sharing.system, sharing.atomics};
    }

    [[nodiscard]] bool HasSVM() const { return supports_svm; }

    [[nodiscard]] SVMType GetBestSVMType() const {
        if (supports_fine_grain_system) return SVMType::FineGrainSystem;
        if (supports_fine_grain) return SVMType::FineGrain;
        return supports_coarse_grain ? SVMType::CoarseGrain : SVMType::None;
    }
};

}  // namespace drv_gpu_lib

#pragma pop_macro("None")
