#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "DrvGPU/detail/memory/pooled_storage.hpp"
#include "DrvGPU/detail/memory/stored_buffer.hpp"

namespace drv_gpu_lib {

class GrowableBuffer;

namespace detail {
[[nodiscard]] inline GrowablePages& GetPages(GrowableBuffer& buffer) noexcept;
}  // namespace detail

/// A Device buffer whose size can change while its address and contents stay. It has that address
/// even while it is empty. MemoryManager::AllocateGrowable makes one.
class GrowableBuffer : public detail::StoredBuffer {
public:
    GrowableBuffer(detail::ManagerState& manager, detail::PoolFront& front, std::size_t max_bytes,
                   StreamRef stream)
        : GrowableBuffer(manager, front, max_bytes, stream, nullptr) {}

    [[nodiscard]] std::size_t GetMaxSize() const noexcept { return max_bytes_; }

    /// Growing maps pages at the end, and waits for nothing; the new bytes are not initialised.
    /// Shrinking waits for the buffer's streams and gives pages back, and is refused while a slice
    /// or a graph has the buffer. No other call on the buffer may run at the same time. The
    /// statistics and the trace count it as a free and an allocation.
    ///
    /// Throws InvalidArgument beyond GetMaxSize, and OutOfMemory. Nothing has then changed.
    void Resize(std::size_t bytes) {
        detail::RequireRunningProcess();
        if (bytes > max_bytes_) {
            throw InvalidArgument("the buffer can grow to " + std::to_string(max_bytes_) +
                                  " bytes, not to " + std::to_string(bytes));
        }
        if (bytes != GetSize()) manager_.Resize(*detail::GetStorage(*this), pages_, bytes);
    }

private:
    friend detail::GrowablePages& detail::GetPages(GrowableBuffer& buffer) noexcept;

    GrowableBuffer(detail::ManagerState& manager, detail::PoolFront& front, std::size_t max_bytes,
                   StreamRef stream, detail::GrowablePages* pages)
        : StoredBuffer(
              detail::PooledStorage::MakeGrowable(manager, front, max_bytes, stream, pages)),
          manager_(manager),
          pages_(*pages),
          max_bytes_(max_bytes) {}

    // The storage keeps both alive.
    detail::ManagerState& manager_;
    detail::GrowablePages& pages_;
    std::size_t max_bytes_;
};

inline detail::GrowablePages& detail::GetPages(GrowableBuffer& buffer) noexcept {
    return buffer.pages_;
}

}  // namespace drv_gpu_lib
