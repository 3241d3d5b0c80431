#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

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

/// Pieces of one size between two blocks of memory, each an address or a cl_mem.
struct Scatter {
    enum class Kind : std::uint8_t { Up, Down, Across };

    Kind kind = Kind::Up;
    void* dst = nullptr;
    void* src = nullptr;
    std::size_t piece_bytes = 0;
    std::vector<std::size_t> dst_offsets;
    std::vector<std::size_t> src_offsets;
};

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
    /// The plain blocking call. It may return before the device has the data.
    virtual void UploadPlainly(void* device, const void* host, std::size_t bytes) = 0;
    virtual void DownloadPlainly(void* host, void* device, std::size_t bytes) = 0;

    /// These wait at their end. The second is empty if the vendor has no call for a batch.
    virtual void CopyInLoop(const Scatter& pieces) = 0;
    [[nodiscard]] virtual std::function<void()> PrepareBatch(const Scatter& pieces) = 0;
    /// The vendor's 2D copy, of `rows` packed rows to a pitch of `dst_pitch`.
    virtual void CopyRows(const Scatter& ends, std::size_t rows, std::size_t dst_pitch) = 0;
};

[[nodiscard]] std::unique_ptr<VendorCopies> MakeCudaCopies();
[[nodiscard]] std::unique_ptr<VendorCopies> MakeClCopies(IBackend& backend);

}  // namespace drv_gpu_lib::benchmarks
