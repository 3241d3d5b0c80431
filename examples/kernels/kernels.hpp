#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "DrvGPU/memory/i_memory_buffer.hpp"

// Compiles one kernel source at run time with OpenCL, NVRTC or hipRTC, and launches it. Launching
// kernels is the application's job, not the library's: this is how our own programs do it.
//
// The source is C with these macros: KERNEL and FUNCTION before a function; GLOBAL before a pointer
// to device memory; LOCAL before an array shared by a group; GLOBAL_ID, GLOBAL_SIZE, LOCAL_ID,
// GROUP_ID, GROUP_SIZE and BARRIER. The types u8, u32 and u64 are defined, and uint4 with its
// members x, y, z and w.

namespace drv_gpu_lib::tools {

class KernelArgument {
public:
    enum class Kind : std::uint8_t {
        Value,
        /// Device memory, or anything with a cl_mem.
        Memory,
        /// An address that the host shares.
        Pointer,
        /// A Shared buffer: an address to CUDA and HIP, and usually a cl_mem to OpenCL.
        SharedBuffer,
    };

    // NOLINTBEGIN(google-explicit-constructor): each of these is a way to write an argument.
    /// The caller has taken the buffer for the launch's stream, if that is not its own, and keeps
    /// it until Run returns.
    KernelArgument(IMemoryBuffer& buffer) {
        const MemoryType type = buffer.GetType();
        if (type == MemoryType::Shared) {
            Set(Kind::SharedBuffer, buffer.Data());
            shared_ = &buffer;
        } else {
            Set(type == MemoryType::Device ? Kind::Memory : Kind::Pointer, buffer.Data());
        }
    }
    template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
    KernelArgument(T value) {
        Set(Kind::Value, value);
    }
    // NOLINTEND(google-explicit-constructor)

    /// A result of MemoryManager::Allocate, or a cl_mem.
    [[nodiscard]] static KernelArgument Memory(const void* memory) {
        return {Kind::Memory, memory};
    }
    [[nodiscard]] static KernelArgument Pointer(const void* address) {
        return {Kind::Pointer, address};
    }

    [[nodiscard]] Kind GetKind() const noexcept { return kind_; }
    [[nodiscard]] const void* GetBytes() const noexcept { return &bits_; }
    [[nodiscard]] std::size_t GetSize() const noexcept { return size_; }
    /// Null unless the kind is SharedBuffer.
    [[nodiscard]] IMemoryBuffer* GetSharedBuffer() const noexcept { return shared_; }

private:
    KernelArgument(Kind kind, const void* pointer) { Set(kind, pointer); }

    template <typename T>
    void Set(Kind kind, const T& value) noexcept {
        static_assert(sizeof(T) <= sizeof bits_);
        kind_ = kind;
        size_ = sizeof(T);
        std::memcpy(&bits_, static_cast<const void*>(&value), sizeof(T));
    }

    Kind kind_ = Kind::Value;
    std::uint64_t bits_ = 0;
    std::size_t size_ = 0;
    IMemoryBuffer* shared_ = nullptr;
};

struct Launch {
    /// Rounded up to whole groups, so kernels check their index.
    std::size_t threads = 1;
    /// The stream, as a native handle. Null is the backend's default.
    void* stream = nullptr;
    std::size_t group_size = 64;
    /// The SVM allocations that the kernel reaches through stored pointers.
    std::vector<void*> indirect{};
};

class Kernels {
public:
    /// Throws Unsupported, with the reason, where the backend has no compiler, and DeviceError with
    /// the compiler's log. `backend` must outlive the result, which must not be destroyed after
    /// `main` has returned or in a forked child, where the driver may be unusable.
    [[nodiscard]] static std::unique_ptr<Kernels> Compile(IBackend& backend,
                                                          const std::string& source);

    virtual ~Kernels() = default;

    /// Enqueues a kernel and makes sure that it starts. Thread-safe.
    virtual void Run(const std::string& name, const Launch& launch,
                     const std::vector<KernelArgument>& arguments) = 0;
};

[[nodiscard]] std::unique_ptr<Kernels> CompileForOpenCl(IBackend& backend,
                                                        const std::string& source);

}  // namespace drv_gpu_lib::tools
