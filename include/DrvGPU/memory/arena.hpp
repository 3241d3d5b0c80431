#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

/// Shared, SVM or Unified memory for ordinary C++ objects, as a std::pmr::memory_resource.
///
/// Objects of up to 8 KiB are packed into larger buffers, in steps of 16 bytes; their room is
/// reused when they are freed, and goes back to the manager with the arena. Larger ones get a
/// buffer each. As with any C++ memory, do not free an object that a kernel is using. Thread-safe.
/// It must outlive what was allocated from it, but may outlive its manager.
class DRVGPU_API Arena final : public std::pmr::memory_resource {
public:
    /// Throws Unsupported if the device lacks the type, and InvalidArgument for Device or Host.
    explicit Arena(MemoryManager& memory, MemoryType type = MemoryType::Unified,
                   unsigned flags = MemoryFlags::Default);
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena() override;

    [[nodiscard]] IBackend& GetBackend() const noexcept;

private:
    friend class ArenaAccess;
    class DRVGPU_PRIVATE State;

    void* do_allocate(std::size_t bytes, std::size_t alignment) override;
    void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override;
    [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
        return this == &other;
    }

    std::unique_ptr<State> state_;
};

/// DeviceAccess for a whole arena: hands all of it to kernels on `stream` for a scope, and at its
/// end waits for them and gives it back to the host. Where memory is not coherent, nothing may be
/// allocated from the arena in between. Scopes may overlap; the last to end gives the memory back.
class DRVGPU_API ArenaAccess {
public:
    /// Throws Unsupported for Shared memory on an OpenCL device without fine-grain SVM, where
    /// kernels cannot follow its pointers.
    explicit ArenaAccess(Arena& arena, StreamRef stream = {});
    ArenaAccess(const ArenaAccess&) = delete;
    ArenaAccess& operator=(const ArenaAccess&) = delete;
    /// A failure, such as a kernel's fault, goes to the error handler.
    ~ArenaAccess();

    /// The arena's allocations. An OpenCL kernel that follows stored pointers must be told of them,
    /// with CL_KERNEL_EXEC_INFO_SVM_PTRS or DeclareToKernel of interop/opencl.hpp.
    [[nodiscard]] const std::vector<void*>& GetPointers() const noexcept { return pointers_; }
    [[nodiscard]] IBackend& GetBackend() const noexcept;

private:
    Arena::State& arena_;
    std::shared_ptr<detail::Timeline> stream_;
    std::vector<detail::StoragePtr> storages_;
    std::vector<void*> pointers_;
};

/// An arena as the allocator of a standard container:
/// `std::vector<float, ArenaAllocator<float>> values(1024, arena);`
template <typename T>
class ArenaAllocator {
public:
    // NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): the standard's terms.
    using value_type = T;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    ArenaAllocator(Arena& arena) noexcept : arena_(&arena) {}
    template <typename Other>
    ArenaAllocator(const ArenaAllocator<Other>& other) noexcept : arena_(&other.GetArena()) {}

    [[nodiscard]] T* allocate(std::size_t count) {
        return static_cast<T*>(arena_->allocate(GetBytes(count), alignof(T)));
    }
    void deallocate(T* pointer, std::size_t count) noexcept {
        arena_->deallocate(static_cast<void*>(pointer), GetBytes(count), alignof(T));
    }
    // NOLINTEND(readability-identifier-naming,google-explicit-constructor)

    [[nodiscard]] Arena& GetArena() const noexcept { return *arena_; }

    template <typename Other>
    bool operator==(const ArenaAllocator<Other>& other) const noexcept {
        return arena_ == &other.GetArena();
    }
    template <typename Other>
    bool operator!=(const ArenaAllocator<Other>& other) const noexcept {
        return !(*this == other);
    }

private:
    static std::size_t GetBytes(std::size_t count) noexcept {
        // NOLINTNEXTLINE(bugprone-sizeof-expression): containers also allocate arrays of pointers.
        return std::min(detail::SaturatingMultiply(count, sizeof(T)), 2 * detail::kLargestRequest);
    }

    Arena* arena_;
};

template <typename T>
struct ArenaDelete {
    Arena* arena = nullptr;

    void operator()(T* object) const noexcept {
        object->~T();
        arena->deallocate(const_cast<std::remove_cv_t<T>*>(object), sizeof(T), alignof(T));
    }
};

template <typename T>
using ArenaPtr = std::unique_ptr<T, ArenaDelete<T>>;

/// std::make_unique, in an arena.
template <typename T, typename... Arguments>
[[nodiscard]] ArenaPtr<T> MakeUnique(Arena& arena, Arguments&&... arguments) {
    static_assert(!std::is_array_v<T>, "for an array, use a std::vector with an ArenaAllocator");
    void* const room = arena.allocate(sizeof(T), alignof(T));
    try {
        return ArenaPtr<T>(::new (room) T(std::forward<Arguments>(arguments)...), {&arena});
    } catch (...) {
        arena.deallocate(room, sizeof(T), alignof(T));
        throw;
    }
}

}  // namespace drv_gpu_lib
