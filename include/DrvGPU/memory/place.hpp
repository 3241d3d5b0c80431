#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "DrvGPU/memory/i_memory_buffer.hpp"

namespace drv_gpu_lib {

/// A pointer from `MemoryManager::Allocate` or `IBackend::Allocate`, as an end of a copy. Its size
/// is not known, so the range is not checked, and ordering its streams is up to the caller.
struct DevicePointer {
    IBackend& backend;
    void* pointer = nullptr;
    std::size_t offset = 0;
};

template <typename T>
class BufferView;

/// The start of a range in a copy: `buffer`, `{buffer, offset}`, a BufferView, a plain pointer or a
/// DevicePointer.
template <typename HostPointer>
class Place {
public:
    // NOLINTBEGIN(google-explicit-constructor): each of these is a way to write the argument.
    Place(IMemoryBuffer& buffer, std::size_t offset = 0) noexcept
        : buffer_(&buffer), offset_(offset) {}
    Place(HostPointer host) noexcept
        : pointer_(const_cast<void*>(static_cast<const void*>(host))) {}
    Place(const DevicePointer& device) noexcept
        : backend_(&device.backend), pointer_(device.pointer), offset_(device.offset) {}
    // NOLINTEND(google-explicit-constructor)

    /// A pointer to a buffer would otherwise be taken for host memory.
    template <typename Buffer,
              typename = std::enable_if_t<std::is_base_of_v<IMemoryBuffer, Buffer>>>
    Place(Buffer* buffer) = delete;  // NOLINT(google-explicit-constructor)
    template <typename T>
    Place(const BufferView<T>* view) = delete;  // NOLINT(google-explicit-constructor)

    [[nodiscard]] IMemoryBuffer* GetBuffer() const noexcept { return buffer_; }
    [[nodiscard]] IBackend* GetBackend() const noexcept { return backend_; }
    [[nodiscard]] void* GetPointer() const noexcept { return pointer_; }
    [[nodiscard]] std::size_t GetOffset() const noexcept { return offset_; }
    [[nodiscard]] std::size_t GetLimit() const noexcept { return limit_; }

    /// The same start, for a range of at most `bytes`.
    [[nodiscard]] Place Limit(std::size_t bytes) const noexcept {
        Place shorter = *this;
        shorter.limit_ = std::min(limit_, bytes);
        return shorter;
    }

    [[nodiscard]] Place operator+(std::size_t bytes) const noexcept {
        Place later = *this;
        later.offset_ = detail::SaturatingAdd(offset_, bytes);
        later.limit_ -= std::min(limit_, bytes);
        return later;
    }

private:
    IMemoryBuffer* buffer_ = nullptr;
    IBackend* backend_ = nullptr;
    void* pointer_ = nullptr;
    std::size_t offset_ = 0;
    std::size_t limit_ = kUnlimited;
};

using Destination = Place<void*>;
using Source = Place<const void*>;

}  // namespace drv_gpu_lib
