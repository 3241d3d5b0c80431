#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "DrvGPU/pool/type_pool.hpp"

namespace drv_gpu_lib::detail {

/// The pools of all memory types of one device, and their common counters.
class PoolSet {
public:
    using Options = std::array<TypePoolOptions, kMemoryTypes.size()>;

    PoolSet(IBackend& backend, const Options& options)
        : backend_(backend), device_(backend, MemoryType::Device, options[0], ledger_, reserved_) {
        pools_[0] = &device_;
        for (std::size_t i = 1; i < pools_.size(); ++i) {
            others_[i - 1] = std::make_unique<TypePool>(backend, kMemoryTypes[i], options[i],
                                                        ledger_, reserved_);
            pools_[i] = others_[i - 1].get();
        }
    }

    [[nodiscard]] TypePool& operator[](MemoryType type) noexcept { return *pools_[IndexOf(type)]; }
    [[nodiscard]] const std::array<TypePool*, kMemoryTypes.size()>& GetAll() noexcept {
        return pools_;
    }
    [[nodiscard]] UsageLedger& GetLedger() noexcept { return ledger_; }
    [[nodiscard]] Gauge& GetReserved() noexcept { return reserved_; }

    /// The common allocation: raw Device memory that the stream's lane has. Else null.
    [[nodiscard]] void* AllocateQuickly(const Timeline& stream, std::size_t size) {
        Lane* const lane = device_.GetLanes().Guess(stream);
        if (lane == nullptr || size - 1 >= ChunkSource::kLargestRun || stream.IsCapturing()) {
            return nullptr;
        }
        return lane->Allocate(stream, {size});
    }

    /// The common free: see Lane::FreeInOrder.
    [[nodiscard]] bool FreeQuickly(const void* pointer, const Timeline* stream) noexcept {
        Lane* const lane = stream != nullptr ? device_.GetLanes().Guess(*stream)
                                             : GetHint(pointer).load(std::memory_order_acquire);
        return lane != nullptr && lane->FreeInOrder(pointer, stream);
    }

    /// Allocates, and if the pool is out of room tries each remedy in turn, the cheapest first.
    /// Throws OutOfMemory when none helps.
    [[nodiscard]] PoolBlock Allocate(MemoryType type, const TimelinePtr& stream,
                                     PoolRequest request) {
        TypePool& pool = (*this)[type];
        Attempts attempts{pool, stream, request};
        if (attempts.Try()) return attempts.block;
        request.pressed = true;
        // Other threads may take the room that this one makes, or be making room themselves.
        for (unsigned round = 0; round < kMostRounds; ++round) {
            const Activity before = GetActivity(type);
            if (Relieve(attempts)) return attempts.block;
            const Activity after = GetActivity(type);
            const bool quiet = before.IsSameAs(after) && !pool.GetBudget().IsReleasing();
            const bool full =
                SaturatingAdd(std::min(before.usage.live_bytes, after.usage.live_bytes),
                              request.size) > pool.GetBudget().GetLimit();
            if (quiet || full) break;
            std::this_thread::yield();
        }
        throw OutOfMemory(attempts.reason);
    }

    [[nodiscard]] FreeResult Free(const void* pointer, const FreeOrder& order) {
        FreeResult result = FreeResult::Unknown;
        const auto holds = [&](Lane& lane) {
            result = lane.Free(pointer, order);
            return result != FreeResult::Unknown;
        };
        Lane* const hinted = GetHint(pointer).load(std::memory_order_acquire);
        if (hinted != nullptr && holds(*hinted)) return result;
        for (TypePool* const pool : pools_) {
            if (Lane* const lane = pool->GetLanes().FindIf(holds)) {
                if (hinted != nullptr) hint_mask_.store(kHints - 1, std::memory_order_relaxed);
                GetHint(pointer).store(lane, std::memory_order_release);
                return result;
            }
            result = pool->GetCache().Free(pointer, order);
            if (result != FreeResult::Unknown) return result;
        }
        return result;
    }

private:
    static constexpr unsigned kMostRounds = 64;
    static constexpr std::size_t kHints = 4096;

    struct Attempts {
        TypePool& pool;
        const TimelinePtr& stream;
        const PoolRequest& request;
        PoolBlock block{};
        std::string reason{};
        bool driver_refused = false;

        bool Try(bool whole = false) {
            try {
                block =
                    whole ? pool.AllocateWhole(stream, request) : pool.Allocate(stream, request);
                return true;
            } catch (const OutOfMemory& error) {
                driver_refused = dynamic_cast<const OverBudget*>(&error) == nullptr;
                reason = error.what();
                return false;
            }
        }
    };

    struct Activity {
        Usage usage;
        std::size_t releases = 0;

        [[nodiscard]] bool IsSameAs(const Activity& other) const noexcept {
            return usage.total_count == other.usage.total_count &&
                   usage.live_count == other.usage.live_count && releases == other.releases;
        }
    };

    [[nodiscard]] Activity GetActivity(MemoryType type) noexcept {
        return {ledger_.Settle().by_type[IndexOf(type)],
                (*this)[type].GetBudget().GetReleaseCount()};
    }

    bool Relieve(Attempts& attempts) {
        TypePool& pool = attempts.pool;
        if (attempts.Try()) return true;  // now willing to wait on the device for a busy block
        for (const bool wait : {false, true}) {
            pool.Reclaim(wait);
            if (attempts.Try()) return true;
        }
        const std::size_t needed = AlignUp(attempts.request.size, 2 * kMiB);
        const std::size_t room = attempts.driver_refused ? 0 : pool.GetBudget().GetRoom();
        for (const std::size_t wanted : {needed - std::min(needed - 1, room), kUnlimited}) {
            pool.Reclaim(/*wait=*/true);
            pool.Release(wanted);
            if (attempts.Try()) return true;
        }
        pool.Reclaim(/*wait=*/true);
        pool.Release(kUnlimited);
        if (attempts.driver_refused) {  // The other types may hold the same physical memory.
            for (TypePool* const other : pools_) {
                other->Reclaim(/*wait=*/true);
                other->Release(kUnlimited);
            }
            AwaitUnpooledFrees(backend_);
            if (attempts.Try()) return true;
        }
        return pool.Carves(attempts.request.flags) && attempts.Try(/*whole=*/true);
    }

    /// The lane that last freed a block near `pointer`. Until two lanes have, there is one hint for
    /// all addresses, which stays in the cache.
    [[nodiscard]] std::atomic<Lane*>& GetHint(const void* pointer) noexcept {
        const std::uintptr_t window = reinterpret_cast<std::uintptr_t>(pointer) / kMiB;
        return hints_[window & hint_mask_.load(std::memory_order_relaxed)];
    }

    IBackend& backend_;
    UsageLedger ledger_;
    Gauge reserved_;
    TypePool device_;  // by value, to spare the common calls a load
    std::array<std::unique_ptr<TypePool>, kMemoryTypes.size() - 1> others_;
    std::array<TypePool*, kMemoryTypes.size()> pools_{};
    alignas(64) std::atomic<std::size_t> hint_mask_{0};
    std::array<std::atomic<Lane*>, kHints> hints_{};
};

}  // namespace drv_gpu_lib::detail
