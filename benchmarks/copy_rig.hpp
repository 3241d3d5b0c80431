#pragma once

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "benchmarks/harness.hpp"
#include "benchmarks/peers.hpp"
#include "tools/workloads/copy_workloads.hpp"

namespace drv_gpu_lib::benchmarks {

/// The memory of one backend's copy benchmarks, made when the first of them runs.
class CopyRig {
public:
    explicit CopyRig(std::shared_ptr<IBackend> backend)
        : backend_(std::move(backend)),
          largest_(backend_->GetDeviceInfo().is_gpu ? kGiB : 64 * kMiB) {
#ifdef DRVGPU_CUDA_PEERS
        // On its NVIDIA platform, HIP's copies are these very calls.
        if (backend_->GetDeviceInfo().vendor == "NVIDIA") vendor_ = MakeCudaCopies();
#endif
#ifdef DRVGPU_HAS_OPENCL
        if (backend_->GetType() == BackendType::OPENCL) vendor_ = MakeClCopies(*backend_);
#endif
    }

    [[nodiscard]] const std::shared_ptr<IBackend>& Share() const noexcept { return backend_; }
    [[nodiscard]] IBackend& GetBackend() const noexcept { return *backend_; }
    [[nodiscard]] std::size_t GetLargest() const noexcept { return largest_; }
    [[nodiscard]] VendorCopies* GetVendor() const noexcept { return vendor_.get(); }

    [[nodiscard]] IMemoryBuffer& GetDevice(std::size_t which = 0) {
        return Lazily(device_.at(which), MemoryType::Device);
    }
    /// Twice the largest copy, all touched.
    [[nodiscard]] tools::HostArena GetPageable() const {
        static std::vector<std::byte> pageable;
        if (pageable.size() < 2 * largest_) pageable.resize(2 * largest_);
        return {pageable.data(), 2 * largest_};
    }
    [[nodiscard]] IMemoryBuffer& GetShared() { return Lazily(shared_, MemoryType::Shared); }
    /// Each side has pinned memory from its own allocator.
    [[nodiscard]] tools::HostArena GetPinned(bool ours) {
        if (ours) return {GetShared().Data<std::byte>(), largest_};
        if (!vendor_pinned_) vendor_pinned_ = vendor_->AllocatePinned(largest_);
        return {vendor_pinned_.get(), largest_};
    }

private:
    IMemoryBuffer& Lazily(std::unique_ptr<GPUBuffer>& buffer, MemoryType type) {
        if (!buffer) buffer = std::make_unique<GPUBuffer>(backend_.get(), largest_, type);
        return *buffer;
    }

    std::shared_ptr<IBackend> backend_;
    std::size_t largest_;
    std::unique_ptr<VendorCopies> vendor_;
    std::array<std::unique_ptr<GPUBuffer>, 2> device_;
    std::unique_ptr<GPUBuffer> shared_;
    std::shared_ptr<std::byte> vendor_pinned_;
};

[[nodiscard]] inline Result WithRate(std::size_t bytes, double seconds) {
    return {seconds, {{"GBps", static_cast<double>(bytes) / seconds / 1e9}}};
}

void RegisterTransfer(const std::shared_ptr<CopyRig>& rig);
void RegisterScatter(const std::shared_ptr<CopyRig>& rig);
void RegisterSporadic(const std::shared_ptr<CopyRig>& rig);
void RegisterFrames(const std::shared_ptr<CopyRig>& rig);
void RegisterFiles(const std::shared_ptr<CopyRig>& rig);

}  // namespace drv_gpu_lib::benchmarks
