#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "DrvGPU/detail/order/fence.hpp"
#include "src/order/graphs.hpp"

namespace drv_gpu_lib::detail {

class SharedContext;

/// Objects that are kept until the device is done with them. Thread-safe. Releasing one runs its
/// destructor, so callers hold no lock. If a destructor that a sweep runs calls back, the releases
/// that it asks for are made after it.
class DeferredReleases {
public:
    /// Each object keeps `context`, which this is a part of.
    explicit DeferredReleases(SharedContext& context) noexcept : context_(context) {}

    /// Lets go of `object` once `fences` are reached: now if they are, else in a later call below.
    /// If they cannot be polled, the device has failed and it goes at once.
    void ReleaseAfter(FenceSet fences, std::shared_ptr<void> object) noexcept;
    /// Keeps `object` until a call below finds that `graph` has gone. The driver tells us that on
    /// a thread that may not call it.
    void KeepForGraph(const GraphHolds::Graph& graph, std::shared_ptr<void> object);

    /// Lets go of whatever is ready.
    void ReleaseFinished() noexcept;
    /// Waits for all fences that an event can cover, and for the releases of other threads.
    void ReleaseAll() noexcept;

    /// How many objects are waiting for fences.
    [[nodiscard]] const std::atomic<std::size_t>& GetCount() const noexcept { return count_; }
    [[nodiscard]] static std::size_t CountInProcess() noexcept;

private:
    struct Entry {
        std::shared_ptr<SharedContext> context;
        FenceSet fences;
        std::shared_ptr<void> object;
    };
    class Releasing;

    void UpdateCounts() noexcept;
    void Sweep(bool wait) noexcept;
    /// Calls `visit(serial, entry)`, without the mutex, for those that are listed now and are newer
    /// than `after`.
    template <typename Visit>
    void ForEachEntry(std::uint64_t after, Visit visit) noexcept;
    void SweepGraphs() noexcept;

    SharedContext& context_;
    std::mutex mutex_;
    /// By age. An entry stays here while it is polled, so that every thread can wait for it.
    std::map<std::uint64_t, std::shared_ptr<Entry>> entries_;
    std::uint64_t last_serial_ = 0;
    /// How many sweeps were asked for inside another, and up to which entry they have waited.
    std::atomic<std::uint64_t> sweeps_inside_{0};
    std::atomic<std::uint64_t> awaited_inside_{0};
    std::atomic<std::size_t> count_{0};
    std::atomic<unsigned> releasing_{0};  // threads that have taken something out, to destroy it
    GraphHolds graphs_;
};

}  // namespace drv_gpu_lib::detail
