#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

#include "DrvGPU/core/sharing_abilities.hpp"
#include "DrvGPU/memory/memory_manager.hpp"

// The same memory in another process or API, with no copy. The buffer is a whole one that was
// allocated with MemoryFlags::Shareable, or one that these calls gave. Handing it over first waits
// for the work on its streams; later work is ordered by a SharedEvent.
//
// A socket is the caller's connected Unix socket, whose failure throws std::system_error. A message
// that is cut or garbled throws InvalidArgument, and one of another version, API or device
// Unsupported.
namespace drv_gpu_lib {

namespace detail {
class EventRecorders;
}  // namespace detail

/// A buffer or an event, for a transport of your own. It owns nothing.
struct SharedHandle {
    std::array<unsigned char, 176> bytes{};
    /// -1, or a descriptor that must go along. One that we give is open while its buffer or event
    /// lives; one that you give stays yours to close.
    int descriptor = -1;
};

DRVGPU_API void SendBuffer(int socket, IMemoryBuffer& buffer);
/// A Device buffer on the default stream of `memory`, which does not count it. It blocks as the
/// socket does.
[[nodiscard]] DRVGPU_API std::shared_ptr<IMemoryBuffer> ReceiveBuffer(int socket,
                                                                      MemoryManager& memory);

[[nodiscard]] DRVGPU_API SharedHandle ExportBuffer(IMemoryBuffer& buffer);
[[nodiscard]] DRVGPU_API std::shared_ptr<IMemoryBuffer> ImportBuffer(const SharedHandle& handle,
                                                                     MemoryManager& memory);

/// A buffer of `other`, in this process, over the same pages: from CUDA to OpenCL on one GPU, and
/// between the CPU backend and an OpenCL device that works in host memory. Either buffer may go
/// first. Elsewhere it throws Unsupported.
[[nodiscard]] DRVGPU_API std::shared_ptr<IMemoryBuffer> ShareBuffer(IMemoryBuffer& buffer,
                                                                    MemoryManager& other);

/// An event that several processes can record and wait for, on CUDA, HIP and the CPU. A wait is for
/// the latest Record that was called before it, so tell the other process after you have called it.
/// If a process dies with its record still pending, the three calls that wait or ask throw
/// DeviceError. Copies name the same event.
class DRVGPU_API SharedEvent {
public:
    /// Throws Unsupported where the backend has none.
    explicit SharedEvent(IBackend& backend);

    /// Marks the work enqueued on `stream` so far.
    void Record(StreamRef stream = {}) const;
    /// Holds back the later work of `stream`, without blocking the host.
    void EnqueueWait(StreamRef stream = {}) const;
    void Wait() const;
    [[nodiscard]] bool IsReady() const;

    /// The event must live until the other process has imported it.
    [[nodiscard]] SharedHandle Export() const;
    [[nodiscard]] static SharedEvent Import(const SharedHandle& handle, IBackend& backend);

private:
    SharedEvent(std::shared_ptr<IBackend> backend, std::shared_ptr<ISharedEvent> event,
                std::shared_ptr<detail::EventRecorders> recorders) noexcept
        : backend_(std::move(backend)),
          event_(std::move(event)),
          recorders_(std::move(recorders)) {}
    [[nodiscard]] ISharedEvent& Get() const;

    std::shared_ptr<IBackend> backend_;
    std::shared_ptr<ISharedEvent> event_;
    /// Null where a record completes at once, and for a handle that came without its descriptor.
    std::shared_ptr<detail::EventRecorders> recorders_;
};

/// As for Export, the event must live until the other process has received it.
DRVGPU_API void SendEvent(int socket, const SharedEvent& event);
[[nodiscard]] DRVGPU_API SharedEvent ReceiveEvent(int socket, IBackend& backend);

}  // namespace drv_gpu_lib
