#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "DrvGPU/detail/order/timeline.hpp"

namespace drv_gpu_lib::detail {

/// A point on a timeline. An empty fence is always reached.
struct Fence {
    TimelinePtr timeline;
    Ticket ticket = 0;

    /// The work enqueued on `timeline` so far. The caller knows a transient handle to be alive.
    [[nodiscard]] static Fence After(TimelinePtr timeline) noexcept {
        const Ticket ticket = timeline->Now();
        if (timeline->IsTransient()) timeline->Seal();
        return {std::move(timeline), ticket};
    }

    /// The same for a call that does not name the stream.
    [[nodiscard]] static Fence Unnamed(TimelinePtr timeline) noexcept {
        if (timeline->HasSafeHandle()) return After(std::move(timeline));
        const Ticket ticket = timeline->Now();
        return {std::move(timeline), ticket};
    }

    [[nodiscard]] bool NeedsDeviceFence() const noexcept {
        return timeline && timeline->NeedsDeviceFence(ticket);
    }
    [[nodiscard]] bool Reached() const noexcept { return !timeline || timeline->Reached(ticket); }
    [[nodiscard]] bool Poll() const { return Reached() || timeline->Poll(ticket); }
    [[nodiscard]] bool Wait() const { return Reached() || timeline->Wait(ticket); }
    [[nodiscard]] bool Precede(Timeline& follower) const {
        return Reached() || timeline->Precede(ticket, follower);
    }
};

/// Fences that must all be reached. The first few need no memory from the heap.
class FenceSet {
public:
    FenceSet() = default;
    FenceSet(const FenceSet& other) = default;
    FenceSet& operator=(const FenceSet& other) = default;
    FenceSet(FenceSet&& other) noexcept { *this = std::move(other); }
    FenceSet& operator=(FenceSet&& other) noexcept {
        few_.swap(other.few_);
        many_.swap(other.many_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~FenceSet() = default;

    void Add(const Fence& fence) { Add(fence.timeline, fence.ticket); }
    /// It takes a reference to the timeline only if the set has none.
    void Add(const TimelinePtr& timeline, Ticket ticket) {
        if (!timeline || timeline->Reached(ticket)) return;
        // A second entry for a timeline does no harm, so the search need not grow with the set.
        for (Fence* known = GetData() + size_ - std::min(size_, kSearched); known != end();
             ++known) {
            if (known->timeline != timeline) continue;
            known->ticket = std::max(known->ticket, ticket);
            return;
        }
        if (many_.empty() && size_ < few_.size()) {
            few_[size_++] = {timeline, ticket};
            return;
        }
        if (many_.empty()) many_.assign(few_.begin(), few_.end());
        few_ = {};
        many_.push_back({timeline, ticket});
        ++size_;
    }
    void Add(const FenceSet& others) {
        for (const Fence& fence : others) Add(fence);
    }

    void DropReached() noexcept {
        Fence* const last = GetData() + size_;
        Fence* const kept =
            std::remove_if(GetData(), last, [](const Fence& fence) { return fence.Reached(); });
        std::fill(kept, last, Fence());
        size_ = static_cast<std::size_t>(kept - GetData());
        if (!many_.empty()) many_.resize(size_);
    }

    /// Each of these visits every fence, and says whether all gave true.
    bool Poll() const {
        return All([](const Fence& fence) { return fence.Poll(); });
    }
    bool Wait() const {
        return All([](const Fence& fence) { return fence.Wait(); });
    }
    bool Precede(Timeline& follower) const {
        return All([&](const Fence& fence) { return fence.Precede(follower); });
    }
    [[nodiscard]] bool Reached() const noexcept {
        return All([](const Fence& fence) { return fence.Reached(); });
    }

    [[nodiscard]] bool NeedsDeviceFence() const noexcept {
        return !All([](const Fence& fence) { return !fence.NeedsDeviceFence(); });
    }

    [[nodiscard]] bool IsEmpty() const noexcept { return size_ == 0; }
    // NOLINTBEGIN(readability-identifier-naming): the names that a range-based loop calls.
    [[nodiscard]] const Fence* begin() const noexcept {
        return many_.empty() ? few_.data() : many_.data();
    }
    [[nodiscard]] const Fence* end() const noexcept { return begin() + size_; }
    // NOLINTEND(readability-identifier-naming)

private:
    static constexpr std::size_t kSearched = 16;

    [[nodiscard]] Fence* GetData() noexcept { return many_.empty() ? few_.data() : many_.data(); }

    template <typename Test>
    [[nodiscard]] bool All(Test test) const {
        bool all = true;
        for (const Fence& fence : *this) all = test(fence) && all;
        return all;
    }

    std::array<Fence, 3> few_;
    std::vector<Fence> many_;  // all of them, unless it is empty
    std::size_t size_ = 0;
};

}  // namespace drv_gpu_lib::detail
