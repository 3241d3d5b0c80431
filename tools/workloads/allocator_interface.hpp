#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

// This header includes none of DrvGPU's, so that another version of the library can implement it.

namespace drv_gpu_lib::tools {

/// An allocator under measurement. Every contender, ours too, is behind one virtual call to
/// allocate and one to free. A Block is a pointer, or an object that owns its memory.
template <typename BlockT, typename StreamT>
class BasicAllocator {
public:
    using Block = BlockT;
    using StreamType = StreamT;
    /// An owner is emptied where it lies.
    using FreedBlock = std::conditional_t<std::is_pointer_v<Block>, Block, Block&>;

    virtual ~BasicAllocator() = default;

    [[nodiscard]] virtual Block Allocate(std::size_t bytes, const StreamType& stream) = 0;
    virtual void Free(FreedBlock block, std::size_t bytes, const StreamType& stream) = 0;
    /// The stream is about to be destroyed, and all of its blocks have been freed.
    virtual void ForgetStream(const StreamType& /*stream*/) {}
    /// Gives its idle memory back to the driver, if it can.
    virtual void Trim() {}
    /// The most that it has held from the driver, or 0 if it cannot tell.
    [[nodiscard]] virtual std::size_t GetPeakReserved() { return 0; }
    /// The allocations that needed no memory from the driver, or 0 if it cannot tell.
    [[nodiscard]] virtual std::size_t GetCacheHits() { return 0; }
};

/// Owns a stream that is not a Stream of this library, such as a cudaStream_t.
class StreamHandle {
public:
    StreamHandle(std::shared_ptr<void> handle, std::function<void(void*)> synchronize)
        : handle_(std::move(handle)), synchronize_(std::move(synchronize)) {}

    [[nodiscard]] void* Get() const noexcept { return handle_.get(); }
    void Synchronize() const { synchronize_(Get()); }

private:
    std::shared_ptr<void> handle_;
    std::function<void(void*)> synchronize_;
};

using HandleAllocator = BasicAllocator<void*, StreamHandle>;

}  // namespace drv_gpu_lib::tools
