#include "DrvGPU/core/deferred.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/process.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct Held {
    FenceSet fences;
    std::shared_ptr<const std::atomic<bool>> flag;
    std::shared_ptr<void> object;
};

class HeldList {
public:
    void Add(std::list<Held>& entries) noexcept {
        if (entries.empty()) return;
        const std::lock_guard lock(mutex_);
        entries_.splice(entries_.end(), entries);
        count_ = entries_.size();
    }

    /// Removes the entries that `wanted` picks, so that they can be examined with no lock held.
    template <typename Predicate>
    std::list<Held> Take(Predicate wanted) noexcept {
        std::list<Held> taken;
        if (IsProcessHalted() || count_ == 0) return taken;
        const std::lock_guard lock(mutex_);
        for (auto entry = entries_.begin(); entry != entries_.end();) {
            const auto current = entry++;
            if (wanted(*current)) taken.splice(taken.end(), entries_, current);
        }
        count_ = entries_.size();
        return taken;
    }

    [[nodiscard]] std::size_t GetCount() const noexcept { return count_; }

private:
    std::mutex mutex_;
    std::list<Held> entries_;
    std::atomic<std::size_t> count_{0};
};

// Never destroyed: what it holds at exit must not reach a driver that is already gone.
HeldList& GetHeldList() {
    static auto* const list = new HeldList;
    return *list;
}

/// A poll that fails is tried again as a wait. If that fails too, the device runs nothing more.
bool IsOver(const FenceSet& fences, bool wait) noexcept {
    bool over = true;
    if (!Succeeds([&] { over = wait ? fences.Wait() : fences.Poll(); })) {
        Succeeds([&] { over = fences.Wait(); });
    }
    return over;
}

}  // namespace

void ReleaseAfter(FenceSet fences, std::shared_ptr<void> held) noexcept {
    if (!held || IsProcessHalted() || IsOver(fences, /*wait=*/false)) return;
    std::list<Held> entry;
    if (!Succeeds([&] { entry.emplace_back(); })) {
        IsOver(fences, /*wait=*/true);
        return;
    }
    entry.back() = {std::move(fences), nullptr, std::move(held)};
    GetHeldList().Add(entry);
}

void ReleaseWhenSet(std::shared_ptr<const std::atomic<bool>> flag, std::shared_ptr<void> held) {
    std::list<Held> entry;
    entry.push_back({{}, std::move(flag), std::move(held)});
    GetHeldList().Add(entry);
}

void ReleaseFinished() noexcept {
    std::list<Held> entries = GetHeldList().Take(
        [](const Held& held) { return !held.flag || held.flag->load(std::memory_order_acquire); });
    entries.remove_if([](const Held& held) { return IsOver(held.fences, /*wait=*/false); });
    GetHeldList().Add(entries);
}

std::size_t CountHeld() noexcept {
    return GetHeldList().GetCount();
}

void ReleaseDomain(const void* domain) noexcept {
    std::list<Held> entries = GetHeldList().Take([&](const Held& held) {
        const std::vector<Fence>& fences = held.fences.GetFences();
        return std::any_of(fences.begin(), fences.end(), [&](const Fence& fence) {
            return fence.timeline->GetDomain() == domain;
        });
    });
    entries.remove_if([](const Held& held) { return IsOver(held.fences, /*wait=*/true); });
    GetHeldList().Add(entries);
}

}  // namespace drv_gpu_lib::detail
