#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "DrvGPU/detail/storage/storage.hpp"

namespace drv_gpu_lib::detail {

/// Where a buffer has been used besides the stream that it was allocated on. Thread-safe.
class StreamUses {
public:
    /// What a storage and its graphs share. The last of them releases the memory.
    struct GraphHold {
        explicit GraphHold(Storage::LateRelease late) noexcept : release(std::move(late)) {}
        GraphHold(const GraphHold&) = delete;
        GraphHold& operator=(const GraphHold&) = delete;
        ~GraphHold() {
            if (!IsProcessHalted()) release(std::move(fences));
        }

        Storage::LateRelease release;
        FenceSet fences;
    };

    void Add(const TimelinePtr& stream);
    [[nodiscard]] std::vector<TimelinePtr> GetStreams();
    /// For the storage's end, when no other thread has it.
    [[nodiscard]] const std::vector<TimelinePtr>& PeekStreams() const noexcept { return streams_; }

    /// The stream that has taken the place of the first one, or null.
    [[nodiscard]] TimelinePtr GetOwn();
    /// `stream` has been made to wait for the own one so far. The streams of `covered` are dropped.
    void SetOwn(const TimelinePtr& stream, const std::vector<TimelinePtr>& covered);

    /// As the two of Storage.
    void FollowCopies(Timeline& stream, const CopiedRange& range);
    void NoteCopy(const Timeline& stream, const CopiedRange& range, const Event& done);
    /// The running copies that would race with one of `range`.
    [[nodiscard]] std::vector<Event> ListCopies(const CopiedRange& range);

    [[nodiscard]] std::shared_ptr<GraphHold> GetGraphHold(
        const std::function<Storage::LateRelease()>& make_release);
    [[nodiscard]] bool IsHeldByGraph();
    /// Null if no graph took the memory. For the storage's end.
    [[nodiscard]] GraphHold* PeekGraphHold() const noexcept { return graph_hold_.get(); }

private:
    struct Copy {
        std::uint64_t stream;
        CopiedRange range;
        Event done;
    };

    /// Forgets the copies that `picks` and that are complete, and gives the others that it picks.
    template <typename Picks>
    std::vector<Copy> PollCopies(Picks picks);

    std::mutex mutex_;
    std::vector<TimelinePtr> streams_;
    TimelinePtr own_;
    std::vector<Copy> copies_;  // oldest first
    std::size_t next_poll_ = 32;
    std::shared_ptr<GraphHold> graph_hold_;
};

}  // namespace drv_gpu_lib::detail
