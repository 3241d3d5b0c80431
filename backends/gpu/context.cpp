#include "backends/gpu/context.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

namespace drv_gpu_lib::detail {
namespace {

/// No multiple of a word, so that a later allocation at the anchor's address is told from it.
constexpr std::size_t kFenceBytes = 251;

}  // namespace

GpuContext::GpuContext(std::shared_ptr<GpuDriver> driver)
    : driver_(std::move(driver)),
      id_(driver_->GetContextId()),
      anchor_(TryAllocate()),
      spare_(TryAllocate()) {
    // If the driver cannot describe the anchor, a reset goes unnoticed.
    if (!id_ && anchor_ != nullptr)
        Succeeds([&] { anchor_size_ = driver_->Examine(anchor_).size; });
}

GpuContext::~GpuContext() {
    prober_.reset();
    if (IsProcessHalted() || WasReset()) return;
    for (void* const pointer : {spare_, anchor_}) {
        if (pointer != nullptr) ReleaseQuietly([&] { driver_->Free(Space::Device, pointer); });
    }
}

/// Null if the device is full or has failed. The fence then tries again.
void* GpuContext::TryAllocate() noexcept {
    void* pointer = nullptr;
    Succeeds([&] { pointer = driver_->Allocate(Space::Device, kFenceBytes, false); });
    return pointer;
}

bool GpuContext::WasReset() const noexcept {
    if (id_) return driver_->GetContextId() != id_;
    bool gone = false;  // A device that cannot be asked has failed, which leaves handles valid.
    if (anchor_size_ != 0) {
        Succeeds([&] {
            const PointerFacts facts = driver_->Examine(anchor_);
            gone = facts.space != Space::Device || (facts.size != 0 && facts.size != anchor_size_);
        });
    }
    return gone;
}

void GpuContext::RequireAlive() const {
    if (WasReset()) throw DeviceError("the device was reset: open it again");
}

void GpuContext::Fence() {
    late_probes_ = 0;
    FreeSpare();
}

void GpuContext::FreeSpare() {
    RequireAlive();
    const std::lock_guard lock(fence_mutex_);
    if (spare_ == nullptr) spare_ = TryAllocate();
    if (spare_ == nullptr) {
        driver_->SynchronizeContext();
        return;
    }
    driver_->Free(Space::Device, std::exchange(spare_, nullptr));
    spare_ = TryAllocate();
}

void GpuContext::Probe() noexcept {
    const auto enter = [this](ProbeState state, std::exception_ptr failure) {
        const std::lock_guard lock(probe_mutex_);
        probe_state_ = state;
        probe_failure_ = std::move(failure);
        probe_changed_.notify_all();
    };
    try {
        // A thread's first call of the driver is slow, and must not count as the device's work.
        static_cast<void>(driver_->IsCapturing(nullptr));
        enter(ProbeState::Waiting, nullptr);
        FreeSpare();
        enter(ProbeState::Over, nullptr);
    } catch (...) {
        enter(ProbeState::Over, std::current_exception());
    }
}

bool GpuContext::Poll(const std::function<bool()>& may_be_idle) {
    // The patience doubles, or a device that other threads keep busy would never be found idle.
    const std::chrono::milliseconds patience(2U << std::min(late_probes_.load(), 6U));
    std::unique_lock lock(probe_mutex_);
    // Until the last fence is over, any call of the driver would wait for it.
    if (probe_state_ != ProbeState::Over) return false;
    lock.unlock();
    if (!may_be_idle()) return false;
    lock.lock();
    if (probe_state_ != ProbeState::Over) return false;
    prober_.emplace("drvgpu-fence", [this] { Probe(); });
    probe_state_ = ProbeState::Starting;
    probe_changed_.wait(lock, [&] { return probe_state_ != ProbeState::Starting; });
    if (!probe_changed_.wait_for(lock, patience,
                                 [&] { return probe_state_ == ProbeState::Over; })) {
        ++late_probes_;
        return false;
    }
    late_probes_ = 0;
    prober_.reset();
    if (probe_failure_) std::rethrow_exception(probe_failure_);
    return true;
}

}  // namespace drv_gpu_lib::detail
