#include "src/order/deferred.hpp"

#include <chrono>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "src/order/shared_context.hpp"
#include "src/system/in_callback.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// A poll that fails is tried again as a wait. If that fails too, the device runs nothing more.
bool IsOver(const FenceSet& fences, bool wait) noexcept {
    bool over = true;
    if (!Succeeds([&] { over = wait ? fences.Wait() : fences.Poll(); })) {
        Succeeds([&] { over = fences.Wait(); });
    }
    return over;
}

thread_local unsigned releases_of_this_thread = 0;
std::atomic<std::size_t> entries_in_process{0};

}  // namespace

class DeferredReleases::Releasing {
public:
    explicit Releasing(DeferredReleases& list) noexcept : list_(list) {
        ++list_.releasing_;
        ++releases_of_this_thread;
    }
    Releasing(const Releasing&) = delete;
    Releasing& operator=(const Releasing&) = delete;
    ~Releasing() {
        --releases_of_this_thread;
        --list_.releasing_;
    }

private:
    DeferredReleases& list_;
};

void DeferredReleases::ReleaseAfter(FenceSet fences, std::shared_ptr<void> object) noexcept {
    if (!object || IsProcessHalted() || IsOver(fences, /*wait=*/false)) return;
    const bool listed = Succeeds([&] {
        auto entry = std::make_shared<Entry>();
        const std::lock_guard lock(mutex_);
        entries_.emplace(++last_serial_, entry);
        *entry = {context_.shared_from_this(), std::move(fences), std::move(object)};
        UpdateCounts();
    });
    if (!listed) IsOver(fences, /*wait=*/true);
}

void DeferredReleases::KeepForGraph(const GraphHolds::Graph& graph, std::shared_ptr<void> object) {
    if (graphs_.Add(graph, std::move(object))) SweepGraphs();
}

void DeferredReleases::ReleaseFinished() noexcept {
    if (IsProcessHalted() || this_thread.stream_holds != 0) return;
    SweepGraphs();
    Sweep(/*wait=*/false);
}

void DeferredReleases::ReleaseAll() noexcept {
    if (IsProcessHalted() || this_thread.stream_holds != 0) return;
    SweepGraphs();
    Sweep(/*wait=*/true);
    // A release may run the application's deleter, which may be waiting for this very thread.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (Backoff backoff; releasing_ > releases_of_this_thread; backoff.Pause()) {
        if (std::chrono::steady_clock::now() > deadline) return;
    }
}

std::size_t DeferredReleases::CountInProcess() noexcept {
    return entries_in_process;
}

/// It needs the mutex.
void DeferredReleases::UpdateCounts() noexcept {
    entries_in_process += entries_.size() - count_.exchange(entries_.size());
}

void DeferredReleases::SweepGraphs() noexcept {
    if (graphs_.IsEmpty()) return;
    const Releasing releasing(*this);
    static_cast<void>(graphs_.TakeEnded());
}

template <typename Visit>
void DeferredReleases::ForEachEntry(std::uint64_t after, Visit visit) noexcept {
    std::unique_lock lock(mutex_);
    const std::uint64_t newest = last_serial_;
    for (auto next = entries_.upper_bound(after);
         next != entries_.end() && next->first <= newest;) {
        auto [serial, entry] = std::pair<std::uint64_t, std::shared_ptr<Entry>>(*next);
        lock.unlock();
        visit(serial, *entry);
        entry.reset();
        lock.lock();
        next = entries_.upper_bound(serial);
    }
}

void DeferredReleases::Sweep(bool wait) noexcept {
    if (count_ == 0) return;
    if (InCallback::IsIn(this)) {
        ++sweeps_inside_;
        if (!wait) return;
        bool all_over = true;
        ForEachEntry(awaited_inside_, [&](std::uint64_t serial, const Entry& entry) {
            all_over = IsOver(entry.fences, /*wait=*/true) && all_over;
            if (all_over) awaited_inside_ = serial;
        });
        return;
    }
    const InCallback sweeping(this);
    for (bool again = true; again; wait = false) {
        const std::uint64_t asked = sweeps_inside_;
        ForEachEntry(0, [&](std::uint64_t serial, Entry& entry) {
            if (!IsOver(entry.fences, wait)) return;
            const Releasing releasing(*this);
            std::unique_lock lock(mutex_);
            const std::shared_ptr<void> object = std::move(entry.object);
            entries_.erase(serial);
            UpdateCounts();
            lock.unlock();
        });
        again = sweeps_inside_ != asked;
    }
}

}  // namespace drv_gpu_lib::detail
