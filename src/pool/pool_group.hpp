#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "src/pool/residence.hpp"

namespace drv_gpu_lib::detail {

using Budgets = std::array<std::unique_ptr<Budget>, kMemoryTypes.size()>;
using PoolOptions = std::array<TypePoolOptions, kMemoryTypes.size()>;

/// A pool of each type: the manager's own, or those of one MemoryPool. As with lanes, a group lives
/// as long as its manager's pools, and serves a later MemoryPool once it is empty, so a pointer to
/// one is always safe.
class PoolGroup : public PoolFront {
public:
    enum class State : std::uint8_t {
        Open,
        Closed,  ///< Its MemoryPool has gone, and some of its memory has not.
        Vacant,
    };

    PoolGroup(PoolHome& home, const PoolOptions& options, const Budgets& budgets, bool is_private)
        : home_(home),
          gate_(is_private ? std::make_shared<PoolGate>() : nullptr),
          pools_(MakePools({home, *this, is_private ? &tally_ : nullptr, gate_.get()}, options,
                           budgets)),
          residence_((*this)[MemoryType::Device], (*this)[MemoryType::Shared]) {
        UpdateFront();
    }

    [[nodiscard]] TypePool& operator[](MemoryType type) noexcept { return *pools_[IndexOf(type)]; }
    [[nodiscard]] const auto& GetAll() noexcept { return pools_; }
    [[nodiscard]] Residence& GetResidence() noexcept { return residence_; }
    [[nodiscard]] PoolTally& GetTally() noexcept { return tally_; }
    /// Only that of a MemoryPool has one.
    [[nodiscard]] PoolGate& GetGate() noexcept { return *gate_; }
    [[nodiscard]] std::atomic<State>& GetState() noexcept { return state_; }

    /// Since the last ResetMisses.
    [[nodiscard]] std::size_t CountMisses(MemoryType type) noexcept {
        return (*this)[type].GetMisses() - misses_at_reset_[IndexOf(type)];
    }
    void ResetMisses() noexcept {
        for (const MemoryType type : kMemoryTypes)
            misses_at_reset_[IndexOf(type)] = (*this)[type].GetMisses();
    }

    /// Sends every request to the slow path while that has something to check.
    void UpdateFront() noexcept {
        // Another thread may be doing the same, for an earlier state.
        for (bool suspended = IsSuspended();; suspended = !suspended) {
            carving_limit = home_.is_checking || suspended ? 0 : ChunkSource::kLargestRun - kGiB;
            if (suspended == IsSuspended()) return;
        }
    }

    /// As TypePool::Release. The host memory that waits for the next Suspend counts as Shared.
    std::size_t Release(MemoryType type, std::size_t wanted) {
        if (wanted != 0 && state_ == State::Closed) residence_.Dissolve();
        if (type == MemoryType::Device) return residence_.ReleaseDevice(wanted);
        const std::size_t released = (*this)[type].Release(wanted);
        return released +
               (type == MemoryType::Shared && released < wanted ? residence_.ReleaseSpare() : 0);
    }

    [[nodiscard]] IdleMemory MeasureIdle(MemoryType type, bool largest_too) {
        IdleMemory idle = (*this)[type].MeasureIdle(largest_too);
        if (type == MemoryType::Shared) {
            const std::size_t spare = residence_.GetSpareBytes();
            idle.Add({spare, 0, spare});
        }
        return idle;
    }

    /// Gives idle memory back until no more than `keep` bytes of the type are left.
    std::size_t ReleaseAbove(MemoryType type, std::size_t keep) {
        return Release(type, keep == 0 ? kUnlimited : MeasureIdle(type, false).GetExcess(keep));
    }

    /// `tried` is a lane that does not have it, or null.
    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order, const Lane* tried) {
        FreeResult result = FreeResult::Unknown;
        for (const std::unique_ptr<TypePool>& pool : pools_) {
            if (result == FreeResult::Unknown) result = pool->Free(pointer, order, tried);
        }
        return result;
    }

    [[nodiscard]] std::optional<TimelinePtr> FindStream(const void* pointer) {
        for (const std::unique_ptr<TypePool>& pool : pools_) {
            if (std::optional<TimelinePtr> stream = pool->FindStream(pointer)) return stream;
        }
        return std::nullopt;
    }

    [[nodiscard]] bool IsLive(const void* pointer) { return FindStream(pointer).has_value(); }

    /// For memory that no later allocation will come for.
    void FenceIfAnyWaits() {
        const auto waits = [](const auto& pool) { return pool->MeasureUnfenced().all != 0; };
        if (std::any_of(pools_.begin(), pools_.end(), waits)) home_.device.FenceDevice();
    }
    [[nodiscard]] bool IsSuspended() noexcept { return (*this)[MemoryType::Device].IsSuspended(); }
    [[nodiscard]] bool IsEmpty() noexcept {
        return !IsSuspended() && arenas == 0 &&
               std::all_of(pools_.begin(), pools_.end(),
                           [](const auto& pool) { return pool->IsEmpty(); });
    }

private:
    using Pools = std::array<std::unique_ptr<TypePool>, kMemoryTypes.size()>;

    [[nodiscard]] Pools MakePools(const TypePool::Owner& owner, const PoolOptions& options,
                                  const Budgets& budgets) {
        Pools pools;
        for (std::size_t i = 0; i < pools.size(); ++i) {
            pools[i] = std::make_unique<TypePool>(owner, kMemoryTypes[i], options[i], lanes[i],
                                                  *budgets[i]);
        }
        return pools;
    }

    PoolHome& home_;
    std::atomic<State> state_{State::Open};
    PoolTally tally_;
    std::array<std::atomic<std::size_t>, kMemoryTypes.size()> misses_at_reset_{};
    std::shared_ptr<PoolGate> gate_;
    Pools pools_;
    Residence residence_;
};

[[nodiscard]] inline PoolGroup& ToGroup(PoolFront& front) noexcept {
    return static_cast<PoolGroup&>(front);
}

}  // namespace drv_gpu_lib::detail
