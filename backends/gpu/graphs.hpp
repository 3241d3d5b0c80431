#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/detail/order/capture.hpp"
#include "backends/gpu/driver.hpp"
#include "src/order/graphs.hpp"

namespace drv_gpu_lib::detail {

/// The graphs of CUDA and HIP. A user object tells when one has gone.
class GpuGraphs : public IGraphCapture, public IGraphOrder {
public:
    /// `driver` outlives it.
    explicit GpuGraphs(GpuDriver& driver) noexcept : driver_(driver) {}

    std::shared_ptr<const std::atomic<bool>> WatchGraph(IQueue& queue) override {
        if (!driver_.HasUserObjects()) return GetEndlessGraph();
        const std::optional<GpuCapture> capture = driver_.FindCapture(queue.GetNative());
        // A capture that has failed gives no graph.
        if (!capture) return std::make_shared<std::atomic<bool>>(true);

        const std::lock_guard lock(mutex_);
        Entry& entry = recent_[capture->point.capture % recent_.size()];
        if (entry.gone && entry.capture == capture->point.capture) return entry.gone;
        Flag gone = std::make_shared<std::atomic<bool>>(false);
        auto data = std::make_unique<Flag>(gone);
        void* const object = driver_.CreateUserObject(data.get(), OnEnd);
        static_cast<void>(data.release());
        driver_.GiveToGraph(capture->graph, object);
        entry = {capture->point.capture, gone};
        return gone;
    }

    std::optional<CapturePoint> FindCapturePoint(IQueue& queue) override {
        std::optional<GpuCapture> capture = driver_.FindCapture(queue.GetNative());
        return capture ? std::optional(std::move(capture->point)) : std::nullopt;
    }
    std::vector<void*> ListDependencies(void* node) override {
        return driver_.ListDependencies(node);
    }
    void AddDependencies(IQueue& queue, const std::vector<void*>& nodes) override {
        driver_.AddDependencies(queue.GetNative(), nodes);
    }

private:
    using Flag = std::shared_ptr<std::atomic<bool>>;
    struct Entry {
        std::uint64_t capture = 0;
        Flag gone;
    };

    /// The driver may call this on a thread of its own, where it allows no call to itself.
    static void OnEnd(void* data) {
        const std::unique_ptr<Flag> flag(static_cast<Flag*>(data));
        (*flag)->store(true, std::memory_order_release);
        graph_has_ended = true;
    }

    GpuDriver& driver_;
    std::mutex mutex_;
    std::array<Entry, 61> recent_;
};

}  // namespace drv_gpu_lib::detail
