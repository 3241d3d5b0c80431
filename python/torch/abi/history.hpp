#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "python/torch/abi/convert.hpp"

namespace drv_gpu_lib::pytorch {

/// What torch.cuda.memory._record_memory_history keeps, and the trackers that hear of it too.
class History {
public:
    using Entry = caching::TraceEntry;
    using When = caching::RecordContext;

    struct Settings {
        bool enabled = false;
        caching::CreateContextFn gather = nullptr;
        std::size_t most = 1;
        When when = When::NEVER;
        std::vector<Entry::Action> skipped{};
    };

    /// This thread's notes for its entries.
    struct Notes {
        std::vector<std::string> compile_contexts;
        std::string metadata;
    };
    [[nodiscard]] static Notes& GetNotes() {
        thread_local Notes notes;
        return notes;
    }

    void Configure(Settings settings, bool clear) {
        const std::lock_guard lock(mutex_);
        settings_ = std::move(settings);
        gather_ = settings_.enabled ? settings_.gather : nullptr;
        when_ = settings_.when;
        enabled_ = settings_.enabled;
        if (settings_.enabled && !clear) return;
        traces_.clear();
        annotations_.clear();
    }
    void AddTracker(caching::AllocatorTraceTracker tracker) {
        const std::lock_guard lock(mutex_);
        auto more = std::make_shared<Trackers>(*trackers_);
        more->push_back(std::move(tracker));
        trackers_ = std::move(more);
    }
    [[nodiscard]] bool IsEnabled() const noexcept { return enabled_; }

    /// It may take the GIL, so the caller holds no lock.
    [[nodiscard]] Context Gather(When level) const {
        const caching::CreateContextFn gather = gather_;
        return gather != nullptr && when_ >= level ? gather() : nullptr;
    }

    void Hear(Action action, int device, const BlockInfo& block, PoolId pool) {
        constexpr std::array kByAction{Entry::ALLOC,         Entry::FREE_REQUESTED,
                                       Entry::SEGMENT_MAP,   Entry::SEGMENT_UNMAP,
                                       Entry::SEGMENT_ALLOC, Entry::SEGMENT_FREE};
        Add(kByAction.at(static_cast<std::size_t>(action)), device, block, pool);
        if (action == Action::Free) Add(Entry::FREE_COMPLETED, device, block, pool);
    }

    /// `metadata` stands in for the thread's.
    void Add(Entry::Action action, int device, const BlockInfo& block, PoolId pool = {},
             const std::string* metadata = nullptr) {
        std::unique_lock lock(mutex_);
        if (!settings_.enabled && trackers_->empty()) return;
        const Notes& notes = GetNotes();
        const Entry entry(action, static_cast<c10::DeviceIndex>(device), block.address,
                          block.requested, block.stream, pool, c10::getApproximateTime(),
                          settings_.when >= When::ALLOC ? ToContext(block.context) : nullptr,
                          notes.compile_contexts.empty() ? "N/A" : notes.compile_contexts.back(),
                          metadata != nullptr ? *metadata : notes.metadata);
        if (std::count(settings_.skipped.begin(), settings_.skipped.end(), action) == 0)
            Append(traces_[device], entry);
        const std::shared_ptr<const Trackers> trackers = trackers_;
        lock.unlock();
        for (const caching::AllocatorTraceTracker& tracker : *trackers) tracker(entry);
    }

    void Annotate(c10::DeviceIndex device,
                  const std::vector<std::pair<std::string, std::string>>& metadata) {
        c10::CachingDeviceAllocator::AnnotationEntry entry(device, 0);
        for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
        const std::lock_guard lock(mutex_);
        Append(annotations_, std::move(entry));
    }

    void CopyTo(caching::SnapshotInfo& snapshot) {
        const std::lock_guard lock(mutex_);
        for (const auto& [device, entries] : traces_) {
            snapshot.device_traces.at(static_cast<std::size_t>(device))
                .assign(entries.begin(), entries.end());
        }
        snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    }

private:
    using Trackers = std::vector<caching::AllocatorTraceTracker>;

    template <typename Item>
    void Append(std::deque<Item>& items, Item item) const {
        using std::chrono::microseconds;
        if (!settings_.enabled) return;
        const auto now = std::chrono::system_clock::now().time_since_epoch();
        item.time_.t_ = std::chrono::duration_cast<microseconds>(now).count();
        items.push_back(std::move(item));
        while (items.size() > settings_.most) items.pop_front();
    }

    std::atomic<bool> enabled_{false};
    std::atomic<caching::CreateContextFn> gather_{nullptr};
    std::atomic<When> when_{When::NEVER};

    std::mutex mutex_;
    Settings settings_;
    std::shared_ptr<const Trackers> trackers_ = std::make_shared<Trackers>();
    std::map<int, std::deque<Entry>> traces_;
    std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
};

}  // namespace drv_gpu_lib::pytorch
