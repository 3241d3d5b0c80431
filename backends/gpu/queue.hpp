#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "backends/gpu/context.hpp"

namespace drv_gpu_lib::detail {

/// A number that no other thread of the process has had or will have.
[[nodiscard]] std::uint64_t GetThreadSerial() noexcept;

/// Spare events of one device. Creating one costs more than recording it.
class GpuEventPool {
public:
    explicit GpuEventPool(std::shared_ptr<GpuContext> context);
    GpuEventPool(const GpuEventPool&) = delete;
    GpuEventPool& operator=(const GpuEventPool&) = delete;
    ~GpuEventPool();

    [[nodiscard]] GpuContext& GetContext() const noexcept { return *context_; }
    [[nodiscard]] GpuDriver& GetDriver() const noexcept { return context_->GetDriver(); }
    /// Throws DeviceError after a reset of the device, which leaves every handle dangling.
    [[nodiscard]] GpuDriver& GetLiveDriver() const {
        context_->RequireAlive();
        return GetDriver();
    }
    [[nodiscard]] void* Take(bool timed);
    void Return(void* event, bool timed, bool complete) noexcept;

private:
    void Destroy(void* event) const noexcept;

    std::shared_ptr<GpuContext> context_;
    SpinLock lock_;
    std::vector<void*> spare_;
};

class GpuQueue final : public IQueue {
public:
    /// `owner` is empty for a borrowed stream.
    GpuQueue(std::shared_ptr<GpuEventPool> events, void* stream, std::shared_ptr<void> owner);

    /// A per-thread handle means another stream on any thread but the one that named it. There
    /// the legacy stream stands in, since it is ordered with every per-thread stream.
    [[nodiscard]] void* GetNative() const noexcept override {
        return thread_ != 0 && thread_ != GetThreadSerial() ? nullptr : stream_;
    }

    void Copy(const Region& dst, const Region& src, std::size_t bytes) override;
    void CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) override;
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
              std::size_t pattern_bytes) override;
    std::shared_ptr<IEvent> Record(bool timed) override;
    bool Await(IEvent& event) override;
    void Finish() override { events_->GetLiveDriver().FinishStream(GetNative()); }
    bool IsIdle() override { return events_->GetLiveDriver().QueryStream(GetNative()); }
    [[nodiscard]] bool CanCapture() const noexcept override {
        return reinterpret_cast<std::uintptr_t>(stream_) > kLegacyStream;
    }
    bool IsCapturing() override {
        return !(CanCapture() && events_->GetContext().WasReset()) && IsCapturingAsNamed();
    }
    bool IsCapturingAsNamed() override { return driver_.IsCapturing(GetNative()); }

private:
    std::shared_ptr<GpuEventPool> events_;
    GpuDriver& driver_;
    void* stream_;
    std::shared_ptr<void> owner_;
    std::uint64_t thread_;
};

}  // namespace drv_gpu_lib::detail
