#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "python/torch/interface.hpp"

namespace drv_gpu_lib::pytorch {

/// The managers and streams behind PyTorch's numbers and handles. Thread-safe.
class Devices {
public:
    using Open = std::function<MemoryManager&(int device)>;

    /// What one call allocates on.
    struct Target {
        MemoryManager& memory;
        const Stream* lasting;
        std::optional<Stream> external;

        [[nodiscard]] StreamRef GetStream() const noexcept {
            return external ? *external : *lasting;
        }
    };

    /// `open` is called at a device's first use, with a lock held.
    explicit Devices(Open open) : open_(std::move(open)) {}

    [[nodiscard]] MemoryManager& Get(int device) {
        detail::RequireRunningProcess();
        const std::lock_guard lock(mutex_);
        return GetLocked(device);
    }

    [[nodiscard]] std::map<int, MemoryManager*> ListOpen() {
        detail::RequireRunningProcess();
        const std::lock_guard lock(mutex_);
        return managers_;
    }

    /// See Note [Streams that keep their frees].
    [[nodiscard]] Target FindForAllocation(const StreamName& name) {
        if (const Borrowed* const known = Find(name)) return {known->memory, &known->keeping, {}};
        MemoryManager& memory = Get(name.device);
        return {memory, nullptr,
                detail::BorrowLibraryStream(memory.GetBackend(), detail::Library::PyTorch,
                                            name.handle, /*lasting=*/false)};
    }

    /// The same stream, with tickets that its own events reach.
    [[nodiscard]] StreamRef FindForEvents(const StreamName& name) {
        const Borrowed* const known = Find(name);
        return known != nullptr ? known->plain : StreamRef::FromNativeOrLegacy(name.handle);
    }
    [[nodiscard]] detail::TimelinePtr FindTimeline(const StreamName& name) {
        const StreamRef stream = FindForEvents(name);
        const detail::TimelinePtr* const timeline = stream.Peek();
        return timeline != nullptr ? *timeline : stream.Resolve(Get(name.device).GetBackend());
    }

private:
    using Key = std::pair<int, void*>;
    struct Borrowed {
        Key name;
        MemoryManager& memory;
        Stream plain;
        Stream keeping;
    };

    /// A lasting stream is borrowed for good, which is the fast path and shows us its captures.
    /// Null for any other.
    const Borrowed* Find(const StreamName& name) {
        detail::RequireRunningProcess();
        const Key key(name.device, name.handle);
        std::atomic<const Borrowed*>& recent =
            recent_[reinterpret_cast<std::uintptr_t>(name.handle) % recent_.size()];
        const Borrowed* const last = recent.load(std::memory_order_acquire);
        if (last != nullptr && last->name == key) return last;

        const std::lock_guard lock(mutex_);
        auto known = streams_.find(key);
        if (known == streams_.end()) {
            if (!name.lasting) return nullptr;
            MemoryManager& memory = GetLocked(name.device);
            IBackend& backend = memory.GetBackend();
            StreamOptions lasting;
            lasting.handle_outlives = true;
            Borrowed borrowed{key, memory, Stream::Borrow(backend, name.handle, lasting),
                              detail::BorrowLibraryStream(backend, detail::Library::PyTorch,
                                                          name.handle, /*lasting=*/true)};
            known = streams_.emplace(key, std::move(borrowed)).first;
        }
        recent.store(&known->second, std::memory_order_release);
        return &known->second;
    }

    MemoryManager& GetLocked(int device) {
        const auto known = managers_.find(device);
        if (known != managers_.end()) return *known->second;
        return *managers_.emplace(device, &open_(device)).first->second;
    }

    Open open_;
    std::mutex mutex_;
    std::map<int, MemoryManager*> managers_;
    std::map<Key, Borrowed> streams_;
    /// Entries of `streams_` by their handles modulo a prime, to be found with no lock.
    std::array<std::atomic<const Borrowed*>, 127> recent_{};
};

/// The streams that a block is used on, besides its own.
class RecordedStreams {
public:
    void Add(detail::TimelinePtr stream) {
        if (!first_) {
            first_ = std::move(stream);
        } else if (stream != first_ && std::count(others_.begin(), others_.end(), stream) == 0) {
            others_.push_back(std::move(stream));
        }
    }
    [[nodiscard]] bool IsEmpty() const noexcept { return !first_; }

    /// Each gets an event now, so that the block does not wait for later work too.
    [[nodiscard]] detail::FenceSet Seal() const {
        detail::FenceSet fences;
        const auto seal = [&](const detail::TimelinePtr& stream) {
            fences.Add(stream, stream->Now());
            stream->Seal();
        };
        if (first_) seal(first_);
        std::for_each(others_.begin(), others_.end(), seal);
        return fences;
    }

private:
    detail::TimelinePtr first_;  // Most blocks have no other, and so need no malloc.
    std::vector<detail::TimelinePtr> others_;
};

}  // namespace drv_gpu_lib::pytorch
