#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

namespace drv_gpu_lib::detail {

/// An array that one thread at a time may write and grow while any number read it with no lock. A
/// reader may see an old value, so what it holds are hints.
template <typename T>
class AtomicArray {
public:
    [[nodiscard]] std::size_t GetSize() const noexcept {
        return size_.load(std::memory_order_acquire);
    }

    /// Zero past the end.
    [[nodiscard]] T Get(std::size_t index) const noexcept {
        if (index >= GetSize()) return T{};
        return data_.load(std::memory_order_acquire)[index].load(std::memory_order_acquire);
    }

    /// Grows, to a power of two, if `index` is past the end.
    void Set(std::size_t index, T value) {
        if (index >= GetSize()) Grow(index);
        versions_.back()[index].store(value, std::memory_order_release);
    }

private:
    void Grow(std::size_t index) {
        std::size_t size = std::max<std::size_t>(16, GetSize());
        while (size <= index) size *= 2;
        std::vector<std::atomic<T>>& larger = versions_.emplace_back(size);
        for (std::size_t i = 0; i < GetSize(); ++i) larger[i].store(Get(i));
        data_.store(larger.data(), std::memory_order_release);
        size_.store(size, std::memory_order_release);
    }

    std::atomic<std::size_t> size_{0};
    std::atomic<const std::atomic<T>*> data_{nullptr};
    /// A reader may still be in an earlier one. Together they are smaller than the last.
    std::vector<std::vector<std::atomic<T>>> versions_;
};

}  // namespace drv_gpu_lib::detail
