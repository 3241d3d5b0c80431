#pragma once

#include <cstddef>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/native_handles.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/detail/storage/storage.hpp"
#include "DrvGPU/memory/memory_type.hpp"

namespace drv_gpu_lib {

class IMemoryBuffer;

namespace detail {

/// Null for a buffer class of the application's.
[[nodiscard]] inline Storage* GetStorage(const IMemoryBuffer& buffer) noexcept;

}  // namespace detail

/// A block of memory of any type, on any backend. A class of your own that implements the pure
/// virtual functions works as either end of every copy.
///
/// The `bool` methods do not throw. On failure they give false and pass the reason to the error
/// handler; if the arguments were wrong, nothing has changed.
class IMemoryBuffer {
public:
    virtual ~IMemoryBuffer() = default;

    [[nodiscard]] virtual std::size_t GetSize() const = 0;
    [[nodiscard]] virtual MemoryType GetType() const = 0;

    /// The address for kernels, and for the host too unless the type is Device. It is for any
    /// stream, unless one was named for the buffer. For an OpenCL Device buffer it is the cl_mem.
    /// Null if the buffer is empty. Throws InvalidArgument while a suspended pool has no memory
    /// behind it.
    [[nodiscard]] virtual void* GetDevicePointer() = 0;
    [[nodiscard]] virtual const void* GetDevicePointer() const = 0;

    /// The three copies run after all work on the buffer's streams, and block: on return the
    /// source may be reused and the destination is complete. Ranges may overlap.
    virtual bool CopyFromHost(const void* data, std::size_t size, std::size_t offset = 0) = 0;
    virtual bool CopyToHost(void* data, std::size_t size, std::size_t offset = 0) = 0;
    virtual bool CopyToDevice(IMemoryBuffer& dst, std::size_t size, std::size_t src_offset = 0,
                              std::size_t dst_offset = 0) = 0;

    /// Waits for the buffer's streams and gives the memory to the host. Idempotent; false for
    /// Device memory. Buffers of every other type start out mapped.
    virtual bool Map() = 0;
    /// Gives the memory to kernels. Its address stays the same.
    virtual void Unmap() = 0;
    /// The host's address while the buffer is mapped; else null.
    [[nodiscard]] virtual void* GetMappedPointer() = 0;

    /// Waits for all work on the buffer's streams, kernels included. If its pointer was taken with
    /// no stream named, that is all work on the device. Throws DeviceError.
    virtual void Wait() = 0;
    /// Whether Wait would return at once. Polling it is enough for the work to advance.
    [[nodiscard]] virtual bool IsReady() const = 0;

    /// GetDevicePointer, typed.
    template <typename T = void>
    [[nodiscard]] T* Data() {
        return static_cast<T*>(GetDevicePointer());
    }
    template <typename T = void>
    [[nodiscard]] const T* Data() const {
        return static_cast<const T*>(GetDevicePointer());
    }

    /// The pointer for work on `stream`. The stream waits for the buffer's own, and from now on
    /// Wait, the blocking copies and the buffer's release are ordered after it. If the stream is
    /// capturing a CUDA graph, the memory lives as long as the graph.
    template <typename T = void>
    [[nodiscard]] T* Data(StreamRef stream) {
        if (detail::Storage* const storage = GetDrvGpuStorage())
            return static_cast<T*>(storage->TakePointer(stream));
        Wait();  // The streams of another class are unknown to us.
        return Data<T>();
    }

    /// The cl_mem for work on `queue`, ordered as by Data; null where there is none. It is
    /// borrowed: the buffer's next owner may get the same handle.
    [[nodiscard]] cl_mem GetCLMemFor(StreamRef queue) {
        if (detail::Storage* const storage = GetDrvGpuStorage())
            return static_cast<cl_mem>(storage->TakeHandle(queue));
        Wait();
        return nullptr;
    }

    /// The cl_mem for any use, on any queue; null where there is none. It may be retained.
    [[nodiscard]] cl_mem GetCLMem() const {
        detail::Storage* const storage = GetDrvGpuStorage();
        if (storage == nullptr || storage->GetBlock().handle == nullptr) return nullptr;
        storage->MarkEscaped();
        return static_cast<cl_mem>(storage->GetBlock().handle);
    }

private:
    friend detail::Storage* detail::GetStorage(const IMemoryBuffer& buffer) noexcept;
    [[nodiscard]] virtual detail::Storage* GetDrvGpuStorage() const noexcept { return nullptr; }
};

inline detail::Storage* detail::GetStorage(const IMemoryBuffer& buffer) noexcept {
    return buffer.GetDrvGpuStorage();
}

}  // namespace drv_gpu_lib
