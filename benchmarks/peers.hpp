#pragma once

#include <cstddef>
#include <memory>

#include "tools/workloads/allocators.hpp"

// What DrvGPU is measured against. Each peer calls its own API, with its best settings.

namespace drv_gpu_lib::benchmarks {

using AllocatorPtr = std::unique_ptr<tools::Allocator>;

[[nodiscard]] AllocatorPtr MakeCudaMalloc();
[[nodiscard]] AllocatorPtr MakeCudaMallocManaged();
/// A pool of its own, with no release threshold.
[[nodiscard]] AllocatorPtr MakeCudaMallocAsync();
/// Power-of-two bins, and no limit on the cache.
[[nodiscard]] AllocatorPtr MakeCub();
/// Grown from empty.
[[nodiscard]] AllocatorPtr MakeRmmPool();
/// With three quarters of the free memory up front.
[[nodiscard]] AllocatorPtr MakeRmmArena();
[[nodiscard]] AllocatorPtr MakeTorch(bool expandable);
/// clCreateBuffer and clReleaseMemObject.
[[nodiscard]] AllocatorPtr MakeClCreateBuffer(IBackend& backend);

/// A vendor's copies, on the backend's default stream. `device` is an address, or a cl_mem.
class VendorCopies {
public:
    virtual ~VendorCopies() = default;

    [[nodiscard]] virtual std::shared_ptr<std::byte> AllocatePinned(std::size_t bytes) = 0;
    /// These enqueue. With `wait` they are the vendor's fastest way to a finished copy.
    virtual void Upload(void* device, std::size_t offset, const void* host, std::size_t bytes,
                        bool wait) = 0;
    virtual void Download(void* host, void* device, std::size_t bytes) = 0;
    virtual void CopyOnDevice(void* dst, void* src, std::size_t bytes) = 0;
};

[[nodiscard]] std::unique_ptr<VendorCopies> MakeCudaCopies();
[[nodiscard]] std::unique_ptr<VendorCopies> MakeClCopies(IBackend& backend);

}  // namespace drv_gpu_lib::benchmarks
