#pragma once

#include <cstddef>
#include <new>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/arena.hpp"

namespace drv_gpu_lib {

/// The arena of a bare `new` of a Managed class. Until SetDefaultArena names one of yours, it is
/// Unified memory from a manager of the library's own, which is made at the first use and never
/// destroyed. Its device is that of the oldest DrvGPU or MemoryManager that is open then, or else
/// device 0 of BackendType::AUTO.
[[nodiscard]] DRVGPU_API Arena& GetDefaultArena();

/// For the whole process; null brings back the library's own. Returns the arena set before. Objects
/// remember their arena, so those that exist are not affected.
DRVGPU_API Arena* SetDefaultArena(Arena* arena) noexcept;

/// A base class whose objects `new` puts where kernels can reach them: `new Node` in the default
/// arena, `new (arena) Node` in another. `delete` serves both. Objects on the stack, in containers
/// or from std::make_shared are not affected.
class DRVGPU_API Managed {
public:
    static void* operator new(std::size_t bytes) {
        return Allocate(bytes, kPlain, GetDefaultArena());
    }
    static void* operator new[](std::size_t bytes) { return operator new(bytes); }
    static void* operator new(std::size_t bytes, std::align_val_t alignment) {
        return Allocate(bytes, alignment, GetDefaultArena());
    }
    static void* operator new[](std::size_t bytes, std::align_val_t alignment) {
        return operator new(bytes, alignment);
    }
    static void* operator new(std::size_t bytes, Arena& arena) {
        return Allocate(bytes, kPlain, arena);
    }
    static void* operator new[](std::size_t bytes, Arena& arena) {
        return Allocate(bytes, kPlain, arena);
    }
    static void* operator new(std::size_t bytes, std::align_val_t alignment, Arena& arena) {
        return Allocate(bytes, alignment, arena);
    }
    static void* operator new[](std::size_t bytes, std::align_val_t alignment, Arena& arena) {
        return Allocate(bytes, alignment, arena);
    }
    /// Declaring any form hides the placement one, which containers use.
    static void* operator new(std::size_t /*bytes*/, void* room) noexcept { return room; }

    static void operator delete(void* object) noexcept { Free(object); }
    static void operator delete[](void* object) noexcept { Free(object); }
    static void operator delete(void* object, std::align_val_t /*alignment*/) noexcept {
        Free(object);
    }
    static void operator delete[](void* object, std::align_val_t /*alignment*/) noexcept {
        Free(object);
    }
    /// These are called when a constructor throws.
    static void operator delete(void* object, Arena& /*arena*/) noexcept { Free(object); }
    static void operator delete[](void* object, Arena& /*arena*/) noexcept { Free(object); }
    static void operator delete(void* object, std::align_val_t /*alignment*/,
                                Arena& /*arena*/) noexcept {
        Free(object);
    }
    static void operator delete[](void* object, std::align_val_t /*alignment*/,
                                  Arena& /*arena*/) noexcept {
        Free(object);
    }
    static void operator delete(void* /*object*/, void* /*room*/) noexcept {}

private:
    static constexpr std::align_val_t kPlain{alignof(std::max_align_t)};

    static void* Allocate(std::size_t bytes, std::align_val_t alignment, Arena& arena);
    static void Free(void* object) noexcept;
};

}  // namespace drv_gpu_lib
