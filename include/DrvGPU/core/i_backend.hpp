#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "DrvGPU/core/allocation.hpp"
#include "DrvGPU/core/backend_type.hpp"
#include "DrvGPU/core/device_info.hpp"
#include "DrvGPU/core/queue.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

namespace detail {
class DeviceContext;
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
class DRVGPU_API IBackend : public std::enable_shared_from_this<IBackend> {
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
    /// Whether the stream behind a live handle is capturing a graph.
    [[nodiscard]] virtual bool IsHandleCapturing(void* /*native*/) const { return false; }

    /// The default stream: a cl_command_queue, cudaStream_t or hipStream_t.
    [[nodiscard]] void* GetNativeQueue() const;

    /// Device memory straight from the driver, or null for 0 bytes. On OpenCL it is a cl_mem.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, unsigned int flags = 0);
    /// Takes a pointer from Allocate, cudaMalloc or hipMalloc, and waits for the device as cudaFree
    /// does. Anything else, such as memory of a pool or a buffer, goes to the error handler and
    /// stays as it is.
    void Free(void* ptr) noexcept;

    /// The driver's own copies, on the default stream. They return when the copy is complete.
    void MemcpyHostToDevice(void* dst, const void* src, std::size_t size_bytes);
    void MemcpyDeviceToHost(void* dst, const void* src, std::size_t size_bytes);
    void MemcpyDeviceToDevice(void* dst, const void* src, std::size_t size_bytes);

    /// Waits for the whole context; on OpenCL, for every queue of it that the library has known.
    void Synchronize();

    /// Memory of any type straight from the driver, mapped for the host if it can be. If the
    /// driver has none, the idle memory of every manager on the device goes back first.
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
    /// The device fence: it waits as SynchronizeContext does, and leaves every graph capture valid.
    virtual void FenceContext() { SynchronizeContext(); }
    /// Whether FenceContext would return at once. `may_be_idle` is a cheaper test, to try first. By
    /// default it waits for the fence.
    [[nodiscard]] virtual bool PollContext(const std::function<bool()>& may_be_idle) {
        if (!may_be_idle()) return false;
        FenceContext();
        return true;
    }
    /// Frees a pointer from the vendor's own allocator, or gives false if it is not one.
    virtual bool FreeForeign(void* /*pointer*/) { return false; }

private:
    friend class detail::DeviceContext;
    std::mutex opening_;
    std::atomic<detail::DeviceContext*> device_context_{nullptr};  // owned
    std::array<std::atomic<void*>, 32> abilities_{};
};

namespace detail {

/// Shares ownership of a backend that is held in a shared_ptr, and only points to any other.
/// Throws InvalidArgument for null.
[[nodiscard]] DRVGPU_API std::shared_ptr<IBackend> KeepAlive(IBackend* backend);

}  // namespace detail
}  // namespace drv_gpu_lib
