#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <utility>

#include "DrvGPU/memory/buffer_view.hpp"
#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

/// An array of T from a MemoryManager. It has the members of a BufferView, and can be moved but not
/// copied.
template <typename T>
class Buffer : public BufferView<T> {
public:
    /// An empty one.
    Buffer() = default;

    /// The elements are not initialised. A count too large to express in bytes throws OutOfMemory.
    Buffer(MemoryManager& memory, std::size_t count, MemoryType type = MemoryType::Device)
        : Buffer(memory, count, AllocationOptions{type}) {}
    Buffer(MemoryManager& memory, std::size_t count, const AllocationOptions& options)
        : Buffer(memory.AllocateBuffer(detail::SaturatingMultiply(count, sizeof(T)),
                                       Align(options))) {}

    /// A copy of any contiguous range of T.
    template <typename Range, typename = decltype(std::data(std::declval<const Range&>()))>
    Buffer(MemoryManager& memory, const Range& range, MemoryType type = MemoryType::Device)
        : Buffer(memory, std::size(range), type) {
        this->CopyFrom(range);
    }

    Buffer(Buffer&& other) noexcept { Swap(other); }
    Buffer& operator=(Buffer&& other) noexcept {
        Buffer(std::move(other)).Swap(*this);
        return *this;
    }
    ~Buffer() = default;

    /// For what takes an IMemoryBuffer, such as DeviceAccess and Prefetch.
    [[nodiscard]] IMemoryBuffer& operator*() const { return this->GetBuffer(); }
    [[nodiscard]] IMemoryBuffer* operator->() const { return &this->GetBuffer(); }
    /// For what has to keep the memory alive, such as a DLPack export.
    [[nodiscard]] const std::shared_ptr<IMemoryBuffer>& Share() const noexcept { return owner_; }

private:
    explicit Buffer(std::shared_ptr<IMemoryBuffer> owner)
        : BufferView<T>(*owner), owner_(std::move(owner)) {}

    static AllocationOptions Align(AllocationOptions options) noexcept {
        if (detail::IsPowerOfTwo(options.alignment)) {
            options.alignment = std::max(options.alignment, alignof(T));
        }
        return options;
    }

    void Swap(Buffer& other) noexcept {
        std::swap<BufferView<T>>(*this, other);
        owner_.swap(other.owner_);
    }

    std::shared_ptr<IMemoryBuffer> owner_;
};

}  // namespace drv_gpu_lib
