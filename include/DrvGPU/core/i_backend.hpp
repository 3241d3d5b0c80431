#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/backend_type.hpp"
#include "DrvGPU/core/device_info.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/core/timeline.hpp"

namespace drv_gpu_lib {

namespace detail {
class BackendStreams;
}  // namespace detail

/// What a native stream handle stands for on the calling thread.
struct StreamIdentity {
    /// Equal keys mean the same stream, as far as `reliable` says.
    std::uint64_t key = 0;
    /// False if a later stream may get the key of a destroyed one.
    bool reliable = false;
    /// The handle names another stream on each thread.
    bool per_thread = false;
};

/// One device of one driver: raw memory, copies and streams, with no pooling or staging.
///
/// A backend implements the virtual functions; the rest is built on them, and checks arguments
/// first. What a backend hands out (allocations, queues, events) must stay valid without it,
/// because some of it is released after the derived class has been destroyed. Optional abilities
/// are the interfaces of abilities.hpp, which a backend inherits as well.
class IBackend : public std::enable_shared_from_this<IBackend> {
public:
    IBackend();
    IBackend(const IBackend&) = delete;
    IBackend& operator=(const IBackend&) = delete;
    virtual ~IBackend();

    [[nodiscard]] virtual BackendType GetType() const noexcept = 0;
    [[nodiscard]] virtual const DeviceInfo& GetDeviceInfo() const noexcept = 0;
    /// Empty where the driver cannot tell.
    [[nodiscard]] virtual std::optional<std::size_t> GetFreeMemory() const = 0;
    /// A cl_context or CUcontext. Backends that return the same value can use each other's memory
    /// and streams, so a driver with no such object returns any address unique to the device.
    [[nodiscard]] virtual void* GetNativeContext() const noexcept = 0;
    /// A cl_device_id; for CUDA and HIP the device's number, cast to a pointer.
    [[nodiscard]] virtual void* GetNativeDevice() const noexcept = 0;
    /// Whether a part of an allocation of `type` is as usable as the whole.
    [[nodiscard]] virtual bool IsDivisible(MemoryType type) const noexcept = 0;
    [[nodiscard]] virtual StreamIdentity IdentifyStream(void* native) const;

    /// The default stream: a cl_command_queue, cudaStream_t or hipStream_t.
    [[nodiscard]] void* GetNativeQueue() const;

    /// Device memory straight from the driver, or null for 0 bytes. On OpenCL it is a cl_mem.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, unsigned int flags = 0);
    /// Takes a pointer from Allocate, cudaMalloc or hipMalloc. Anything else, such as memory of a
    /// pool or a buffer, goes to the error handler and stays as it is.
    void Free(void* ptr) noexcept;

    /// The driver's own copies, on the default stream. They return when the copy is complete.
    void MemcpyHostToDevice(void* dst, const void* src, std::size_t size_bytes);
    void MemcpyDeviceToHost(void* dst, const void* src, std::size_t size_bytes);
    void MemcpyDeviceToDevice(void* dst, const void* src, std::size_t size_bytes);

    /// Waits for the whole context; on OpenCL, for every queue of it that the library has known.
    void Synchronize();

    /// Memory of any type straight from the driver, mapped for the host if it can be.
    [[nodiscard]] Allocation AllocateMemory(const AllocationRequest& request);
    /// Throws what AllocateMemory would for the type, flags and alignment of `request`.
    void CheckRequest(const AllocationRequest& request) const;

    /// An optional ability, or null.
    template <typename Ability>
    [[nodiscard]] Ability* Find() noexcept {
        // A cast across a class with many bases takes as long as a short copy's other checks
        // together.
        std::atomic<void*>& slot = std::get<Ability::kSlot>(abilities_);
        void* known = slot.load(std::memory_order_relaxed);
        if (known == nullptr) {
            known = dynamic_cast<Ability*>(this);
            if (known == nullptr) known = &slot;  // stands for "absent"
            slot.store(known, std::memory_order_relaxed);
        }
        return known == &slot ? nullptr : static_cast<Ability*>(known);
    }

    /// "CUDA device 0 (NVIDIA H100)".
    [[nodiscard]] std::string Describe() const;

protected:
    /// The request is valid, not empty, and not for Host memory. The result is aligned as asked.
    [[nodiscard]] virtual Allocation AllocateFromDriver(const AllocationRequest& request) = 0;
    [[nodiscard]] virtual std::shared_ptr<IQueue> OpenDefaultQueue() = 0;
    [[nodiscard]] virtual std::shared_ptr<IQueue> CreateQueue(bool timed) = 0;
    [[nodiscard]] virtual std::shared_ptr<IQueue> BorrowQueue(void* native) = 0;
    /// Whether SynchronizeContext waits for every stream of the context. If not, Synchronize goes
    /// on to finish each queue that any backend of the context has had, closed Streams' too: so
    /// a borrowed queue must keep its handle alive.
    [[nodiscard]] virtual bool HasContextWait() const noexcept { return false; }
    virtual void SynchronizeContext() {}
    /// Frees a pointer from the vendor's own allocator, or gives false if it is not one.
    virtual bool FreeForeign(void* /*pointer*/) { return false; }

private:
    friend class detail::BackendStreams;
    struct State;
    std::unique_ptr<State> state_;
    std::array<std::atomic<void*>, 32> abilities_{};
};

namespace detail {

/// The streams of a backend, as the library's own layers reach them.
class BackendStreams {
public:
    using TimelinePtr = std::shared_ptr<Timeline>;

    [[nodiscard]] static const TimelinePtr& Default(IBackend& backend);
    [[nodiscard]] static TimelinePtr Create(IBackend& backend, bool timed);
    [[nodiscard]] static TimelinePtr Borrow(IBackend& backend, void* native);
    /// The same timeline for each call that names the same stream.
    [[nodiscard]] static TimelinePtr Bare(IBackend& backend, void* native);
    /// For the end of a Stream from Create or Borrow.
    static void Close(IBackend& backend, const TimelinePtr& timeline) noexcept;
    /// For when Synchronize is refused: waits for each Stream that is not capturing a graph.
    static void FinishWhatCanBe(IBackend& backend);
    /// The one object that the copy engine keeps for each backend, made by `make` on first use.
    [[nodiscard]] static void* TransferState(IBackend& backend, std::shared_ptr<void> (*make)());

private:
    [[nodiscard]] static TimelinePtr Track(IBackend& backend, std::shared_ptr<IQueue> queue,
                                           Timeline::Kind kind);
};

/// Shares ownership of a backend that is held in a shared_ptr, and only points to any other.
/// Throws InvalidArgument for null.
[[nodiscard]] std::shared_ptr<IBackend> KeepAlive(IBackend* backend);

/// Waits until what was freed outside the pools is back with the driver. The caller holds no lock.
void AwaitUnpooledFrees(IBackend& backend) noexcept;

/// Throws InvalidArgument if `stream` is capturing a graph.
void RefuseAllocationInCapture(const Timeline& stream);

/// AllocateMemory for a caller that holds no lock, and so can wait for earlier frees if it must.
[[nodiscard]] Allocation AllocateUnpooled(IBackend& backend, const AllocationRequest& request);

/// Makes IBackend::Free refuse the addresses of `allocation` for as long as it lives.
void ProtectFromRawFree(Allocation& allocation, MemoryType type);

/// The type of the memory at `pointer`, if a pool or a buffer of this library holds it.
[[nodiscard]] std::optional<MemoryType> FindProtected(const void* pointer);

/// Where a region starts: a position within `object`, which is null for plain addresses.
struct Position {
    const void* object;
    std::uintptr_t begin;

    [[nodiscard]] bool Overlaps(std::size_t bytes, const Position& other,
                                std::size_t other_bytes) const noexcept {
        return object == other.object && begin < other.begin + other_bytes &&
               other.begin < begin + bytes;
    }
};

/// `backend` is the memory's own, and may be null unless that is Device memory.
[[nodiscard]] Position Locate(IBackend* backend, const Region& region);

/// Enqueues a copy between device or managed ranges that may overlap, as memmove would do it.
void EnqueueMove(IBackend& backend, const std::shared_ptr<Timeline>& stream, const Region& dst,
                 const Region& src, std::size_t bytes);

}  // namespace detail
}  // namespace drv_gpu_lib
