#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <new>

#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/growing_table.hpp"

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
    struct WhileFree {
        NodeId previous;
        /// The low half of the ticket after which any stream may use the block.
        std::uint32_t ticket;
    };
    struct WhileLive {
        /// The bytes that the block has beyond the request.
        std::uint32_t padding;
        /// From BlockCounter::Add.
        std::uint32_t label;
    };

    struct WhileWaiting {
        NodeId next;
        /// The low half of a ticket of the whole device.
        std::uint32_t ticket;
    };

    // The address, in units. As bit fields of one word with the state, reading it right after the
    // state was written would stall the processor.
    std::uint32_t unit_low;
    std::uint16_t unit_high;
    BlockState state;
    Zone zone;
    std::uint32_t units;
    NodeId left;  ///< The neighbours by address.
    NodeId right;
    NodeId next;  ///< In the one list that the node is in.
    union {
        WhileFree free;
        WhileLive live;
        /// While it is Held: how many fences it is waiting for.
        std::uint32_t open_fences;
        /// While it is Held in an UnfencedFrees.
        WhileWaiting waiting;
    };

    [[nodiscard]] std::uintptr_t Address() const noexcept {
        return ((std::uintptr_t{unit_high} << 32U) | unit_low) * kMinAlignment;
    }
    [[nodiscard]] std::size_t Size() const noexcept { return std::size_t{units} * kMinAlignment; }
    [[nodiscard]] Range GetRange() const noexcept { return {Address(), Size(), zone}; }
    [[nodiscard]] bool IsLive() const noexcept {
        return state == BlockState::Raw || state == BlockState::Buffer;
    }
    void SetAddress(std::uintptr_t address) noexcept {
        unit_low = static_cast<std::uint32_t>(address / kMinAlignment);
        unit_high = static_cast<std::uint16_t>(address / kMinAlignment >> 32U);
    }
};
static_assert(sizeof(Node) == 32);

/// The nodes of a heap, and an index by address of those that are in use. Only Reserve allocates.
///
/// Both grow a few entries at a time, so no allocation pays for the size of the heap.
class NodeStore {
public:
    NodeStore() noexcept { buckets_ = no_buckets_.data(); }
    NodeStore(const NodeStore&) = delete;
    NodeStore& operator=(const NodeStore&) = delete;
    ~NodeStore() = default;

    Node& operator[](NodeId id) noexcept { return nodes_[id]; }
    const Node& operator[](NodeId id) const noexcept { return nodes_[id]; }

    [[nodiscard]] std::size_t GetCount() const noexcept { return count_; }

    /// Makes room for the nodes that one operation of the heap can need. It moves the nodes.
    void Reserve() {
        if (spare_count_ < kMostPerOperation) Grow();
    }

    [[nodiscard]] NodeId Create() noexcept {
        assert(spare_count_ != 0);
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

    void Index(NodeId id, std::uintptr_t address) noexcept {
        assert(nodes_[id].Address() == address);
        NodeId& head = buckets_[GetBucket(address)];
        nodes_[id].next = head;
        head = id;
    }
    void Unindex(NodeId id) noexcept {
        NodeId* link = &buckets_[GetBucket(nodes_[id].Address())];
        while (*link != id) {
            assert(*link != 0);
            link = &nodes_[*link].next;
        }
        *link = nodes_[id].next;
    }
    [[nodiscard]] NodeId Find(std::uintptr_t address) const noexcept {
        NodeId id = buckets_[GetBucket(address)];
        while (id != 0 && nodes_[id].Address() != address) id = nodes_[id].next;
        return id;
    }
    void PrefetchBucket(std::uintptr_t address) const noexcept {
        __builtin_prefetch(&buckets_[GetBucket(address)]);
    }

private:
    static constexpr std::uint32_t kMostPerOperation = 4;
    static constexpr std::uint32_t kStep = 16;
    static constexpr std::uint32_t kBucketsPerNode = 2;
    static constexpr std::uint32_t kSplitsPerStep = 256;

    [[nodiscard]] std::size_t GetBucket(std::uintptr_t address) const noexcept {
        // The golden ratio, for the address in units.
        const std::size_t bucket = (address * (0x9E3779B97F4A7C15U / kMinAlignment)) >> shift_;
        return unsplit_ == 0 ? bucket : GetBucketWhileSplitting(bucket);
    }
    [[nodiscard, gnu::cold, gnu::noinline]] std::size_t GetBucketWhileSplitting(
        std::size_t bucket) const noexcept {
        return bucket / 2 < unsplit_ ? bucket / 2 : bucket;
    }

    [[gnu::noinline]] void Grow() {
        const std::uint32_t count = (count_ / kStep * kStep) + kStep;
        if (count > capacity_) Double();
        for (NodeId id = count - 1; id >= count_; --id) {
            ::new (&nodes_[id]) Node{};
            Destroy(id);
        }
        count_ = count;
        for (std::uint32_t i = 0; i < kSplitsPerStep && unsplit_ != 0; ++i) SplitBucket();
    }

    void Double() {
        assert(unsplit_ == 0);
        if (capacity_ > UINT32_MAX / 4 / kBucketsPerNode) throw std::bad_alloc();
        const std::uint32_t capacity = std::max(kStep, 2 * capacity_);
        const std::size_t buckets = std::size_t{capacity} * kBucketsPerNode;
        nodes_ = static_cast<Node*>(node_table_.Grow(capacity * sizeof(Node)));
        if (capacity_ == 0) ::new (nodes_) Node{};
        buckets_ = static_cast<NodeId*>(bucket_table_.Grow(buckets * sizeof(NodeId)));
        if (capacity_ == 0) std::fill_n(buckets_, buckets, 0);
        shift_ = 64 - FloorLog2(buckets);
        unsplit_ = capacity_ * kBucketsPerNode;
        capacity_ = capacity;
    }

    /// From the last bucket down, so that the two halves land on places that are no longer used.
    void SplitBucket() noexcept {
        const std::size_t bucket = --unsplit_;
        NodeId id = buckets_[bucket];
        buckets_[2 * bucket] = buckets_[(2 * bucket) + 1] = 0;
        while (id != 0) {
            const NodeId next = nodes_[id].next;
            Index(id, nodes_[id].Address());
            id = next;
        }
    }

    // Until the first Grow there is only node 0, and an index with nothing in it.
    Node* nodes_ = &none_;
    NodeId* buckets_ = nullptr;
    unsigned shift_ = 63;
    std::uint32_t unsplit_ = 0;  // The buckets below this are still as before the index doubled.
    NodeId spare_ = 0;
    std::uint32_t spare_count_ = 0;
    std::uint32_t count_ = 1;
    std::uint32_t capacity_ = 0;
    Node none_{};
    std::array<NodeId, 2> no_buckets_{};
    GrowingTable node_table_;
    GrowingTable bucket_table_;
};

}  // namespace drv_gpu_lib::detail
