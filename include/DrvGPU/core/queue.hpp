#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

/// How a copy reaches a piece of memory.
enum class Space : std::uint8_t {
    Pageable,  ///< A host address, not known to be pinned.
    Pinned,    ///< A host address that the device reads and writes directly.
    Device,    ///< A device address; on OpenCL, a cl_mem.
    Managed,   ///< An SVM or managed address, on the device's side.
};

/// The start of a range in a copy. The offset stays apart because a cl_mem cannot absorb it.
struct Region {
    Space space = Space::Pageable;
    void* base = nullptr;
    std::size_t offset = 0;

    [[nodiscard]] bool OnHost() const noexcept {
        return space == Space::Pageable || space == Space::Pinned;
    }
    /// For a cl_mem the result is not a usable address.
    [[nodiscard]] std::byte* Address() const noexcept {
        return static_cast<std::byte*>(base) + offset;
    }
    [[nodiscard]] Region operator+(std::size_t bytes) const noexcept {
        return {space, base, offset + bytes};
    }
};

/// A point in a queue. It keeps alive what it needs, and may outlive its queue and backend.
class DRVGPU_API IEvent {
public:
    virtual ~IEvent() = default;

    /// Whether the work before it is done and visible to the host. Never blocks, and polling it
    /// is enough for the work to advance. Throws if the work failed.
    [[nodiscard]] virtual bool Query() = 0;
    virtual void Wait() = 0;
    /// Both events are complete and were recorded with timing, else this throws InvalidArgument.
    [[nodiscard]] virtual double GetSecondsSince(IEvent& start) = 0;
};

/// An in-order stream of a driver. It keeps alive what it needs, and may outlive its backend.
/// Arguments are checked before they get here: sizes are not 0, and ranges fit and do not overlap.
class DRVGPU_API IQueue {
public:
    virtual ~IQueue() = default;

    [[nodiscard]] virtual void* GetNative() const noexcept = 0;

    /// Enqueues a copy. At most one end is on the host, and it stays in use until the copy is done.
    virtual void Copy(const Region& dst, const Region& src, std::size_t bytes) = 0;
    /// Copy and Finish, which a driver may have one quicker call for.
    virtual void CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) {
        Copy(dst, src, bytes);
        Finish();
    }
    /// Enqueues a fill of device or managed memory. `pattern_bytes` is 1, 2 or 4, and divides both
    /// the offset and `bytes`; the pattern is that many low bytes of `pattern`.
    virtual void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
                      std::size_t pattern_bytes) = 0;

    [[nodiscard]] virtual std::shared_ptr<IEvent> Record(bool timed) = 0;
    /// Holds later work back until `event`, without blocking the host. Gives false, and does
    /// nothing, if the event belongs to a driver or context that this queue cannot wait for.
    [[nodiscard]] virtual bool Await(IEvent& event) = 0;
    /// Holds later work back until earlier work is done, where the queue does not by itself.
    virtual void Barrier() {}
    /// Makes sure that the work enqueued so far starts.
    virtual void Flush() {}
    /// Blocks until all work enqueued so far, by anyone, is done.
    virtual void Finish() = 0;

    /// Whether all work enqueued so far is done. It does not wait for that work.
    [[nodiscard]] virtual bool IsIdle() = 0;
    /// Whether IsIdle is cheaper than recording an event.
    [[nodiscard]] virtual bool HasQuickIdleQuery() const noexcept { return true; }
    /// Whether IsCapturing can ever be true for the stream itself.
    [[nodiscard]] virtual bool CanCapture() const noexcept { return false; }
    /// Whether using the queue now would join or break a graph capture.
    [[nodiscard]] virtual bool IsCapturing() { return false; }
    /// IsCapturing within a call that names the stream, whose caller so vouches for the handle.
    [[nodiscard]] virtual bool IsCapturingAsNamed() { return IsCapturing(); }
};

}  // namespace drv_gpu_lib
