#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/core/event.hpp"
#include "DrvGPU/detail/core/trace.hpp"
#include "DrvGPU/detail/order/device_context.hpp"

namespace drv_gpu_lib::detail {

/// Reports a backend's copies to the trace of the newest manager that has one. A copy that the
/// device has yet to make gets its row at once, and a second one with its time. Thread-safe.
class CopyLog {
public:
    explicit CopyLog(DeviceContext& device) noexcept : device_(device) {}

    /// Copies go to `trace` while the result lives, which must not outlive the backend. The first
    /// call measures the link.
    [[nodiscard]] std::shared_ptr<void> Attach(ITrace& trace);
    [[nodiscard]] bool IsAttached() const noexcept { return trace_ != nullptr; }
    /// Reports the times of the copies that have finished.
    void Collect() noexcept { CollectFirst(kUnlimited); }

private:
    friend class TracedCopy;

    struct Running {
        ITrace* trace;
        CopyRow row;
        Event start;
        Event end;
    };

    void MeasureLink();
    /// Gives up after so many copies that are still running.
    void CollectFirst(std::size_t patience) noexcept;

    DeviceContext& device_;
    std::atomic<ITrace*> trace_{nullptr};
    std::once_flag measured_;
    /// In bytes a second; 0 if there is no link, or it could not be measured.
    std::uint64_t upload_rate_ = 0;
    std::uint64_t download_rate_ = 0;

    std::mutex mutex_;
    std::vector<ITrace*> attached_;
    std::deque<Running> running_;
};

/// Spans one call that copies, on its thread. It does nothing unless the backend's copies are being
/// traced. The call gets a row for each kind of copy that it makes, and a time if there is only
/// one.
class TracedCopy {
public:
    /// With `blocking`, the copies are complete at the end of the scope. The stream's earlier work
    /// is then waited for first, so that it does not count as theirs.
    TracedCopy(IBackend* backend, Timeline* stream, bool blocking) {
        CopyLog* const log =
            backend != nullptr ? DeviceContext::Of(*backend).FindCopyLog() : nullptr;
        if (log != nullptr) Begin(*log, *stream, blocking);
    }
    TracedCopy(const TracedCopy&) = delete;
    TracedCopy& operator=(const TracedCopy&) = delete;
    ~TracedCopy() {
        if (trace_ != nullptr) End();
    }

    /// These add to the thread's innermost scope, if there is one.
    static void Add(CopyKind kind, std::size_t bytes) noexcept;
    static void Add(Route route, const Region& dst, const Region& src, std::size_t bytes) noexcept;
    /// What an end is. A copy may take a plain pointer for pageable without asking the driver, so
    /// within a scope this asks.
    [[nodiscard]] static CopySpace Examine(const Region& end) noexcept;

private:
    void Begin(CopyLog& log, Timeline& stream, bool blocking);
    void End() noexcept;

    ITrace* trace_ = nullptr;
    CopyLog* log_ = nullptr;
    Timeline* stream_ = nullptr;
    TracedCopy* outer_ = nullptr;
    int exceptions_ = 0;
    bool blocking_ = false;
    std::chrono::steady_clock::time_point since_;
    Event start_;
    std::vector<CopyRow> rows_;
};

}  // namespace drv_gpu_lib::detail
