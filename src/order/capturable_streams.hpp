#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "DrvGPU/detail/order/timeline.hpp"

namespace drv_gpu_lib::detail {

/// The open Streams of a context that can capture a graph, and may be asked at any time. A free
/// that names no stream asks those of its own thread. Another thread's capture is no reason to keep
/// its memory. Thread-safe.
class CapturableStreams {
public:
    [[nodiscard]] const std::atomic<std::size_t>& GetCount() const noexcept { return count_; }

    /// The stream is removed before it goes.
    void Add(const TimelinePtr& stream) {
        const std::lock_guard lock(mutex_);
        streams_.push_back({stream.get(), stream});
        count_ = streams_.size();
    }

    void Remove(const Timeline& stream) noexcept {
        const std::lock_guard lock(mutex_);
        const auto is_it = [&](const Entry& entry) { return entry.stream == &stream; };
        streams_.erase(std::remove_if(streams_.begin(), streams_.end(), is_it), streams_.end());
        count_ = streams_.size();
    }

    [[nodiscard]] bool MayAnyBeCapturingOnThisThread() noexcept {
        const std::shared_lock lock(mutex_);
        return std::any_of(streams_.begin(), streams_.end(), [](const Entry& entry) {
            return entry.stream->IsOnThisThread() && entry.stream->MayBeCapturing();
        });
    }

    [[nodiscard]] std::vector<TimelinePtr> ListOnThisThread() {
        std::vector<TimelinePtr> found;
        const std::shared_lock lock(mutex_);
        for (const Entry& entry : streams_) {
            if (entry.stream->IsOnThisThread()) found.emplace_back(entry.owner);
        }
        return found;
    }

private:
    struct Entry {
        Timeline* stream;
        std::weak_ptr<Timeline> owner;
    };

    std::atomic<std::size_t> count_{0};
    std::shared_mutex mutex_;
    std::vector<Entry> streams_;
};

}  // namespace drv_gpu_lib::detail
