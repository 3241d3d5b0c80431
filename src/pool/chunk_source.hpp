#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "src/pool/chunks.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

/// The driver memory behind a CarvingPool. With virtual memory, chunks of pages are mapped side by
/// side in large reservations, so the pool grows in place and a hole's pages can go back. Without
/// it, each chunk is a slab of its own. Not thread-safe.
class ChunkSource {
public:
    /// Where to grow: a range of a reservation, or with `begin` 0, a new slab.
    using Plan = Range;
    /// Says whether the unused addresses that start at one may be taken. Empty for all.
    using Vacancies = std::function<bool(std::uintptr_t)>;

    /// Keeps a run of blocks within what a Heap can describe.
    static constexpr std::size_t kLargestRun = 512 * kGiB;

    ChunkSource(const PoolContext& context, std::size_t granule)
        : context_(context), granule_(granule), virtual_(context.virtual_memory) {}

    [[nodiscard]] bool HasSlabs() const noexcept { return virtual_ == nullptr; }
    /// The smallest hole between two live blocks that can hold a whole chunk.
    [[nodiscard]] std::size_t GetLeastChunk() const noexcept {
        return HasSlabs() ? kUnlimited : virtual_->GetPageSize();
    }

    /// With slabs, a large block gets an allocation of its own: one small neighbour that stays
    /// would otherwise keep all of it from going back. But blocks of all sizes have to share slabs
    /// for the pool to be tight, so one that trades them takes that risk while it is affordable.
    [[nodiscard]] bool IsTooLargeToCarve(std::size_t bytes) const noexcept {
        return HasSlabs() && bytes >= std::min(32 * kMiB, GetSlabLimit()) &&
               !(context_.trades_slabs && IsFarFromLimit(bytes));
    }

    /// The size of a new slab for a block of `bytes`, if there is room. Small blocks share one, so
    /// that a run of them does not call the driver for each.
    [[nodiscard]] std::size_t GetSlabSize(Zone zone, std::size_t bytes) const noexcept {
        const std::size_t reserved = context_.reserved.Get();
        const std::size_t share = reserved / (context_.trades_slabs ? 32 : 4);
        const std::size_t step = zone == Zone::Small ? std::min(reserved / 16, 16 * kMiB)
                                                     : std::clamp(share, 4 * kMiB, 64 * kMiB);
        const std::size_t unit = std::max(std::min(2 * kMiB, FloorPowerOfTwo(GetSlabLimit())),
                                          FloorPowerOfTwo(bytes) / kSlabSizesPerDoubling);
        return AlignUp(std::max(bytes, std::min(step, GetSlabLimit())), unit);
    }

    /// The slabs for large blocks that are one free block of `heap` each, and smaller than `bytes`.
    /// They come roughly from the smallest up.
    [[nodiscard]] std::vector<Range> ListEmptySlabs(const Heap& heap, std::size_t bytes) const {
        std::vector<Range> slabs;
        heap.ForEachFree(Zone::Large, [&](NodeId id) {
            const Range range = heap[id].GetRange();
            const auto slab = chunks_.find(range.begin);
            if (slab != chunks_.end() && slab->second.allocation.size == range.size &&
                range.size < bytes)
                slabs.push_back(range);
        });
        return slabs;
    }

    /// Blocks may not span this address: different allocations can lie side by side.
    [[nodiscard]] bool IsBoundary(std::uintptr_t address) const noexcept {
        return virtual_ != nullptr ? reservations_.count(address) != 0
                                   : chunks_.count(address) != 0;
    }

    /// The least growth that gives `heap` a free block of `bytes`; unless `exact`, somewhat more,
    /// so that a run of small requests does not call the driver for each.
    /// Of `heap` it asks only GetFreeBefore and GetFreeAfter.
    template <typename Holes>
    [[nodiscard]] std::optional<Plan> MakePlan(const Holes& heap, Zone zone, std::size_t bytes,
                                               bool exact, const Vacancies& allowed = {}) const {
        const std::size_t reserved = context_.reserved.Get();
        const std::size_t room = context_.budget.GetRoom();
        if (virtual_ == nullptr) {
            const std::size_t slab = GetSlabSize(zone, bytes);
            return Plan{0, exact || slab > room ? AlignUp(bytes, granule_) : slab, zone};
        }
        const std::size_t page = virtual_->GetPageSize();
        const std::size_t step = exact ? 0
                                       : std::min({reserved / (zone == Zone::Small ? 512 : 128),
                                                   GetChunkLimit(context_, page), room});
        std::optional<Plan> best;
        std::size_t least = kUnlimited;
        for (const auto& [begin, size] : GetVacancies(zone)) {
            const std::size_t before = IsBoundary(begin) ? 0 : heap.GetFreeBefore(begin);
            const std::size_t after =
                IsBoundary(begin + size) ? 0 : heap.GetFreeAfter(begin + size);
            if (before + size + after < bytes || (allowed && !allowed(begin))) continue;
            const std::size_t missing = std::min(
                size, AlignUp(std::max<std::size_t>(bytes - std::min(bytes, before), 1), page));
            if (missing >= least) continue;
            least = missing;
            best = Plan{begin, std::min(size, std::max(missing, step / page * page)), zone};
        }
        return best;
    }

    /// Makes two of the longest run of unused addresses, if each half has room for `bytes`, and
    /// gives the start of the second.
    [[nodiscard]] std::optional<std::uintptr_t> SplitLargestVacancy(Zone zone, std::size_t bytes) {
        auto& all = GetVacancies(zone);
        const auto largest =
            std::max_element(all.begin(), all.end(),
                             [](const auto& a, const auto& b) { return a.second < b.second; });
        if (largest == all.end()) return std::nullopt;
        const std::size_t page = virtual_->GetPageSize();
        const std::size_t half = largest->second / 2 / page * page;
        if (half < bytes) return std::nullopt;
        all.emplace(largest->first + half, largest->second - half);
        largest->second = half;
        return largest->first + half;
    }

    /// Reserves more addresses, for when MakePlan finds none, and returns the first. A process has
    /// addresses for only some hundreds of whole devices, so a pool of which there may be many says
    /// what it `holds`, and gets addresses in proportion.
    std::uintptr_t Extend(Zone zone, std::size_t bytes, std::optional<std::size_t> holds) {
        const std::size_t page = virtual_->GetPageSize();
        const std::size_t least = AlignUp(bytes, page);
        if (least - std::min(least, context_.reserved.Get()) > context_.budget.GetRoom()) {
            throw OverBudget();
        }
        // Twice the memory: holes that have given their pages back still take up addresses.
        const std::size_t memory = context_.GetBackend().GetDeviceInfo().total_memory;
        std::size_t size = std::min(zone == Zone::Small ? memory / 4 : 2 * memory, kLargestRun);
        if (holds) size = std::min(size, std::max(kGiB, 64 * std::max(*holds, least)));
        if (AreAddressesLimited()) size = std::min(size, context_.reserved.Get() / 8);
        for (Allocation reservation;; size /= 4) {
            size = std::max(AlignUp(size, page), least);
            try {
                reservation = context_.ReserveAddresses(*virtual_, size);
            } catch (const OutOfMemory&) {
                if (size == least) throw;
                continue;
            }
            const std::uintptr_t begin = ToAddress(reservation);
            std::map<std::uintptr_t, std::size_t> vacancy{{begin, size}};
            reservations_.emplace(begin, std::move(reservation));
            GetVacancies(zone).merge(vacancy);
            return begin;
        }
    }

    /// Gets the memory of a plan from the driver, all or nothing.
    [[nodiscard]] Range Grow(const Plan& plan) {
        ChunkMap fresh =
            virtual_ != nullptr ? CommitChunks(context_, *virtual_, plan) : AllocateSlab(plan.size);
        const Range range{fresh.begin()->first, plan.size, plan.zone};
        if (virtual_ != nullptr) {
            auto vacancy = GetVacancies(plan.zone).extract(plan.begin);
            vacancy.key() += plan.size;
            vacancy.mapped() -= plan.size;
            if (vacancy.mapped() != 0) GetVacancies(plan.zone).insert(std::move(vacancy));
        }
        ++growths_;
        for (auto& entry : fresh) {
            entry.second.charge.Confirm();
            entry.second.growth = growths_;
            entry.second.zone = plan.zone;
        }
        chunks_.merge(fresh);
        return range;
    }
    [[nodiscard]] std::size_t CountGrowths() const noexcept { return growths_; }

    [[nodiscard]] bool IsEmpty() const noexcept { return chunks_.empty(); }
    void ForEachChunk(const ChunkVisitor& visit) {
        for (auto& entry : chunks_) visit(entry.second);
    }

    /// Takes the whole chunks out of the holes of `heap` until `wanted` bytes have gone, gives them
    /// back to the driver with `lock` let go, since that can stall, and returns their bytes. The
    /// chunks of the first `kept_growths` stay.
    std::size_t Release(Heap& heap, std::unique_lock<std::mutex>& lock, std::size_t wanted,
                        std::optional<Zone> only = std::nullopt, std::size_t kept_growths = 0) {
        ChunkMap leaving;
        std::vector<Range> ranges;
        std::size_t released = 0;
        const std::vector<NodeId> holes = wanted == 0 ? std::vector<NodeId>() : heap.ListFree();
        ranges.reserve(holes.size());
        Succeeds([&] {  // With no host memory for the bookkeeping, less is released.
            for (auto hole = holes.begin(); hole != holes.end() && released < wanted; ++hole) {
                if (only && heap[*hole].zone != *only) continue;
                const Range range =
                    FindChunks(heap[*hole].GetRange(), wanted - released, kept_growths);
                if (range.size == 0) continue;
                heap.Remove(*hole, range.begin, range.size);
                Detach(range, leaving);
                ranges.push_back(range);
                released += range.size;
            }
        });
        lock.unlock();
        leaving.clear();
        lock.lock();
        // Addresses that cannot be noted are never used again, which costs no memory.
        for (const Range& range : ranges) Succeeds([&] { Vacate(range); });
        return released;
    }

private:
    /// The whole chunks in a free range, from its end down, until they make up `wanted` bytes.
    [[nodiscard]] Range FindChunks(const Range& free, std::size_t wanted,
                                   std::size_t kept_growths) const noexcept {
        Range found{0, 0, free.zone};
        for (auto chunk = chunks_.lower_bound(free.End());
             chunk != chunks_.begin() && found.size < wanted;) {
            --chunk;
            if (chunk->first < free.begin) break;
            if (chunk->first + chunk->second.allocation.size > free.End()) continue;
            if (chunk->second.growth <= kept_growths) {
                if (found.size != 0) break;
                continue;
            }
            found.begin = chunk->first;
            found.size += chunk->second.allocation.size;
        }
        return found;
    }

    /// Moves the chunks of a range from FindChunks to `leaving`.
    void Detach(const Range& range, ChunkMap& leaving) noexcept {
        for (auto chunk = chunks_.find(range.begin);
             chunk != chunks_.end() && chunk->first < range.End();) {
            chunk->second.charge.MarkLeaving();
            leaving.insert(chunks_.extract(chunk++));
        }
    }

    /// Lets addresses whose pages have gone be used again.
    void Vacate(Range range) {
        if (virtual_ == nullptr) return;
        auto& vacancies = GetVacancies(range.zone);
        auto entry = vacancies.emplace(range.begin, range.size).first;
        const auto join_next = [&](auto first) {
            const auto second = std::next(first);
            if (second == vacancies.end() || first->first + first->second != second->first ||
                IsBoundary(second->first)) {
                return;
            }
            first->second += second->second;
            vacancies.erase(second);
        };
        join_next(entry);
        if (entry != vacancies.begin()) join_next(std::prev(entry));

        const auto reservation = std::prev(reservations_.upper_bound(range.begin));
        const auto first = vacancies.find(reservation->first);
        if (first == vacancies.end() || first->second != reservation->second.size ||
            !AreAddressesLimited()) {
            return;
        }
        vacancies.erase(first);
        reservations_.erase(reservation);
    }

    [[nodiscard]] static std::uintptr_t ToAddress(const Allocation& allocation) noexcept {
        return reinterpret_cast<std::uintptr_t>(allocation.block.pointer);
    }
    [[nodiscard]] std::map<std::uintptr_t, std::size_t>& GetVacancies(Zone zone) noexcept {
        return vacancies_[static_cast<std::size_t>(zone)];
    }
    [[nodiscard]] const std::map<std::uintptr_t, std::size_t>& GetVacancies(
        Zone zone) const noexcept {
        return vacancies_[static_cast<std::size_t>(zone)];
    }

    /// One block that stays keeps its whole slab, so a slab is a small share of the limit.
    [[nodiscard]] std::size_t GetSlabLimit() const noexcept {
        return std::max(context_.budget.GetLimit() / 32, 64 * kKiB);
    }

    /// Holes in slabs cannot go back, and may come to a third of them, so near the limit they would
    /// make requests fail. So only the first eighth of the limit is in such slabs.
    [[nodiscard]] bool IsFarFromLimit(std::size_t bytes) const noexcept {
        return context_.budget.GetReserved().Get() + bytes <= context_.budget.GetLimit() / 8;
    }

    [[nodiscard]] ChunkMap AllocateSlab(std::size_t bytes) {
        Chunk slab{context_.Claim(bytes), context_.AllocateFromDriver(bytes, 0, granule_)};
        ChunkMap fresh;
        const std::uintptr_t begin = ToAddress(slab.allocation);
        fresh.emplace(begin, std::move(slab));
        return fresh;
    }

    const PoolContext& context_;
    std::size_t granule_;
    IVirtualMemory* virtual_;
    std::map<std::uintptr_t, Allocation> reservations_;
    std::array<std::map<std::uintptr_t, std::size_t>, 2> vacancies_;
    std::size_t growths_ = 0;
    ChunkMap chunks_;  // after reservations_, so that the pages go before their addresses
};

}  // namespace drv_gpu_lib::detail
