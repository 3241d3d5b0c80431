#pragma once

#include <cstddef>
#include <memory>
#include <utility>

// Host memory that is mapped in more than one place.
namespace drv_gpu_lib::detail {

/// An open file descriptor, which no program that this one starts inherits.
class Descriptor {
public:
    explicit Descriptor(int number = -1) noexcept : number_(number) {}
    /// Throws InvalidArgument for one that is not open, and std::system_error at the limit.
    [[nodiscard]] static Descriptor Duplicate(int number);
    Descriptor(Descriptor&& other) noexcept : number_(other.Release()) {}
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    ~Descriptor();

    /// -1 if there is none.
    [[nodiscard]] int Get() const noexcept { return number_; }
    int Release() noexcept { return std::exchange(number_, -1); }

private:
    int number_;
};

/// Zeros in a file whose size nobody can change.
[[nodiscard]] Descriptor CreateMemoryFile(std::size_t bytes);
/// Throws InvalidArgument unless it is such a file with that many bytes, so that no access to the
/// result can raise a signal.
[[nodiscard]] std::shared_ptr<void> MapMemoryFile(int descriptor, std::size_t bytes);

/// Locks a byte of a file until the result is closed, or the process ends.
[[nodiscard]] Descriptor LockByte(int descriptor, std::size_t offset);
[[nodiscard]] bool IsByteLocked(int descriptor, std::size_t offset);

/// Memory that MapAgain can put behind reserved addresses as well.
[[nodiscard]] std::shared_ptr<void> AllocateRemappable(std::size_t bytes);
[[nodiscard]] std::shared_ptr<void> MapAgain(void* address, void* remappable, std::size_t bytes);

}  // namespace drv_gpu_lib::detail
