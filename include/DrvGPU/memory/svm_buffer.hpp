#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/detail/memory/stored_buffer.hpp"
#include "DrvGPU/detail/storage/unpooled.hpp"
#include "DrvGPU/memory/svm_capabilities.hpp"

namespace drv_gpu_lib {

/// Memory with one address for the host and for kernels. It starts out with the host.
/// SetKernelArgument or a DeviceAccess hands it to a kernel.
class SVMBuffer : public detail::StoredBuffer {
public:
    /// Straight from the driver, and fine-grain where the device has that unless `flags` say
    /// otherwise. Throws Unsupported where the device has no SVM.
    SVMBuffer(IBackend* backend, std::size_t size, unsigned int flags = 0)
        : StoredBuffer(detail::AllocateUnpooled(backend, {size, MemoryType::SVM, flags})) {}

    explicit SVMBuffer(detail::StoragePtr storage) noexcept : StoredBuffer(std::move(storage)) {}

    [[nodiscard]] static bool IsSupported(IBackend* backend) {
        return SVMCapabilities::Get(backend).HasSVM();
    }

    /// The kind of this buffer, which may be less than the best that the device has.
    [[nodiscard]] SVMCapabilities::Type GetSVMType() const {
        const detail::Storage& storage = *detail::GetStorage(*this);
        if ((storage.GetFlags() & MemoryFlags::System) != 0) return SVMType::FineGrainSystem;
        const bool fine = storage.GetBackend().GetDeviceInfo().sharing.fine_grain &&
                          (storage.GetFlags() & MemoryFlags::CoarseGrain) == 0;
        return fine ? SVMType::FineGrain : SVMType::CoarseGrain;
    }
};

}  // namespace drv_gpu_lib
