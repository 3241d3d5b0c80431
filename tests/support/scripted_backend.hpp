#pragma once

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"

// A backend that lets a test run code in the middle of a driver call, so that a race between two
// threads happens every time. Its work is pending until somebody waits for it.

namespace drv_gpu_lib::test {

class Script {
public:
    /// Runs `action` inside the next call named `call`, such as "IEvent::Query".
    void During(std::string call, std::function<void()> action) {
        const std::lock_guard lock(mutex_);
        call_ = std::move(call);
        action_ = std::move(action);
    }

    /// Called by the backend. `handle` is the stream that the call uses, if any.
    void Enter(std::string_view call, const void* handle = nullptr) {
        std::unique_lock lock(mutex_);
        const std::function<void()> action = call == call_ ? std::exchange(action_, {}) : nullptr;
        lock.unlock();
        if (action) action();
        if (handle != nullptr && handle == destroyed_handle) ++uses_after_destruction;
    }

    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the test's dials and gauges.
    std::size_t capacity = 64 * kMiB;
    std::atomic<std::size_t> used{0};
    std::atomic<bool> busy{false};
    std::atomic<const void*> destroyed_handle{nullptr};
    std::atomic<int> uses_after_destruction{0};
    // NOLINTEND(misc-non-private-member-variables-in-classes)

private:
    std::mutex mutex_;
    std::string call_;
    std::function<void()> action_;
};

class ScriptedEvent final : public IEvent {
public:
    explicit ScriptedEvent(Script& script) noexcept : script_(script) {}

    bool Query() override {
        script_.Enter("IEvent::Query");
        return !script_.busy;
    }
    void Wait() override {
        script_.Enter("IEvent::Wait");
        script_.busy = false;
    }
    double GetSecondsSince(IEvent& /*start*/) override { throw InvalidArgument("no timing"); }

private:
    Script& script_;
};

/// It moves no bytes, and cannot wait for an event, so the host has to.
class ScriptedQueue final : public IQueue {
public:
    ScriptedQueue(Script& script, void* handle) noexcept : script_(script), handle_(handle) {}

    [[nodiscard]] void* GetNative() const noexcept override { return handle_; }
    void Copy(const Region& /*dst*/, const Region& /*src*/, std::size_t /*bytes*/) override {
        script_.Enter("IQueue::Copy", handle_);
    }
    void Fill(const Region& /*dst*/, std::size_t /*bytes*/, std::uint32_t /*pattern*/,
              std::size_t /*pattern_bytes*/) override {
        script_.Enter("IQueue::Fill", handle_);
    }
    std::shared_ptr<IEvent> Record(bool /*timed*/) override {
        script_.Enter("IQueue::Record", handle_);
        return std::make_shared<ScriptedEvent>(script_);
    }
    bool Await(IEvent& /*event*/) override { return false; }
    void Finish() override {
        script_.Enter("IQueue::Finish", handle_);
        script_.busy = false;
    }
    bool IsIdle() override {
        script_.Enter("IQueue::IsIdle", handle_);
        return !script_.busy;
    }
    bool IsCapturing() override {
        script_.Enter("IQueue::IsCapturing", handle_);
        return false;
    }

private:
    Script& script_;
    void* handle_;
};

/// Backends over one Script are on one device, and share its capacity.
class ScriptedBackend final : public IBackend {
public:
    explicit ScriptedBackend(Script& script) : script_(script) {
        info_.name = "script";
        info_.memory_types = {MemoryType::Device, MemoryType::Host};
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::Custom; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override { return {}; }
    [[nodiscard]] void* GetNativeContext() const noexcept override { return &script_; }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType /*type*/) const noexcept override { return true; }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        const std::size_t bytes = detail::AlignUp(request.size, request.alignment);
        if (script_.used + bytes > script_.capacity) throw OutOfMemory("the device is full");
        void* const memory = std::aligned_alloc(request.alignment, bytes);
        script_.used += bytes;
        const auto release = [&script = script_, bytes](void* dying) {
            script.Enter("release");
            std::free(dying);
            script.used -= bytes;
        };
        return {{memory}, request.size, {memory, release}};
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override { return BorrowQueue(nullptr); }
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override { return BorrowQueue(this); }
    std::shared_ptr<IQueue> BorrowQueue(void* native) override {
        return std::make_shared<ScriptedQueue>(script_, native);
    }
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }
    void SynchronizeContext() override { script_.busy = false; }

private:
    Script& script_;
    DeviceInfo info_;
};

}  // namespace drv_gpu_lib::test
