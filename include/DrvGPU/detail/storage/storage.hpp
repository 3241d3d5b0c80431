#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/event.hpp"
#include "DrvGPU/detail/order/device_context.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {

class HandOver;
class StreamUses;
struct StorageParts;

/// The bytes of a buffer that a copy reads or writes.
struct CopiedRange {
    std::size_t begin = 0;
    std::size_t end = 0;
    bool written = false;
};

/// How many ranges of the process have no memory behind them, since their pool is suspended.
DRVGPU_API extern std::atomic<std::size_t> suspended_ranges;

/// The memory behind one of the library's buffers. Subclasses know where it came from, and give it
/// back there.
///
/// Most buffers stay on their own stream and on one side, and need no more than the fields here.
/// Uses on other streams, graphs and hand-overs are kept in parts that are made at first need.
///
/// A buffer for which no stream was named is *exposed* once its pointer is taken: work on any
/// stream may then use it, so its Wait and its release go by the device fence.
///
/// Note [Slices]
/// A slice has streams of its own, and holds a reference to its whole. It adds each of its streams,
/// marks and copies to the whole's, so the whole's waits and release cover every slice; but it asks
/// the whole only for copies of its own bytes.
class DRVGPU_API Storage {
public:
    /// Gives memory back after some fences. It does not throw.
    using LateRelease = std::function<void(FenceSet)>;

    Storage(const Storage&) = delete;
    Storage& operator=(const Storage&) = delete;

    [[nodiscard]] virtual DeviceContext& GetDevice() const noexcept = 0;
    /// Whether the memory is a driver's allocation, and not a part of one that a pool manages.
    [[nodiscard]] virtual bool IsDriverAllocation() const = 0;

    [[nodiscard]] IBackend& GetBackend() const noexcept { return GetDevice().GetBackend(); }
    [[nodiscard]] const Block& GetBlock() const noexcept { return block_; }
    [[nodiscard]] std::size_t GetSize() const noexcept { return size_; }
    [[nodiscard]] MemoryType GetType() const noexcept { return static_cast<MemoryType>(type_); }
    [[nodiscard]] unsigned GetFlags() const noexcept { return flags_; }
    [[nodiscard]] bool IsMapped() const noexcept;
    /// Null unless this is a slice.
    [[nodiscard]] Storage* FindWhole() const noexcept;

    /// Whether it is a bare cl_mem, which the driver keeps for as long as queued work needs it.
    [[nodiscard]] bool IsOpaque() const noexcept {
        return block_.handle != nullptr && block_.handle == block_.pointer;
    }

    /// How a copy reaches the memory on the side that has it now, so copies need no hand-over.
    [[nodiscard]] Region GetRegion() const noexcept;

    /// The address, for work on the buffer's own stream; on any stream, if none was named.
    [[nodiscard]] void* TakePointer() {
        taken_.store(Taken::Pointer, std::memory_order_relaxed);
        if (block_.mapping != nullptr || parts_.load(std::memory_order_relaxed) != nullptr ||
            suspended_ranges.load(std::memory_order_relaxed) != 0) {
            FinishTaking();
        }
        return block_.pointer;
    }
    /// The address for work on `stream`, as by Use. If that names no stream, as by TakePointer too.
    [[nodiscard]] void* TakePointer(StreamRef stream);
    /// The cl_mem or null, for work on `queue`.
    [[nodiscard]] void* TakeHandle(StreamRef queue);
    /// The host's address while it is mapped, and else null.
    [[nodiscard]] void* TakeMappedPointer();

    /// The buffer's own stream; the default one, once that has gone.
    [[nodiscard]] TimelinePtr GetOwnStream();
    /// The stream that it was allocated on, if it has had no other, and no slice; else null.
    [[nodiscard]] Timeline* FindOnlyStream() const noexcept {
        return parts_.load(std::memory_order_acquire) == nullptr ? GetFirstStream().get() : nullptr;
    }
    /// Makes `stream` wait for the buffer's own, and adds it to those that the buffer is used on.
    void Use(const TimelinePtr& stream);
    /// For streams that we do not know: the release follows the device fence, but Wait does not.
    void ReleaseAfterDevice();
    /// Throws InvalidArgument in a suspended pool.
    void RequireNotSuspended() const;
    /// As Use, and `stream` also waits for the buffer's other streams.
    void UseAfterAll(const TimelinePtr& stream);
    /// As UseAfterAll, and `stream` becomes the buffer's own and only one.
    void SetOwnStream(StreamRef named);
    /// For a new storage whose bytes lie in `whole`. See Note [Slices].
    void BecomePartOf(Storage& whole, std::size_t offset);
    /// These two bracket an asynchronous copy. The first makes `stream` wait for the earlier copies
    /// that this one would race with.
    void FollowCopies(Timeline& stream, const CopiedRange& range);
    void NoteCopy(const TimelinePtr& stream, const CopiedRange& range, const Event& done);

    /// Waits for the buffer's other streams, and returns its own for a blocking operation.
    [[nodiscard]] TimelinePtr Join();
    /// Waits for the streams that the buffer is known to be on, as a blocking copy does.
    void FinishStreams() { GetDevice().FinishUnnamed(*Join()); }
    void FenceIfExposed();
    /// Waits for all work that may be using the buffer, and ends a loan.
    void Wait();
    [[nodiscard]] bool IsReady();

    void Map();
    void Unmap();
    /// These two bracket a scope in which kernels have the memory, and the next two one in which
    /// the host has it. See HandOver.
    void BeginAccess();
    void EndAccess();
    void BeginMapping();
    void EndMapping();
    /// Gives memory that is not coherent to kernels on `queue`, until the next wait for them.
    void Lend(StreamRef queue);
    /// Memory of another API is lent for every use. False if nothing had to be done.
    bool Acquire() {
        return block_.mapping != nullptr && GetType() == MemoryType::Device && LendTo(nullptr);
    }
    [[nodiscard]] bool IsLent() noexcept;

    /// Waits for the buffer's streams. Throws InvalidArgument if a slice or a graph has it.
    void PrepareToShrink();
    /// For a growable buffer, whose pages are in place.
    void SetSize(std::size_t size) noexcept { size_ = size; }

    /// For a new storage. Its slices are read-only too.
    void MarkReadOnly() noexcept { Mark(kReadOnly); }
    [[nodiscard]] bool IsReadOnly() const noexcept {
        return (marks_.load(std::memory_order_relaxed) & kReadOnly) != 0;
    }

    /// Work on its own stream may be using it.
    void MarkTaken() noexcept {
        if (Taken untaken = Taken::No; !WasTaken())
            taken_.compare_exchange_strong(untaken, Taken::ForStream);
    }
    /// An asynchronous copy is using the host address, which dies with the mapping.
    void MarkHostSideBusy() noexcept { Mark(kHostSideBusy); }
    void MarkAdvised() noexcept { Mark(kAdvised); }
    /// Someone may retain the cl_mem, or have work on it in a queue that we do not know.
    /// Such a queue cannot be made to wait for the block's past, so the host does.
    void MarkEscaped() noexcept;

protected:
    /// `unnamed` says that no stream was named for it.
    Storage(const Block& block, std::size_t size, MemoryType type, unsigned flags,
            bool unnamed) noexcept
        : block_(block),
          size_(size),
          flags_(flags & 0xFFFU),
          type_(static_cast<std::uint16_t>(type) & 0xFU),
          marks_(unnamed && type != MemoryType::Host ? kUnnamed : 0) {}
    virtual ~Storage() = default;

    /// The end of the last reference. It calls Retire, unless the storage is plain.
    virtual void Destroy() noexcept = 0;
    /// The stream that the memory was allocated on.
    [[nodiscard]] virtual const TimelinePtr& GetFirstStream() const noexcept = 0;
    /// After this, no work of the block's earlier owners is running.
    [[nodiscard]] virtual Fence GetEarlierUses() const noexcept { return {}; }
    /// For a graph that outlives the storage. By then the application may have destroyed its
    /// streams, so the result must keep nothing alive that would use them.
    [[nodiscard]] virtual LateRelease MakeLateRelease() = 0;

    /// Whether it was allocated in the capture that `stream` is in, whose graph so has it already.
    [[nodiscard]] virtual bool IsFromCapture(Timeline& /*stream*/) const { return false; }

    /// Whether it has only ever had one reference and one stream, and has no parts.
    [[nodiscard]] bool IsPlain() const noexcept {
        return (marks_.load(std::memory_order_relaxed) & ~kUnnamed) == 0;
    }
    /// Whether any work but a blocking copy may have used it.
    [[nodiscard]] bool WasTaken() const noexcept {
        return taken_.load(std::memory_order_relaxed) != Taken::No;
    }
    [[nodiscard]] bool IsExposed() const noexcept {
        return (marks_ & kExposed) != 0 || ((marks_ & kUnnamed) != 0 && taken_ == Taken::Pointer);
    }
    /// Whether someone may have retained its cl_mem, or have work on it in a queue that we do not
    /// know.
    [[nodiscard]] bool HasEscaped() const noexcept {
        return (marks_ & kEscaped) != 0 || (IsOpaque() && IsExposed());
    }

    /// Undoes any advice, drops the parts, and gives the fences that the release must follow. If
    /// those cannot be listed it waits instead. With no result, the release is left to graphs, or
    /// the process has halted.
    [[nodiscard]] std::optional<FenceSet> Retire() noexcept;
    void DropParts() noexcept;
    /// For the end of a slice.
    void LeaveWhole() noexcept;

private:
    friend class StoragePtr;

    static constexpr std::uint8_t kShared = 1;
    static constexpr std::uint8_t kHasParts = 2;
    static constexpr std::uint8_t kEscaped = 4;
    static constexpr std::uint8_t kAdvised = 8;
    static constexpr std::uint8_t kHostSideBusy = 16;
    static constexpr std::uint8_t kReadOnly = 32;
    static constexpr std::uint8_t kUnnamed = 64;
    static constexpr std::uint8_t kExposed = 128;

    enum class Taken : std::uint8_t { No, ForStream, Pointer };

    void FinishTaking();
    /// `stream` is null for any. False if the memory is with kernels already.
    bool LendTo(const Timeline* stream);
    void EndLoan();

    [[nodiscard]] StorageParts& GetParts();
    [[nodiscard]] StreamUses* FindUses() const noexcept;
    [[nodiscard]] std::vector<TimelinePtr> ListOtherStreams();
    /// The storage whose hand-over holds for this one.
    [[nodiscard]] Storage& GetSideOwner() noexcept;
    void Mark(std::uint8_t marks) noexcept;
    /// Adds a stream to those of every whole that this is a part of.
    void TellWholes(const TimelinePtr& stream) const;
    /// The copies of a slice's bytes that its wholes know to be running.
    [[nodiscard]] std::vector<Event> ListCopiesOfWholes();
    void PrepareMap();
    void PrepareUnmap();

    Block block_;
    std::size_t size_;
    std::atomic<StorageParts*> parts_{nullptr};  // owned
    std::atomic<std::uint32_t> references_{1};
    std::uint16_t flags_ : 12;
    std::uint16_t type_ : 4;
    std::atomic<std::uint8_t> marks_;
    std::atomic<Taken> taken_{Taken::No};
};

/// A counted reference to a Storage. One that was never copied costs no atomic operation.
class StoragePtr {
public:
    StoragePtr() = default;
    /// Takes the reference that a new storage starts with.
    [[nodiscard]] static StoragePtr Adopt(Storage* storage) noexcept {
        StoragePtr first;
        first.storage_ = storage;
        return first;
    }
    /// Another reference, for a caller that knows of one.
    explicit StoragePtr(Storage* storage) noexcept : storage_(storage) {
        if (storage_ == nullptr) return;
        storage_->marks_ |= Storage::kShared;
        ++storage_->references_;
    }
    StoragePtr(const StoragePtr& other) noexcept : StoragePtr(other.storage_) {}
    StoragePtr(StoragePtr&& other) noexcept : storage_(std::exchange(other.storage_, nullptr)) {}
    StoragePtr& operator=(StoragePtr other) noexcept {
        std::swap(storage_, other.storage_);
        return *this;
    }
    ~StoragePtr() {
        if (storage_ != nullptr && (storage_->IsPlain() || --storage_->references_ == 0)) {
            storage_->Destroy();
        }
    }

    [[nodiscard]] Storage* Get() const noexcept { return storage_; }
    Storage* operator->() const noexcept { return storage_; }
    explicit operator bool() const noexcept { return storage_ != nullptr; }

private:
    Storage* storage_ = nullptr;
};

}  // namespace drv_gpu_lib::detail
