#pragma once

#include <memory>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/core/traits.hpp"
#include "backends/gpu/driver.hpp"
#include "backends/gpu/graphs.hpp"
#include "backends/gpu/queue.hpp"
#include "backends/gpu/sharing.hpp"
#include "src/core/address_ranges.hpp"

namespace drv_gpu_lib::detail {

/// The backend of CUDA and HIP.
class GpuBackend : public IBackend,
                   public ITraits,
                   public GpuGraphs,
                   public GpuSharing,
                   public IPointerImport,
                   public IPitchedCopy,
                   public IPeerCopy,
                   public IHostRegistration,
                   public IMigration,
                   public IStreamPriority,
                   public IMoveKernel,
                   public ICurrentDevice {
public:
    /// `default_stream` is the application's, or null for the legacy stream.
    GpuBackend(const std::shared_ptr<GpuDriver>& driver, void* default_stream)
        : GpuBackend(driver, MakeForkSafe<GpuContext>(driver), default_stream) {}

    [[nodiscard]] BackendType GetType() const noexcept override { return driver_->GetType(); }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override {
        return driver_->GetInfo();
    }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override;
    [[nodiscard]] void* GetNativeContext() const noexcept override { return driver_->GetContext(); }
    [[nodiscard]] void* GetNativeDevice() const noexcept override;
    [[nodiscard]] bool IsDivisible(MemoryType type) const noexcept override;
    [[nodiscard]] StreamIdentity IdentifyStream(void* native) const override;
    [[nodiscard]] bool IsHandleCapturing(void* native) const override {
        return driver_->IsCapturing(native);
    }
    [[nodiscard]] BackendTraits GetTraits() const noexcept override;

    ForeignMemory ImportPointer(void* pointer, std::size_t bytes,
                                std::optional<MemoryType> stated) override;
    std::function<void(void*)> GetDeleter(void* pointer, MemoryType type) override;
    Space ClassifyHostRange(const void* pointer, std::size_t bytes) override;

    bool CopyPitched(IQueue& queue, const Region& dst, Pitch dst_pitch, const Region& src,
                     Pitch src_pitch, Extent extent) override;
    bool CanReach(IBackend& other) override;
    Allocation RegisterHostMemory(void* pointer, std::size_t bytes) override;
    bool Prefetch(IQueue& queue, void* pointer, std::size_t bytes, Location location) override;
    bool Advise(void* pointer, std::size_t bytes, Advice advice, Location location) override;
    std::shared_ptr<void> MakeCurrent() override { return driver_->MakeCurrent(); }

    PriorityRange GetPriorities() override { return driver_->GetPriorities(); }
    std::shared_ptr<IQueue> CreatePriorityQueue(bool timed, int priority) override;

    bool LoadMoveKernel() override;
    bool IsInKernelReach(const Region& region, bool written) override;
    void LaunchMove(IQueue& queue, const MoveLaunch& launch) override;

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override;
    std::shared_ptr<IQueue> OpenDefaultQueue() override;
    std::shared_ptr<IQueue> CreateQueue(bool timed) override;
    std::shared_ptr<IQueue> BorrowQueue(void* native) override;
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }
    void SynchronizeContext() override { events_->GetLiveDriver().SynchronizeContext(); }
    void FenceContext() override { context_->Fence(); }
    bool PollContext(const std::function<bool()>& may_be_idle) override {
        return context_->Poll(may_be_idle);
    }
    bool FreeForeign(void* pointer) override;

private:
    GpuBackend(std::shared_ptr<GpuDriver> driver, const std::shared_ptr<GpuContext>& context,
               void* default_stream);

    [[nodiscard]] Space GetSpace(MemoryType type) const noexcept;
    [[nodiscard]] std::optional<Allocation> PinHugePages(const AllocationRequest& request);
    [[nodiscard]] Allocation Pin(void* pointer, std::size_t bytes, bool read_only);
    [[nodiscard]] std::shared_ptr<void> ListAsPinned(const std::shared_ptr<void>& owner,
                                                     std::size_t bytes, MemoryType type);
    [[nodiscard]] bool IsOnlyRegistered(const std::byte* pointer, std::size_t bytes,
                                        std::optional<MemoryType> stated);

    std::shared_ptr<GpuDriver> driver_;
    std::shared_ptr<GpuContext> context_;
    std::shared_ptr<GpuEventPool> events_;
    void* default_stream_;
    /// What we have pinned. Asking the driver would add a fifth to the time of a short copy.
    std::shared_ptr<AddressRanges> pinned_ = std::make_shared<AddressRanges>();
};

}  // namespace drv_gpu_lib::detail
