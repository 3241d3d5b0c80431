#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "DrvGPU/detail/order/capture.hpp"

namespace drv_gpu_lib::detail {

/// The flags of IGraphCapture::WatchGraph, for a driver whose graphs can own user objects.
class GraphWatches {
public:
    using Flag = std::shared_ptr<std::atomic<bool>>;

    /// For a capture that has failed, and so gives no graph.
    [[nodiscard]] static Flag MakeEnded() { return std::make_shared<std::atomic<bool>>(true); }

    /// The flag of a capture. For a new one, `create(data, on_end)` makes a user object, and
    /// `hand_over(object)` moves it into the graph, or releases it and throws.
    template <typename Create, typename HandOver>
    [[nodiscard]] Flag Watch(std::uint64_t capture, Create create, HandOver hand_over) {
        const std::lock_guard lock(mutex_);
        Entry& entry = recent_[capture % recent_.size()];
        if (entry.gone && entry.capture == capture) return entry.gone;
        Flag gone = std::make_shared<std::atomic<bool>>(false);
        auto data = std::make_unique<Flag>(gone);
        const auto object = create(data.get(), OnEnd);
        static_cast<void>(data.release());
        hand_over(object);
        entry = {capture, gone};
        return gone;
    }

private:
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

    std::mutex mutex_;
    std::array<Entry, 61> recent_;
};

}  // namespace drv_gpu_lib::detail
