#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/detail/order/fence.hpp"
#include "DrvGPU/detail/order/handle_slots.hpp"

namespace drv_gpu_lib::detail {

/// The timelines that PyTorch and CuPy allocate on. A stream is known to have gone when its handle
/// names another, or its thread has ended. Thread-safe.
class LibraryStreams {
public:
    /// `open` makes a timeline, with a lock held.
    template <typename Open>
    [[nodiscard]] TimelinePtr Find(Library library, void* native, const StreamIdentity& identity,
                                   Open open) {
        const std::lock_guard lock(mutex_);
        Entry& entry = entries_[{library, GetName(native, identity)}];
        // During a capture the driver gives no id.
        if (identity.reliable &&
            std::exchange(entry.id, identity.key).value_or(identity.key) != identity.key &&
            entry.timeline) {
            entry.timeline->Close();
            Forget(std::exchange(entry.timeline, nullptr));
        }
        if (entry.timeline) return entry.timeline;
        entry.timeline = open();
        if (identity.per_thread) {
            thread_local std::vector<std::shared_ptr<void>> closers;
            closers.emplace_back(nullptr, [weak = std::weak_ptr(entry.timeline)](void* /*none*/) {
                if (const TimelinePtr ended = weak.lock()) ended->Close();
            });
            ForgetEndedThreads();
        }
        return entry.timeline;
    }

    /// Each stream that has gone takes up a lane until the device fence.
    [[nodiscard]] bool HaveTooManyGone() {
        const std::lock_guard lock(mutex_);
        return gone_.size() > kMostGone && !gone_.back().Reached();
    }

private:
    static constexpr std::size_t kMostGone = 256;

    struct Entry {
        TimelinePtr timeline;
        std::optional<std::uint64_t> id;
    };

    void Forget(const TimelinePtr& timeline) {
        const auto is_over = [](const Fence& fence) { return fence.Reached(); };
        gone_.erase(std::remove_if(gone_.begin(), gone_.end(), is_over), gone_.end());
        gone_.push_back({timeline, timeline->Now()});
    }

    void ForgetEndedThreads() {
        for (auto next = entries_.begin(); next != entries_.end();) {
            const auto entry = next++;
            if (!entry->second.timeline || !entry->second.timeline->IsClosed()) continue;
            Forget(entry->second.timeline);
            entries_.erase(entry);
        }
    }

    std::mutex mutex_;
    std::map<std::pair<Library, std::uint64_t>, Entry> entries_;
    std::vector<Fence> gone_;
};

}  // namespace drv_gpu_lib::detail
