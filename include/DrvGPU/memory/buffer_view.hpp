#pragma once

#include <cstddef>
#include <iterator>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "DrvGPU/memory/copy.hpp"

namespace drv_gpu_lib {

/// The elements of a buffer on the host, for a scope, with the members of a span. It waits for the
/// buffer's streams, and keeps the memory alive. A buffer that was unmapped is unmapped again when
/// its last Mapping ends.
template <typename T>
class Mapping {
public:
    /// Throws InvalidArgument for Device memory.
    Mapping(IMemoryBuffer& buffer, std::size_t first, std::size_t count) : count_(count) {
        detail::CheckRange(detail::SaturatingMultiply(first, sizeof(T)),
                           detail::SaturatingMultiply(count, sizeof(T)), buffer.GetSize());
        if (detail::Storage* const storage = detail::GetStorage(buffer)) {
            storage_ = detail::StoragePtr(storage);
            storage->BeginMapping();
        } else {
            if (buffer.GetMappedPointer() == nullptr) to_unmap_ = &buffer;
            if (!buffer.Map())
                throw InvalidArgument("the application's buffer class cannot be mapped");
        }
        data_ =
            static_cast<T*>(storage_ ? storage_->GetBlock().pointer : buffer.GetMappedPointer()) +
            first;
    }

    Mapping(Mapping&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)),
          count_(std::exchange(other.count_, 0)),
          storage_(std::move(other.storage_)),
          to_unmap_(std::exchange(other.to_unmap_, nullptr)) {}
    Mapping& operator=(Mapping&&) = delete;
    ~Mapping() {
        if (storage_) detail::Attempt("~Mapping", [&] { storage_->EndMapping(); });
        if (to_unmap_ != nullptr) to_unmap_->Unmap();
    }

    // NOLINTBEGIN(readability-identifier-naming): the names that the standard library calls.
    using value_type = std::remove_cv_t<T>;
    using iterator = T*;
    [[nodiscard]] T* data() const noexcept { return data_; }
    [[nodiscard]] std::size_t size() const noexcept { return count_; }
    [[nodiscard]] bool empty() const noexcept { return count_ == 0; }
    [[nodiscard]] T* begin() const noexcept { return data_; }
    [[nodiscard]] T* end() const noexcept { return data_ + count_; }
    // NOLINTEND(readability-identifier-naming)
    [[nodiscard]] T& operator[](std::size_t index) const noexcept { return data_[index]; }

private:
    T* data_ = nullptr;
    std::size_t count_;
    detail::StoragePtr storage_;
    IMemoryBuffer* to_unmap_ = nullptr;  // for a buffer of another class
};

/// Some elements of a buffer, which must outlive it. Counts and offsets are in elements, and
/// failures throw.
template <typename T>
class BufferView {
    static_assert(std::is_trivially_copyable_v<T>, "device memory is copied byte by byte");

public:
    /// A view of nothing.
    BufferView() = default;
    /// All the whole elements of any buffer.
    explicit BufferView(IMemoryBuffer& buffer)
        : buffer_(&buffer), count_(buffer.GetSize() / sizeof(T)) {}

    [[nodiscard]] std::size_t GetCount() const noexcept { return count_; }
    /// In bytes.
    [[nodiscard]] std::size_t GetSize() const noexcept { return count_ * sizeof(T); }
    [[nodiscard]] std::size_t GetByteOffset() const noexcept { return first_ * sizeof(T); }

    [[nodiscard]] IMemoryBuffer& GetBuffer() const {
        if (buffer_ == nullptr) throw InvalidArgument("the Buffer is empty, or was moved from");
        return *buffer_;
    }

    /// Without `count`, up to the end.
    [[nodiscard]] BufferView View(std::size_t first, std::size_t count = kUnlimited) const {
        if (count == kUnlimited && first <= count_) count = count_ - first;
        if (first > count_ || count > count_ - first) {
            throw InvalidArgument("a view from element " + std::to_string(first) +
                                  " does not fit in " + std::to_string(count_) + " elements");
        }
        BufferView part = *this;
        part.first_ += first;
        part.count_ = count;
        return part;
    }

    /// The address for kernels, as IMemoryBuffer::Data gives it. An OpenCL Device buffer has no
    /// address: pass its cl_mem, and the offset beside it.
    [[nodiscard]] T* Data() const { return HasAddress() ? buffer_->Data<T>() + first_ : nullptr; }
    [[nodiscard]] T* Data(StreamRef stream) const {
        return HasAddress() ? buffer_->Data<T>(stream) + first_ : nullptr;
    }

    [[nodiscard]] Mapping<T> Map() const { return {GetBuffer(), first_, count_}; }

    /// These two take a view, or any contiguous range of T, of exactly GetCount elements. They
    /// block.
    template <typename Range>
    void CopyFrom(const Range& range) const {
        if constexpr (std::is_base_of_v<BufferView, Range>) {
            RequireCount(range.GetCount());
            Copy(*this, range, GetSize());
        } else {
            RequireCount(std::size(range));
            Copy(*this, RequireElements(std::data(range)), GetSize());
        }
    }
    template <typename Range>
    void CopyTo(Range&& range) const {
        if constexpr (std::is_base_of_v<BufferView, std::decay_t<Range>>) {
            range.CopyFrom(*this);
        } else {
            RequireCount(std::size(range));
            Copy(RequireElements(std::data(range)), *this, GetSize());
        }
    }

    [[nodiscard]] std::vector<T> ToVector() const {
        std::vector<T> elements(count_);
        CopyTo(elements);
        return elements;
    }

    void Fill(const T& value) const { drv_gpu_lib::Fill(*this, GetSize(), {&value, sizeof(T)}); }

    /// A view is an end of any copy that fits in it.
    template <typename HostPointer>
    operator Place<HostPointer>() const noexcept {  // NOLINT(google-explicit-constructor)
        if (buffer_ == nullptr) return {static_cast<HostPointer>(nullptr)};
        return Place<HostPointer>(*buffer_, GetByteOffset()).Limit(GetSize());
    }

private:
    [[nodiscard]] bool HasAddress() const {
        if (buffer_ == nullptr) return false;
        const detail::Storage* const storage = detail::GetStorage(*buffer_);
        if (storage == nullptr || !storage->IsOpaque()) return true;
        throw Unsupported("an OpenCL Device buffer has no address; use GetBuffer().GetCLMemFor");
    }

    template <typename Element>
    static Element* RequireElements(Element* elements) noexcept {
        static_assert(std::is_same_v<std::remove_const_t<Element>, T>,
                      "the range holds another type than the buffer");
        return elements;
    }

    void RequireCount(std::size_t count) const {
        if (count == count_) return;
        throw InvalidArgument("a copy between " + std::to_string(count) + " and " +
                              std::to_string(count_) + " elements; take a View of the part meant");
    }

    IMemoryBuffer* buffer_ = nullptr;
    std::size_t first_ = 0;
    std::size_t count_ = 0;
};

}  // namespace drv_gpu_lib
