#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "DrvGPU/detail/pool/heap_nodes.hpp"
#include "DrvGPU/detail/pool/size_bins.hpp"

namespace drv_gpu_lib::detail {

/// Which of the free blocks that fit a large request gets it.
enum class Fit : std::uint8_t {
    /// The lowest of the few best, for a range that grows upwards.
    Lowest,
    /// The best, for slabs, whose addresses are whatever the driver chose.
    Best,
};

/// Carves blocks from ranges of addresses, which it never touches. Segregated fit with immediate
/// coalescing: finding, taking and releasing a block each take constant time. Whole ranges can be
/// added and removed, which is how memory moves between heaps. Not thread-safe.
///
/// Sizes and addresses are multiples of kMinAlignment, and a run of joined ranges is under 1 TiB.
/// A call that throws (only std::bad_alloc) has changed nothing.
class Heap {
public:
    explicit Heap(Fit fit = Fit::Lowest) noexcept : fit_(fit) {}

    Node& operator[](NodeId id) noexcept { return nodes_[id]; }
    const Node& operator[](NodeId id) const noexcept { return nodes_[id]; }

    [[nodiscard]] Fit GetFit() const noexcept { return fit_; }
    [[nodiscard]] std::size_t GetFreeBytes() const noexcept { return free_units_ * kMinAlignment; }

    /// A free block of at least `bytes`, or 0. Unless `thorough`, a block barely large enough can
    /// be missed when it shares a list with many that are not.
    [[nodiscard]] NodeId Find(Zone zone, std::size_t bytes, bool thorough = false) const noexcept {
        const SizeBins& bins = GetBins(zone);
        const auto units = static_cast<std::uint32_t>(bytes / kMinAlignment);
        const unsigned own = SizeBins::Of(units);
        if (zone == Zone::Small && !thorough) {
            const NodeId head = bins.GetHead(own);
            if (head != 0 && nodes_[head].units >= units) return head;
            const unsigned larger = bins.FindFrom(own + 1);
            return larger == SizeBins::kCount ? 0 : bins.GetHead(larger);
        }
        if (fit_ == Fit::Best) return FindBest(bins, own, units, thorough ? SIZE_MAX : kSearched);
        return FindLowest(bins, own, units, thorough ? SIZE_MAX : kCandidates);
    }

    /// The first free block of at least `bytes`, from the small ones up, for which `test` gives
    /// true; or 0. It gives up after `patience` others.
    template <typename Test>
    [[nodiscard]] NodeId FindIf(Zone zone, std::size_t bytes, std::size_t patience,
                                Test test) const {
        const SizeBins& bins = GetBins(zone);
        const auto units = static_cast<std::uint32_t>(bytes / kMinAlignment);
        const unsigned own = SizeBins::Of(units);
        for (unsigned bin = bins.FindFrom(own); bin != SizeBins::kCount;
             bin = bins.FindFrom(bin + 1)) {
            // Blocks that are just too small must not use up the patience for the larger lists.
            std::size_t left = patience;
            for (NodeId id = bins.GetHead(bin); id != 0 && left != 0;
                 id = nodes_[id].next, --left) {
                if (nodes_[id].units >= units && test(id)) return id;
            }
            if (bin != own) patience = left;
        }
        return 0;
    }

    /// The size of the largest free block. It looks at a bounded number of those that are nearly
    /// as large, so among very many it may be 3% short.
    [[nodiscard]] std::size_t GetLargestFree() const noexcept {
        std::size_t largest = 0;
        for (const SizeBins& bins : bins_) {
            std::size_t left = 1024;
            for (NodeId id = bins.GetHead(bins.FindLast()); id != 0 && left-- != 0;
                 id = nodes_[id].next) {
                largest = std::max(largest, nodes_[id].Size());
            }
        }
        return largest;
    }

    /// Where `bytes` go in the free block `id`, which has the room to align them. In a slab, a
    /// block that takes little of it goes to the far end, so that it does not end up between larger
    /// ones.
    [[nodiscard]] std::uintptr_t ChooseAddress(NodeId id, std::size_t bytes,
                                               std::size_t alignment) const noexcept {
        const Node& free = nodes_[id];
        if (fit_ == Fit::Best && free.zone == Zone::Large && bytes < free.Size() / 4)
            return (free.GetRange().End() - bytes) & ~(alignment - 1);
        return AlignUp(free.Address(), alignment);
    }

    /// Takes `bytes` at `address` out of the free block `id`, and enters them in the index.
    [[nodiscard]] NodeId Take(NodeId id, std::uintptr_t address, std::size_t bytes) {
        nodes_.Reserve();
        const NodeId taken = Carve(id, address, bytes);
        nodes_.Index(taken, address);
        return taken;
    }

    /// The taken block that starts at `address`, or 0.
    [[nodiscard]] NodeId Lookup(std::uintptr_t address) const noexcept {
        return nodes_.Find(address);
    }

    /// Gives a taken block back. The free block that it becomes a part of gets `ticket`.
    void Release(NodeId id, std::uint32_t ticket) noexcept {
        assert(nodes_[id].state == BlockState::Held);
        nodes_.Unindex(id);
        Coalesce(id, ticket);
    }

    /// Adds free room. It joins the ranges it touches, on the sides where that is allowed.
    /// Returns the free block that it is now part of.
    NodeId Add(const Range& range, bool join_left, bool join_right, std::uint32_t ticket) {
        nodes_.Reserve();
        const auto before = join_left ? ends_.find(range.begin) : ends_.end();
        const auto after = join_right ? starts_.find(range.End()) : starts_.end();
        EdgeMap::node_type start = PrepareEdge(range.begin);
        EdgeMap::node_type end = PrepareEdge(range.End());

        const NodeId id = nodes_.Create();
        nodes_[id].SetAddress(range.begin);
        nodes_[id].units = static_cast<std::uint32_t>(range.size / kMinAlignment);
        nodes_[id].zone = range.zone;
        Link(before != ends_.end() ? RemoveEdge(ends_, before).left
                                   : AddEdge(starts_, std::move(start)),
             id);
        Link(id, after != starts_.end() ? RemoveEdge(starts_, after).right
                                        : AddEdge(ends_, std::move(end)));
        return Coalesce(id, ticket);
    }

    /// Removes `bytes` at `address`, a part of the free block `id`, from the heap altogether.
    void Remove(NodeId id, std::uintptr_t address, std::size_t bytes) {
        nodes_.Reserve();
        EdgeMap::node_type end = PrepareEdge(address);
        EdgeMap::node_type start = PrepareEdge(address + bytes);

        const NodeId removed = Carve(id, address, bytes);
        const NodeId left = nodes_[removed].left;
        const NodeId right = nodes_[removed].right;
        nodes_.Destroy(removed);
        // NOLINTBEGIN(bugprone-branch-clone): it takes these different calls for the same.
        if (nodes_[left].state == BlockState::Edge) {
            RemoveEdge(starts_, starts_.find(address));
        } else {
            Link(left, AddEdge(ends_, std::move(end)));
        }
        if (nodes_[right].state == BlockState::Edge) {
            RemoveEdge(ends_, ends_.find(address + bytes));
        } else {
            Link(AddEdge(starts_, std::move(start)), right);
        }
        // NOLINTEND(bugprone-branch-clone)
    }

    /// The free block that ends a run at `address`, or starts one there; else 0.
    [[nodiscard]] NodeId FindFreeBefore(std::uintptr_t address) const noexcept {
        const auto edge = ends_.find(address);
        return edge == ends_.end() ? 0 : KeepIfFree(nodes_[edge->second].left);
    }
    [[nodiscard]] NodeId FindFreeAfter(std::uintptr_t address) const noexcept {
        const auto edge = starts_.find(address);
        return edge == starts_.end() ? 0 : KeepIfFree(nodes_[edge->second].right);
    }
    /// The size of that block, or 0.
    [[nodiscard]] std::size_t GetFreeBefore(std::uintptr_t address) const noexcept {
        return nodes_[FindFreeBefore(address)].Size();
    }
    [[nodiscard]] std::size_t GetFreeAfter(std::uintptr_t address) const noexcept {
        return nodes_[FindFreeAfter(address)].Size();
    }

    /// The first run that ends after `address`.
    [[nodiscard]] std::optional<Range> FindRun(std::uintptr_t address) const noexcept {
        const auto end = ends_.upper_bound(address);
        if (end == ends_.end()) return std::nullopt;
        const auto start = std::prev(starts_.lower_bound(end->first));
        return Range{start->first, end->first - start->first,
                     nodes_[nodes_[start->second].right].zone};
    }

    /// Visits the free blocks of a zone, roughly from the smallest up.
    template <typename Visit>
    void ForEachFree(Zone zone, Visit visit) const {
        GetBins(zone).ForEachFrom(0, [&](NodeId id) {
            for (; id != 0; id = nodes_[id].next) visit(id);
            return true;
        });
    }
    template <typename Visit>
    void ForEachFree(Visit visit) const {
        for (const Zone zone : {Zone::Small, Zone::Large}) ForEachFree(zone, visit);
    }

    [[nodiscard]] std::vector<NodeId> ListFree() const {
        std::vector<NodeId> ids;
        ForEachFree([&](NodeId id) { ids.push_back(id); });
        return ids;
    }

    /// Visits every block, free or not, by address.
    template <typename Visit>
    void ForEachBlock(Visit visit) const {
        for (const auto& start : starts_) {
            for (NodeId id = nodes_[start.second].right; nodes_[id].state != BlockState::Edge;
                 id = nodes_[id].right) {
                visit(nodes_[id]);
            }
        }
    }

    /// Starts loading what a Lookup would have, for the Release of a block that needs none.
    void PrefetchIndex(std::uintptr_t address) const noexcept { nodes_.PrefetchBucket(address); }

    /// Starts loading what Release will read.
    void Prefetch(NodeId id) const noexcept {
        __builtin_prefetch(&nodes_[nodes_[id].left]);
        __builtin_prefetch(&nodes_[nodes_[id].right]);
    }

    /// The next step, once those have arrived: the list entries beside the neighbours that are
    /// free.
    void PrefetchLists(NodeId id) const noexcept {
        for (const NodeId side : {nodes_[id].left, nodes_[id].right}) {
            const Node& neighbour = nodes_[side];
            const bool free = neighbour.state == BlockState::Free;
            __builtin_prefetch(&nodes_[free ? neighbour.next : 0]);
            __builtin_prefetch(&nodes_[free ? neighbour.free.previous : 0]);
        }
        __builtin_prefetch(&nodes_[nodes_[nodes_[id].right].right]);
    }

    /// Whether its records are too many for a core's own cache.
    [[nodiscard]] bool IsLarge() const noexcept { return nodes_.GetCount() > 65536; }

private:
    using EdgeMap = std::map<std::uintptr_t, NodeId>;

    /// Best fit leaves slivers, and lowest address alone needs a tree. The lowest of the few best
    /// fits packs as well as either, and keeps the top of the range free to be given back.
    static constexpr std::size_t kCandidates = 8;
    /// How far into a list the search for the best fit goes.
    static constexpr std::size_t kSearched = 16;

    [[nodiscard]] SizeBins& GetBins(Zone zone) noexcept {
        return bins_[static_cast<std::size_t>(zone)];
    }
    [[nodiscard]] const SizeBins& GetBins(Zone zone) const noexcept {
        return bins_[static_cast<std::size_t>(zone)];
    }

    [[nodiscard]] NodeId FindLowest(const SizeBins& bins, unsigned own, std::uint32_t units,
                                    std::size_t patience) const noexcept {
        NodeId best = 0;
        std::uint64_t lowest = UINT64_MAX;
        std::size_t fits = 0;
        std::size_t misses = 0;
        bins.ForEachFrom(own, [&](NodeId id) {
            do {
                const Node& node = nodes_[id];
                if (node.units >= units) {
                    const std::uintptr_t address = node.Address();
                    best = address < lowest ? id : best;
                    lowest = address < lowest ? address : lowest;
                    if (++fits == kCandidates) return false;
                } else if (++misses == patience) {
                    break;
                }
                id = node.next;
            } while (id != 0);
            return true;
        });
        return best;
    }

    [[nodiscard, gnu::noinline]] NodeId FindBest(const SizeBins& bins, unsigned own,
                                                 std::uint32_t units,
                                                 std::size_t patience) const noexcept {
        NodeId best = 0;
        std::uint32_t least = UINT32_MAX;
        bins.ForEachFrom(own, [&](NodeId id) {
            for (std::size_t left = patience; id != 0 && left != 0; id = nodes_[id].next, --left) {
                if (nodes_[id].units < units || nodes_[id].units >= least) continue;
                best = id;
                least = nodes_[id].units;
                if (least == units) break;
            }
            return best == 0;
        });
        return best;
    }

    [[nodiscard]] NodeId KeepIfFree(NodeId id) const noexcept {
        return nodes_[id].state == BlockState::Free ? id : 0;
    }

    void Link(NodeId left, NodeId right) noexcept {
        nodes_[left].right = right;
        nodes_[right].left = left;
    }

    void Enlist(NodeId id) noexcept {
        Node& node = nodes_[id];
        SizeBins& bins = GetBins(node.zone);
        const unsigned bin = SizeBins::Of(node.units);
        node.state = BlockState::Free;
        node.free.previous = 0;
        node.next = bins.GetHead(bin);
        nodes_[node.next].free.previous = id;
        bins.Fill(bin, id);
        free_units_ += node.units;
    }

    void Delist(NodeId id) noexcept {
        const Node& node = nodes_[id];
        nodes_[node.next].free.previous = node.free.previous;
        if (node.free.previous != 0) {
            nodes_[node.free.previous].next = node.next;
        } else {
            GetBins(node.zone).Replace(SizeBins::Of(node.units), node.next);
        }
        free_units_ -= node.units;
    }

    /// Cuts the first `bytes` off the unlisted block `id`, and returns their new node.
    NodeId SplitFront(NodeId id, std::size_t bytes) noexcept {
        const NodeId front = nodes_.Create();
        Node& rest = nodes_[id];
        Node& cut = nodes_[front];
        const std::uintptr_t address = rest.Address();
        // Field by field: a copy of the whole would wait for the stores that have just changed it.
        cut.SetAddress(address);
        cut.zone = rest.zone;
        cut.units = static_cast<std::uint32_t>(bytes / kMinAlignment);
        cut.free.ticket = rest.free.ticket;
        rest.units -= cut.units;
        rest.SetAddress(address + bytes);
        Link(rest.left, front);
        Link(front, id);
        return front;
    }

    NodeId Carve(NodeId id, std::uintptr_t address, std::size_t bytes) noexcept {
        assert(nodes_[id].state == BlockState::Free && address >= nodes_[id].Address());
        assert(bytes != 0 && address + bytes <= nodes_[id].GetRange().End());
        // Often a small front is cut off the first block of a list, which can then stay there.
        const auto units = static_cast<std::uint32_t>(bytes / kMinAlignment);
        if (address == nodes_[id].Address() && nodes_[id].free.previous == 0 &&
            SizeBins::Of(nodes_[id].units - units) == SizeBins::Of(nodes_[id].units)) {
            free_units_ -= units;
            const NodeId front = SplitFront(id, bytes);
            nodes_[front].state = BlockState::Held;
            return front;
        }
        Delist(id);
        if (address != nodes_[id].Address()) Enlist(SplitFront(id, address - nodes_[id].Address()));
        NodeId taken = id;
        if (nodes_[id].Size() != bytes) {
            taken = SplitFront(id, bytes);
            Enlist(id);
        }
        nodes_[taken].state = BlockState::Held;
        return taken;
    }

    /// Makes `left` take in its right neighbour. Neither is listed.
    void Absorb(NodeId left) noexcept {
        const NodeId right = nodes_[left].right;
        assert(nodes_[left].GetRange().End() == nodes_[right].Address());
        nodes_[left].units += nodes_[right].units;
        Link(left, nodes_[right].right);
        nodes_.Destroy(right);
    }

    NodeId Coalesce(NodeId id, std::uint32_t ticket) noexcept {
        if (const NodeId right = nodes_[id].right; nodes_[right].state == BlockState::Free) {
            Delist(right);
            Absorb(id);
        }
        if (const NodeId left = nodes_[id].left; nodes_[left].state == BlockState::Free) {
            Delist(left);
            Absorb(left);
            id = left;
        }
        nodes_[id].free.ticket = ticket;
        Enlist(id);
        return id;
    }

    /// Allocates a map entry ahead of the steps that must not fail.
    static EdgeMap::node_type PrepareEdge(std::uintptr_t address) {
        EdgeMap scratch{{address, 0}};
        return scratch.extract(scratch.begin());
    }

    NodeId AddEdge(EdgeMap& edges, EdgeMap::node_type entry) noexcept {
        const NodeId id = nodes_.Create();
        nodes_[id].state = BlockState::Edge;
        entry.mapped() = id;
        edges.insert(std::move(entry));
        return id;
    }

    Node RemoveEdge(EdgeMap& edges, EdgeMap::iterator entry) noexcept {
        const Node edge = nodes_[entry->second];
        nodes_.Destroy(entry->second);
        edges.erase(entry);
        return edge;
    }

    NodeStore nodes_;
    std::size_t free_units_ = 0;
    const Fit fit_;
    std::array<SizeBins, 2> bins_{};
    EdgeMap starts_;
    EdgeMap ends_;
};

}  // namespace drv_gpu_lib::detail
