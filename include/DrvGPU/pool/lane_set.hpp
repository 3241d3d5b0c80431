#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/pool/lane.hpp"

namespace drv_gpu_lib::detail {

/// The lanes of a pool, and which stream has which. A lane lives as long as the pool and is reused
/// when its stream has gone, so a pointer to one is always safe to try.
class LaneSet {
public:
    LaneSet(const PoolContext& context, std::size_t granule) noexcept
        : context_(context), granule_(granule) {}

    /// The lane that `stream` probably has, or null. Needs no lock.
    [[nodiscard]] Lane* Guess(const Timeline& stream) const noexcept {
        return guesses_[stream.GetSerial() % kGuesses].load(std::memory_order_acquire);
    }

    /// The first lane for which `test` gives true, or null. Needs no lock.
    template <typename Test>
    Lane* FindIf(Test test) const {
        Lane* lane = first_.load(std::memory_order_acquire);
        while (lane != nullptr && !test(*lane)) lane = lane->next.load(std::memory_order_acquire);
        return lane;
    }

    template <typename Visit>
    void ForEach(Visit visit) const {
        FindIf([&](Lane& lane) {
            visit(lane);
            return false;
        });
    }

    /// Needs the pool's mutex.
    [[nodiscard]] Lane& Acquire(const TimelinePtr& stream) {
        Lane* lane = FindIf([&](const Lane& known) { return known.GetStream() == stream; });
        if (lane == nullptr) {
            lane = FindIf([](Lane& known) { return TryUnbind(known, /*bare_too=*/true); });
            if (lane == nullptr) lane = &Append();
            const std::lock_guard lock(lane->account.lock);
            lane->Rebind(stream);
        }
        guesses_[stream->GetSerial() % kGuesses].store(lane, std::memory_order_release);
        return *lane;
    }

    /// Lets go of a stream that is gone and whose work is done, and says whether the lane is now
    /// without one. Nobody tells us when a bare handle goes, so `bare_too` counts a lane with no
    /// live block as given up. Needs the pool's mutex.
    static bool TryUnbind(Lane& lane, bool bare_too) {
        const TimelinePtr stream = lane.GetStream();
        if (!stream) return true;
        if (stream->IsClosed()) {
            if (!stream->Poll(stream->Now())) return false;
        } else if (!bare_too || !stream->IsBare() || !stream->IsSettled()) {
            return false;
        }
        const std::lock_guard lock(lane.account.lock);
        if (stream->IsBare() && (lane.account.live_count != 0 || !lane.GetFence().Reached())) {
            return false;
        }
        lane.Rebind(nullptr);
        return true;
    }

private:
    static constexpr std::size_t kGuesses = 64;

    Lane& Append() {
        lanes_.reserve(lanes_.size() + 1);
        auto lane = std::make_unique<Lane>(context_, granule_);
        context_.ledger.Register(lane->account);
        (lanes_.empty() ? first_ : lanes_.back()->next)
            .store(lane.get(), std::memory_order_release);
        lanes_.push_back(std::move(lane));
        return *lanes_.back();
    }

    std::array<std::atomic<Lane*>, kGuesses> guesses_{};
    std::atomic<Lane*> first_{nullptr};
    const PoolContext& context_;
    std::size_t granule_;
    std::vector<std::unique_ptr<Lane>> lanes_;
};

}  // namespace drv_gpu_lib::detail
