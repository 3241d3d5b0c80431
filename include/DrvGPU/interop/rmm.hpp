#pragma once

#include <cuda/memory_resource>
#include <rmm/cuda_device.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "DrvGPU/interop/cuda_memory_resource.hpp"
#include "DrvGPU/interop/device_guard.hpp"

// For RMM 26.10 and later. The CCCL that comes with RMM must be found before the CUDA toolkit's.

namespace drv_gpu_lib {

/// A MemoryManager's Device memory as a resource for RMM, its adaptors and cuDF. It is a
/// CudaMemoryResource that throws rmm::out_of_memory in place of OutOfMemory, with the same
/// message. RMM keeps a copy of the resource in each buffer and adaptor, and all copies are equal.
class RmmResource {
public:
    /// `memory` must outlive every RMM object that uses it. Both constructors throw InvalidArgument
    /// unless the manager is on a CUDA backend.
    explicit RmmResource(MemoryManager& memory)
        : RmmResource(std::shared_ptr<MemoryManager>(std::shared_ptr<void>(), &memory)) {}
    /// Keeps `memory` alive for as long as any RMM object uses it.
    explicit RmmResource(std::shared_ptr<MemoryManager> memory) : memory_(std::move(memory)) {
        if (!memory_) throw InvalidArgument("an RmmResource needs a MemoryManager, and got null");
        detail::RequireVendor(memory_->GetBackend(), BackendType::CUDA);
    }

    /// The manager's device, which need not be the thread's current one.
    [[nodiscard]] rmm::cuda_device_id GetDevice() const noexcept {
        void* const device = memory_->GetBackend().GetNativeDevice();
        return rmm::cuda_device_id(static_cast<int>(reinterpret_cast<std::intptr_t>(device)));
    }

    // NOLINTBEGIN(readability-identifier-naming): the names of the cuda::mr concepts.
    [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                                 std::size_t alignment = kMinAlignment) {
        try {
            return CudaMemoryResource(*memory_).allocate(stream, bytes, alignment);
        } catch (const OutOfMemory& error) {
            throw rmm::out_of_memory(error.what());
        }
    }
    void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                    std::size_t alignment = kMinAlignment) noexcept {
        CudaMemoryResource(*memory_).deallocate(stream, pointer, bytes, alignment);
    }

    [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = kMinAlignment) {
        try {
            return CudaMemoryResource(*memory_).allocate_sync(bytes, alignment);
        } catch (const OutOfMemory& error) {
            throw rmm::out_of_memory(error.what());
        }
    }
    void deallocate_sync(void* pointer, std::size_t bytes,
                         std::size_t alignment = kMinAlignment) noexcept {
        CudaMemoryResource(*memory_).deallocate_sync(pointer, bytes, alignment);
    }

    friend constexpr void get_property(const RmmResource& /*resource*/,
                                       cuda::mr::device_accessible /*property*/) noexcept {}
    // NOLINTEND(readability-identifier-naming)

    bool operator==(const RmmResource& other) const noexcept { return memory_ == other.memory_; }
    bool operator!=(const RmmResource& other) const noexcept { return memory_ != other.memory_; }

private:
    std::shared_ptr<MemoryManager> memory_;
};

/// Owns a resource of any type, as RMM's table of current resources does.
using AnyRmmResource = cuda::mr::any_resource<cuda::mr::device_accessible>;

/// Makes `memory` RMM's current resource for the manager's device, and returns the previous one.
/// The manager lives until it has been replaced and the last RMM object that uses it has gone.
inline AnyRmmResource SetRmmResource(std::shared_ptr<MemoryManager> memory) {
    const RmmResource resource(std::move(memory));
    return rmm::mr::set_per_device_resource(resource.GetDevice(), resource);
}

/// Makes `memory` RMM's current resource for the manager's device, on all threads, and puts the
/// previous one back at the end of the scope. Scopes for one device must end in reverse order.
/// RMM's buffers may outlive the scope, but not the manager.
class ScopedRmmResource {
public:
    explicit ScopedRmmResource(MemoryManager& memory) : ScopedRmmResource(RmmResource(memory)) {}
    explicit ScopedRmmResource(const RmmResource& resource)
        : device_(resource.GetDevice()),
          previous_(rmm::mr::set_per_device_resource(device_, resource)) {}
    ScopedRmmResource(const ScopedRmmResource&) = delete;
    ScopedRmmResource& operator=(const ScopedRmmResource&) = delete;
    ~ScopedRmmResource() {
        detail::Attempt("~ScopedRmmResource",
                        [&] { rmm::mr::set_per_device_resource(device_, std::move(previous_)); });
    }

    [[nodiscard]] const AnyRmmResource& GetPrevious() const noexcept { return previous_; }

private:
    rmm::cuda_device_id device_;
    AnyRmmResource previous_;
};

}  // namespace drv_gpu_lib
