#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/core/system.hpp"

namespace drv_gpu_lib::detail {

/// Small and large blocks live at separate addresses, so that a small block which stays for long
/// does not split the room that large ones need.
enum class Zone : std::uint8_t { Small, Large };

[[nodiscard]] constexpr Zone GetZone(std::size_t bytes) noexcept {
    return bytes < kMiB ? Zone::Small : Zone::Large;
}

struct Range {
    std::uintptr_t begin = 0;
    std::size_t size = 0;
    Zone zone = Zone::Small;

    [[nodiscard]] std::uintptr_t End() const noexcept { return begin + size; }
};

enum class BlockState : std::uint8_t {
    Free,
    Raw,     ///< Handed out as a pointer.
    Buffer,  ///< Owned by a buffer object.
    Held,    ///< Freed, and not yet back in the free lists.
    Edge,    ///< Not a block: the start or the end of a run of blocks.
};

/// Names a node; 0 is none. Writes through it land on a node that nothing reads.
using NodeId = std::uint32_t;

/// The record of a block. At 32 bytes, two share a cache line, and that sets the cost of a large
/// heap. Sizes are in units of kMinAlignment.
struct Node {
    std::uint64_t unit : 48;
    BlockState state : 8;
    Zone zone : 8;
    std::uint32_t units;
    NodeId left;  ///< The neighbours by address.
    NodeId right;
    NodeId next;             ///< In a free list, a hash chain or the spare list.
    std::uint32_t previous;  ///< In a free list; for a block in use, the bytes it was padded by.
    std::uint32_t note;      ///< The heap's user keeps a word here.

    [[nodiscard]] std::uintptr_t Address() const noexcept {
        return std::uintptr_t{unit} * kMinAlignment;
    }
    [[nodiscard]] std::size_t Size() const noexcept { return std::size_t{units} * kMinAlignment; }
    [[nodiscard]] Range GetRange() const noexcept { return {Address(), Size(), zone}; }
    void SetAddress(std::uintptr_t address) noexcept {
        unit = (address / kMinAlignment) & ((std::uint64_t{1} << 48U) - 1);
    }
};
static_assert(sizeof(Node) == 32);

/// The nodes of a heap, and an index by address of those that are in use. Only Reserve allocates.
class NodeStore {
public:
    NodeStore() = default;
    NodeStore(const NodeStore&) = delete;
    NodeStore& operator=(const NodeStore&) = delete;
    ~NodeStore() = default;

    Node& operator[](NodeId id) noexcept { return nodes_[id]; }
    const Node& operator[](NodeId id) const noexcept { return nodes_[id]; }

    [[nodiscard]] std::size_t GetCapacity() const noexcept { return count_; }

    /// Makes room for the nodes that one operation of the heap can need. It moves the nodes.
    void Reserve() {
        if (spare_count_ < kMostPerOperation) Grow();
    }

    [[nodiscard]] NodeId Create() noexcept {
        const NodeId id = spare_;
        spare_ = nodes_[id].next;
        --spare_count_;
        return id;
    }
    void Destroy(NodeId id) noexcept {
        nodes_[id].next = spare_;
        spare_ = id;
        ++spare_count_;
    }

    void Index(NodeId id) noexcept {
        NodeId& head = buckets_[GetBucket(nodes_[id].Address())];
        nodes_[id].next = head;
        head = id;
    }
    void Unindex(NodeId id) noexcept {
        NodeId* link = &buckets_[GetBucket(nodes_[id].Address())];
        while (*link != id) link = &nodes_[*link].next;
        *link = nodes_[id].next;
    }
    [[nodiscard]] NodeId Find(std::uintptr_t address) const noexcept {
        NodeId id = buckets_[GetBucket(address)];
        while (id != 0 && nodes_[id].Address() != address) id = nodes_[id].next;
        return id;
    }

private:
    static constexpr std::size_t kMostPerOperation = 4;

    [[nodiscard]] std::size_t GetBucket(std::uintptr_t address) const noexcept {
        return (address / kMinAlignment * 0x9E3779B97F4A7C15U) >> shift_;
    }

    /// Both tables lie in one block, which gets huge pages once it is large: in a large heap,
    /// missing the TLB costs more than missing the cache.
    [[gnu::noinline]] void Grow() {
        const std::size_t count = std::max<std::size_t>(64, 2 * count_);
        if (count > UINT32_MAX) throw std::bad_alloc();
        const std::size_t bytes = count * (sizeof(Node) + sizeof(NodeId));
        Allocation tables;
        // The pool must not take this for a shortage of the memory that it manages.
        if (!Succeeds([&] {
                tables = AllocateHostMemory(
                    bytes < kHugePage / 2 ? bytes : AlignUp(bytes, kHugePage), 64);
            })) {
            throw std::bad_alloc();
        }
        const Node* const nodes = std::exchange(nodes_, static_cast<Node*>(tables.block.pointer));
        const NodeId* const buckets =
            std::exchange(buckets_, reinterpret_cast<NodeId*>(nodes_ + count));
        const std::size_t old_count = std::exchange(count_, count);
        memory_.swap(tables.owner);
        std::uninitialized_fill(std::uninitialized_copy_n(nodes, old_count, nodes_), nodes_ + count,
                                Node{});
        std::uninitialized_fill_n(buckets_, count, 0);
        shift_ = 64 - FloorLog2(count);
        for (std::size_t id = count - 1; id >= old_count; --id) Destroy(static_cast<NodeId>(id));
        for (std::size_t bucket = 0; bucket < old_count; ++bucket) {
            for (NodeId id = buckets[bucket]; id != 0; id = nodes[id].next) Index(id);
        }
    }

    // Until the first Grow there is only node 0, and an index with nothing in it.
    Node none_{};
    std::array<NodeId, 2> no_buckets_{};
    Node* nodes_ = &none_;
    NodeId* buckets_ = no_buckets_.data();
    unsigned shift_ = 63;
    NodeId spare_ = 0;
    std::size_t spare_count_ = 0;
    std::size_t count_ = 1;
    std::shared_ptr<void> memory_;
};

}  // namespace drv_gpu_lib::detail
