#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

// What PyTorch asks of an allocator, in no type of PyTorch's or of ours. The wheel holds the
// implementation, so only the few lines in abi/ have to be compiled for each PyTorch.
namespace drv_gpu_lib::pytorch {

/// A private pool: that of a graph, or a torch.cuda.MemPool. {0, 0} is none.
using PoolId = std::pair<unsigned long long, unsigned long long>;
/// A stack trace of PyTorch's, or null.
using Context = std::shared_ptr<void>;

struct StreamName {
    void* handle = nullptr;
    int device = 0;
    /// PyTorch never destroys its own streams. The owner of an external one may.
    bool lasting = true;
};

/// One `with use_pool` block, or 0.
using Scope = std::uint64_t;

struct Request {
    std::size_t bytes = 0;
    StreamName stream{};
    Context context{};
    /// The block is the driver's own allocation.
    bool dedicated = false;
    Scope scope = 0;
};

/// Says whether an allocation on a stream of the pool's device goes to the pool.
using Filter = std::function<bool(const StreamName&)>;

struct Count {
    std::int64_t current = 0;
    std::int64_t peak = 0;
    std::int64_t added = 0;
    std::int64_t removed = 0;

    void Change(std::int64_t by) noexcept {
        current += by;
        peak = std::max(peak, current);
        (by > 0 ? added : removed) += by > 0 ? by : -by;
    }
    void Set(std::size_t value) noexcept { Change(static_cast<std::int64_t>(value) - current); }
};

enum class Reset : std::uint8_t { Peaks, Sums };

/// Of all blocks, of the small ones and of the large ones.
using Counts = std::array<Count, 3>;

struct Statistics {
    Counts blocks{};
    Counts bytes{};
    Counts requested{};
    Counts segments{};
    Counts reserved{};
    std::int64_t syncs = 0;
    std::int64_t retries = 0;
    std::int64_t failures = 0;
    std::int64_t maps = 0;
    std::int64_t unmaps = 0;
};

struct BlockInfo {
    std::uintptr_t address = 0;
    std::size_t size = 0;
    std::size_t requested = 0;
    void* stream = nullptr;
    Context context{};
};

/// Reserved memory without gaps, and the live blocks in it by address.
struct Segment {
    int device = 0;
    std::uintptr_t address = 0;
    std::size_t size = 0;
    bool is_small = false;
    PoolId pool{};
    void* stream = nullptr;
    /// The start of the addresses that it can grow in; 0 outside private pools.
    std::uintptr_t run = 0;
    /// Counts the runs as they are made. NCCL's ranks register their segments in this order.
    int serial = 0;
    /// It is one allocation of a custom allocator.
    bool is_foreign = false;
    std::vector<BlockInfo> blocks{};
};

enum class Action : std::uint8_t { Allocate, Free, Map, Unmap, AddForeign, RemoveForeign };

using Listener = std::function<void(Action, int device, const BlockInfo&, PoolId)>;

/// A block that came or went, and its device's totals after that.
struct Change {
    void* pointer = nullptr;
    std::size_t size = 0;
    int device = 0;
    std::size_t allocated = 0;
    std::size_t reserved = 0;
};

struct PoolSettings {
    /// Gives the pool's segments, in place of our pages. The result frees one.
    std::function<std::shared_ptr<void>(std::size_t bytes, void* stream)> allocate{};
    bool no_split = false;
    bool use_on_oom = false;
};

/// Device memory. Thread-safe. Exhaustion is a std::bad_alloc. Filters, listeners and custom
/// allocators are called with no lock held.
class IDeviceAllocator {
public:
    virtual ~IDeviceAllocator() = default;

    [[nodiscard]] virtual Change Allocate(Request request) = 0;
    /// Nothing for a pointer that is not a live block.
    virtual std::optional<Change> Free(void* pointer, Context context) noexcept = 0;
    /// The block is not reused before the work that `stream` has at its free. Ignores other memory.
    virtual void RecordStream(void* pointer, const StreamName& stream) = 0;
    /// With a `pool`, only the memory of private pools that are over goes back.
    virtual void EmptyCache(PoolId pool) = 0;

    /// A fraction limits PyTorch alone. These two do not open the device.
    [[nodiscard]] virtual double GetFraction(int device) = 0;
    virtual void SetFraction(int device, double fraction) = 0;
    [[nodiscard]] virtual std::size_t GetAvailable(int device) = 0;
    virtual void OpenToPeer(int device, int peer) = 0;

    /// A pool is made at its first reference, and is over after its last.
    virtual void RetainPool(int device, PoolId pool) = 0;
    virtual void ReleasePool(int device, PoolId pool) = 0;
    [[nodiscard]] virtual int CountPoolUsers(int device, PoolId pool) = 0;
    virtual void ConfigurePool(int device, PoolId pool,
                               const std::function<void(PoolSettings&)>& change) = 0;
    /// Takes a reference too. `current` is the stream that may be about to capture.
    virtual void BeginPool(const StreamName& current, PoolId pool, Filter filter) = 0;
    virtual void EndPool(int device, PoolId pool) = 0;
    /// The live blocks of a pool, by address.
    [[nodiscard]] virtual std::vector<BlockInfo> ListPool(int device, PoolId pool) = 0;
    /// Makes such a list the pool's live blocks again, and returns those that were.
    virtual std::vector<BlockInfo> RestorePool(int device, PoolId pool,
                                               const std::vector<BlockInfo>& blocks) = 0;

    [[nodiscard]] virtual std::optional<BlockInfo> FindBlock(const void* pointer) = 0;
    [[nodiscard]] virtual std::vector<Segment> ListSegments() = 0;
    [[nodiscard]] virtual Statistics GetStatistics(int device) = 0;
    [[nodiscard]] virtual std::map<PoolId, Counts> GetPrivateReserved(int device) = 0;
    virtual void ResetStatistics(int device, Reset what) = 0;
    virtual void SetListener(Listener listener) = 0;
};

struct PinnedStatistics {
    Count blocks;
    Count bytes;
    Count reserved;
    /// How often the reserved bytes have grown and shrunk.
    std::int64_t growths = 0;
    std::int64_t releases = 0;
};

/// Pinned memory. Thread-safe.
class IPinnedAllocator {
public:
    virtual ~IPinnedAllocator() = default;

    /// `current` is asked only if a graph is being captured, or no device is open.
    [[nodiscard]] virtual void* Allocate(std::size_t bytes,
                                         const std::function<StreamName()>& current) = 0;
    virtual void Free(void* pointer) noexcept = 0;
    /// `address` may lie anywhere in a block. False for other memory.
    virtual bool RecordStream(const void* address, const StreamName& stream) = 0;
    virtual void EmptyCache() = 0;

    /// What a capture allocates or copies stays until the last graph of its pool has gone.
    virtual void BeginPool(PoolId pool, Filter filter) = 0;
    virtual void EndPool(PoolId pool) = 0;
    virtual void ReleasePool(PoolId pool) = 0;

    [[nodiscard]] virtual std::vector<BlockInfo> ListBlocks() = 0;
    [[nodiscard]] virtual PinnedStatistics GetStatistics() = 0;
    virtual void ResetStatistics(Reset what) = 0;
};

/// The process's own. They are never destroyed: PyTorch frees tensors at any point of the exit.
[[nodiscard]] IDeviceAllocator& GetDeviceAllocator();
[[nodiscard]] IPinnedAllocator& GetPinnedAllocator();

inline void ResetCount(Count& count, Reset what) noexcept {
    if (what == Reset::Peaks) {
        count.peak = count.current;
    } else {
        count.added = count.removed = 0;
    }
}

}  // namespace drv_gpu_lib::pytorch
