#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "python/torch/interface.hpp"

namespace drv_gpu_lib::pytorch {

/// The managers and streams behind PyTorch's numbers and handles. Thread-safe.
class Devices {
public:
    using Open = std::function<MemoryManager&(int device)>;

    struct Lane {
        MemoryManager& memory;
        StreamRef stream;
        detail::TimelinePtr timeline;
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

    /// A lasting stream is borrowed for good. That is the fast path, lets other streams take its
    /// holes, and shows us its captures.
    [[nodiscard]] Lane Find(const StreamName& name) {
        detail::RequireRunningProcess();
        std::atomic<const Borrowed*>& recent =
            recent_[reinterpret_cast<std::uintptr_t>(name.handle) % recent_.size()];
        const Borrowed* known = recent.load(std::memory_order_acquire);
        if (known == nullptr || known->name != std::pair(name.device, name.handle)) {
            known = Borrow(name);
            if (known != nullptr) recent.store(known, std::memory_order_release);
        }
        MemoryManager& memory = known != nullptr ? known->memory : Get(name.device);
        const StreamRef stream =
            known != nullptr ? known->stream : StreamRef::FromNativeOrLegacy(name.handle);
        const detail::TimelinePtr* const timeline = stream.Peek();
        return {memory, stream,
                timeline != nullptr ? *timeline : stream.Resolve(memory.GetBackend())};
    }

    /// For a stream of an unknown device: each that it may be. 0 is a stream of every device.
    [[nodiscard]] std::vector<detail::TimelinePtr> FindAll(StreamName name) {
        std::vector<detail::TimelinePtr> found;
        for (const auto& entry : ListOpen()) {
            name.device = entry.first;
            // A device refuses the streams of the others.
            detail::Succeeds([&] { found.push_back(Find(name).timeline); });
        }
        if (found.empty()) throw InvalidArgument("the stream is of no device that has tensors");
        return found;
    }

private:
    using Key = std::pair<int, void*>;
    struct Borrowed {
        Key name;
        MemoryManager& memory;
        Stream stream;
    };

    /// Null for a stream that does not last.
    const Borrowed* Borrow(const StreamName& name) {
        const Key key(name.device, name.handle);
        const std::lock_guard lock(mutex_);
        if (const auto known = streams_.find(key); known != streams_.end()) return &known->second;
        if (!name.lasting) return nullptr;
        MemoryManager& memory = GetLocked(name.device);
        StreamOptions lasting;
        lasting.handle_outlives = true;
        Borrowed borrowed{key, memory, Stream::Borrow(memory.GetBackend(), name.handle, lasting)};
        return &streams_.emplace(key, std::move(borrowed)).first->second;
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
