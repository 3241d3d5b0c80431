#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "DrvGPU/pool/heap_nodes.hpp"
#include "DrvGPU/pool/size_bins.hpp"

namespace drv_gpu_lib::detail {

/// Carves blocks from ranges of addresses, which it never touches. Segregated fit with immediate
/// coalescing: finding, taking and releasing a block each take constant time. Whole ranges can be
/// added and removed, which is how memory moves between heaps. Not thread-safe.
///
/// Sizes and addresses are multiples of kMinAlignment, and a run of joined ranges is under 1 TiB.
/// A call that throws (only std::bad_alloc) has changed nothing.
class Heap {
public:
    Node& operator[](NodeId id) noexcept { return nodes_[id]; }
    const Node& operator[](NodeId id) const noexcept { return nodes_[id]; }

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
        return FindLowest(bins, own, units, thorough ? SIZE_MAX : kCandidates);
    }

    /// Takes `bytes` at `address` out of the free block `id`, and enters them in the index.
    [[nodiscard]] NodeId Take(NodeId id, std::uintptr_t address, std::size_t bytes) {
        nodes_.Reserve();
        const NodeId taken = Carve(id, address, bytes);
        nodes_.Index(taken);
        return taken;
    }

    /// The taken block that starts at `address`, or 0.
    [[nodiscard]] NodeId Lookup(std::uintptr_t address) const noexcept {
        return nodes_.Find(address);
    }

    /// Gives a taken block back. The free block that it becomes a part of gets `note`.
    void Release(NodeId id, std::uint32_t note) noexcept {
        nodes_.Unindex(id);
        Coalesce(id, note);
    }

    /// Adds free room. It joins the ranges it touches, on the sides where that is allowed.
    void Add(const Range& range, bool join_left, bool join_right, std::uint32_t note) {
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
        Coalesce(id, note);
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

    /// The size of the free block that ends a run at `address`, or starts one there; else 0.
    [[nodiscard]] std::size_t GetFreeBefore(std::uintptr_t address) const noexcept {
        const auto edge = ends_.find(address);
        return edge == ends_.end() ? 0 : GetSizeIfFree(nodes_[edge->second].left);
    }
    [[nodiscard]] std::size_t GetFreeAfter(std::uintptr_t address) const noexcept {
        const auto edge = starts_.find(address);
        return edge == starts_.end() ? 0 : GetSizeIfFree(nodes_[edge->second].right);
    }

    /// Visits the free blocks of both zones, each zone roughly from the smallest block up.
    template <typename Visit>
    void ForEachFree(Visit visit) const {
        for (const SizeBins& bins : bins_) {
            for (unsigned bin = bins.FindFrom(0); bin != SizeBins::kCount;
                 bin = bins.FindFrom(bin + 1)) {
                for (NodeId id = bins.GetHead(bin); id != 0; id = nodes_[id].next) visit(id);
            }
        }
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
            __builtin_prefetch(&nodes_[free ? neighbour.previous : 0]);
        }
        __builtin_prefetch(&nodes_[nodes_[nodes_[id].right].right]);
    }

    /// Whether its records are too many for a core's own cache.
    [[nodiscard]] bool IsLarge() const noexcept { return nodes_.GetCapacity() > 65536; }

private:
    using EdgeMap = std::map<std::uintptr_t, NodeId>;

    /// Best fit leaves slivers, and lowest address alone needs a tree. The lowest of the few best
    /// fits packs as well as either, and keeps the top of the range free to be given back.
    static constexpr std::size_t kCandidates = 8;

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
        for (unsigned bin = bins.FindFrom(own); bin != SizeBins::kCount;
             bin = bins.FindFrom(bin + 1)) {
            for (NodeId id = bins.GetHead(bin); id != 0; id = nodes_[id].next) {
                if (nodes_[id].units < units) {
                    if (++misses == patience) break;
                    continue;
                }
                const std::uint64_t unit = nodes_[id].unit;
                best = unit < lowest ? id : best;
                lowest = unit < lowest ? unit : lowest;
                if (++fits == kCandidates) return best;
            }
        }
        return best;
    }

    [[nodiscard]] std::size_t GetSizeIfFree(NodeId id) const noexcept {
        return nodes_[id].state == BlockState::Free ? nodes_[id].Size() : 0;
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
        node.previous = 0;
        node.next = bins.GetHead(bin);
        nodes_[node.next].previous = id;
        bins.Fill(bin, id);
        free_units_ += node.units;
    }

    void Delist(NodeId id) noexcept {
        const Node& node = nodes_[id];
        nodes_[node.next].previous = node.previous;
        if (node.previous != 0) {
            nodes_[node.previous].next = node.next;
        } else {
            GetBins(node.zone).Replace(SizeBins::Of(node.units), node.next);
        }
        free_units_ -= node.units;
    }

    /// Cuts the first `bytes` off the unlisted block `id`, and returns their new node.
    NodeId SplitFront(NodeId id, std::size_t bytes) noexcept {
        const NodeId front = nodes_.Create();
        Node& rest = nodes_[id];
        nodes_[front] = rest;
        nodes_[front].units = static_cast<std::uint32_t>(bytes / kMinAlignment);
        rest.units -= nodes_[front].units;
        rest.SetAddress(rest.Address() + bytes);
        Link(rest.left, front);
        Link(front, id);
        return front;
    }

    NodeId Carve(NodeId id, std::uintptr_t address, std::size_t bytes) noexcept {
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
        nodes_[left].units += nodes_[right].units;
        Link(left, nodes_[right].right);
        nodes_.Destroy(right);
    }

    void Coalesce(NodeId id, std::uint32_t note) noexcept {
        if (const NodeId right = nodes_[id].right; nodes_[right].state == BlockState::Free) {
            Delist(right);
            Absorb(id);
        }
        if (const NodeId left = nodes_[id].left; nodes_[left].state == BlockState::Free) {
            Delist(left);
            Absorb(left);
            id = left;
        }
        nodes_[id].note = note;
        Enlist(id);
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
    std::array<SizeBins, 2> bins_{};
    EdgeMap starts_;
    EdgeMap ends_;
};

}  // namespace drv_gpu_lib::detail
