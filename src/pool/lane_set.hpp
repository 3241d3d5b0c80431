#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "src/pool/pool_types.hpp"

namespace drv_gpu_lib::detail {

/// The lanes of a pool: which stream has which, and which has an address. A lane lives as long as
/// the pool and is reused when its stream has gone, so a pointer to one is always safe to try.
/// Thread-safe.
class LaneSet {
public:
    LaneSet(const PoolContext& context, LaneTable& by_slot, std::size_t granule) noexcept
        : context_(context), granule_(granule), by_slot_(by_slot) {}

    [[nodiscard]] std::size_t GetCount() const noexcept { return count_.load(); }
    /// By age, counting round. There must be one.
    [[nodiscard]] Lane& operator[](std::size_t index) const noexcept {
        return *by_age_.Get(index % GetCount());
    }

    template <typename Visit>
    void ForEach(Visit visit) const {
        for (std::size_t i = 0; i < GetCount(); ++i) visit(*by_age_.Get(i));
    }

    /// The lane of `stream` that this thread takes `bytes` from.
    [[nodiscard]] LanePin Pin(const TimelinePtr& stream, std::size_t bytes);

    /// The lane that was last given `address`, or null.
    [[nodiscard]] Lane* FindOwner(std::uintptr_t address) const;
    void SetOwner(const Range& range, Lane* lane);

private:
    const PoolContext& context_;
    const std::size_t granule_;
    LaneTable& by_slot_;
    AtomicArray<Lane*> by_age_;
    std::atomic<std::size_t> count_{0};
    std::atomic<std::size_t> next_to_unbind_{0};

    std::mutex mutex_;  // for writing the two tables
    std::vector<std::unique_ptr<Lane>> lanes_;

    alignas(64) mutable SpinLock owners_lock_;
    std::map<std::uintptr_t, Lane*> owners_;  // each up to the next entry
};

}  // namespace drv_gpu_lib::detail
