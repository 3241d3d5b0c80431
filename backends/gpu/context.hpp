#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/gpu/driver.hpp"
#include "backends/release.hpp"
#include "src/system/threads.hpp"

namespace drv_gpu_lib::detail {

/// The context of a CUDA or HIP device as a whole: its fence, and whether it was reset.
/// Thread-safe.
///
/// The fence is the free of a tiny allocation. Both drivers wait there for all work on the device,
/// and in relaxed mode that leaves captures valid, which their own waits for a context do not.
/// While it waits, NVIDIA's driver holds up the launches of other threads, as in any cudaFree.
class GpuContext : public std::enable_shared_from_this<GpuContext> {
public:
    explicit GpuContext(std::shared_ptr<GpuDriver> driver);
    GpuContext(const GpuContext&) = delete;
    GpuContext& operator=(const GpuContext&) = delete;
    ~GpuContext();

    [[nodiscard]] GpuDriver& GetDriver() const noexcept { return *driver_; }

    /// A reset destroys every stream, event and allocation, and their handles crash the driver.
    [[nodiscard]] bool WasReset() const noexcept;
    /// Throws DeviceError after one.
    void RequireAlive() const;
    /// As detail::Own, for a handle that a reset takes with it.
    template <typename Release>
    [[nodiscard]] std::shared_ptr<void> Own(void* handle, Release release) {
        return detail::Own(handle, [self = shared_from_this(), release](void* dying) {
            if (!self->WasReset()) release(self->GetDriver(), dying);
        });
    }

    void Fence();
    /// As IBackend::PollContext. Neither driver has a query for this that is safe beside a capture,
    /// so a thread waits in the fence, and is given the moment that it needs on an idle device.
    [[nodiscard]] bool Poll(const std::function<bool()>& may_be_idle);

private:
    [[nodiscard]] void* TryAllocate() noexcept;
    void Probe() noexcept;
    void FreeSpare();

    std::shared_ptr<GpuDriver> driver_;
    const std::optional<std::uint64_t> id_;
    /// It keeps the driver's block of small allocations, without which a fence takes twenty times
    /// as long. Where a context has no id, its absence also tells of a reset.
    void* anchor_ = nullptr;
    std::size_t anchor_size_ = 0;

    std::mutex fence_mutex_;
    /// The next allocation to free. It is made ahead, since the device may be full by then.
    void* spare_ = nullptr;

    enum class ProbeState : std::uint8_t { Over, Starting, Waiting };
    std::atomic<unsigned> late_probes_{0};
    std::mutex probe_mutex_;
    std::condition_variable probe_changed_;
    ProbeState probe_state_ = ProbeState::Over;
    std::exception_ptr probe_failure_;
    std::optional<Thread> prober_;
};

}  // namespace drv_gpu_lib::detail
