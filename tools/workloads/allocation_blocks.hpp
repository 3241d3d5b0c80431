#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "tools/workloads/allocators.hpp"

// The tables in which workloads hold their blocks. `Interface` is a BasicAllocator.

namespace drv_gpu_lib::tools {

/// A workload's device, and how it makes its streams.
template <typename StreamType>
struct StreamSource {
    // NOLINTNEXTLINE(google-explicit-constructor): a backend is all that it takes to make a Stream.
    StreamSource(IBackend& device) : backend(device), open([&device] { return Stream(device); }) {}
    StreamSource(IBackend& device, std::function<StreamType()> open_stream)
        : backend(device), open(std::move(open_stream)) {}

    IBackend& backend;
    std::function<StreamType()> open;
};

template <typename Interface>
using StreamsOf = StreamSource<typename Interface::StreamType>;

/// A block's device pointer, or null once it has been released.
[[nodiscard]] inline void* AddressOf(void* pointer) noexcept {
    return pointer;
}
[[nodiscard]] inline void* AddressOf(const std::shared_ptr<IMemoryBuffer>& buffer) {
    return buffer ? buffer->GetDevicePointer() : nullptr;
}
template <typename T>
[[nodiscard]] void* AddressOf(const Buffer<T>& buffer) {
    return AddressOf(buffer.Share());
}

/// Frees `block`, and leaves it empty.
template <typename Interface>
void ReleaseBlock(Interface& allocator, typename Interface::Block& block, std::size_t bytes,
                  const typename Interface::StreamType& stream) {
    allocator.Free(block, bytes, stream);
    if constexpr (std::is_pointer_v<typename Interface::Block>) block = nullptr;
}

struct LiveBlock {
    void* pointer = nullptr;
    std::size_t bytes = 0;
};

/// Throws DeviceError if two blocks overlap, or if a mark that is written to either end of a block
/// is not read back. Of very many blocks it marks a sample.
void VerifyBlocks(IBackend& backend, std::vector<LiveBlock> blocks);

/// A stream with a fixed number of slots for its blocks. What is left in them is freed at the end.
template <typename Interface>
class BlockTable {
public:
    using StreamType = typename Interface::StreamType;

    BlockTable(Interface& allocator, const StreamsOf<Interface>& streams, std::size_t slots)
        : allocator_(allocator), stream_(streams.open()), slots_(slots) {}
    BlockTable(const BlockTable&) = delete;
    BlockTable& operator=(const BlockTable&) = delete;
    ~BlockTable() {
        detail::Attempt("freeing a workload's blocks", [&] {
            for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
                if (AddressOf(slots_[slot].block) != nullptr) Free(slot);
            }
            stream_.Synchronize();
            allocator_.ForgetStream(stream_);
        });
    }

    /// The slot must be empty.
    void Allocate(std::size_t slot, std::size_t bytes) {
        slots_[slot].bytes = bytes;
        slots_[slot].block = allocator_.Allocate(bytes, stream_);
    }
    void AllocateAll(std::size_t bytes) {
        for (std::size_t slot = 0; slot < slots_.size(); ++slot) Allocate(slot, bytes);
    }
    void Free(std::size_t slot) { Free(slot, stream_); }
    void Free(std::size_t slot, const StreamType& stream) {
        ReleaseBlock(allocator_, slots_[slot].block, slots_[slot].bytes, stream);
    }
    /// Uses no slot.
    void AllocateAndFree(std::size_t bytes) {
        auto block = allocator_.Allocate(bytes, stream_);
        allocator_.Free(block, bytes, stream_);
    }

    void Prefetch(std::size_t slot) const noexcept {
        __builtin_prefetch(&slots_[slot]);
        __builtin_prefetch(&slots_[slot].bytes);
    }
    void Synchronize() const { stream_.Synchronize(); }

    /// `others`, followed by this table's blocks.
    [[nodiscard]] std::vector<LiveBlock> ListLive(std::vector<LiveBlock> others = {}) const {
        for (const Slot& slot : slots_) {
            if (void* const address = AddressOf(slot.block))
                others.push_back({address, slot.bytes});
        }
        return others;
    }

private:
    struct Slot {
        typename Interface::Block block{};
        std::size_t bytes = 0;
    };

    Interface& allocator_;
    StreamType stream_;
    std::vector<Slot> slots_;
};

/// `live` blocks of 256 B to `largest` bytes, log-uniform.
struct ChurnShape {
    std::size_t live = 0;
    std::size_t largest = kMiB;
    unsigned seed = 1;
};

struct ChurnDraw {
    std::uint32_t slot = 0;
    std::uint32_t bytes = 0;
};

/// Several draws for each live block. Their number is a power of two.
[[nodiscard]] std::vector<ChurnDraw> DrawChurn(const ChurnShape& shape);

/// Blocks that are replaced one by one. The random numbers are drawn beforehand.
template <typename Interface>
class Churner {
public:
    Churner(Interface& allocator, const StreamsOf<Interface>& streams, const ChurnShape& shape)
        : table_(allocator, streams, shape.live),
          draws_(DrawChurn(shape)),
          mask_(draws_.size() - 1) {
        for (std::size_t slot = 0; slot < shape.live; ++slot) Refill(slot);
    }

    void Step() { Refill(FreeOne()); }

    /// Frees a random block, and gives its slot. It fetches the table ahead, so that the cache
    /// misses that are timed are the allocator's.
    std::size_t FreeOne() {
        table_.Prefetch(draws_[(next_ + 4) & mask_].slot);
        const std::size_t slot = draws_[next_ & mask_].slot;
        table_.Free(slot);
        return slot;
    }
    void Refill(std::size_t slot) { table_.Allocate(slot, draws_[next_++ & mask_].bytes); }

    [[nodiscard]] BlockTable<Interface>& GetTable() noexcept { return table_; }

private:
    BlockTable<Interface> table_;
    std::vector<ChurnDraw> draws_;
    std::size_t mask_;
    std::size_t next_ = 0;
};

}  // namespace drv_gpu_lib::tools
