#pragma once

#include <mutex>
#include <vector>

#include "src/pool/chunks.hpp"
#include "src/pool/own_blocks.hpp"

namespace drv_gpu_lib::detail {

/// The addresses of a growable buffer, and the pages behind their start. Thread-safe.
class GrowablePages final : public Backing {
public:
    GrowablePages(const PoolContext& context, IVirtualMemory& memory, std::size_t max_bytes)
        : context_(context),
          memory_(memory),
          addresses_(context.ReserveAddresses(
              memory, AlignUp(std::max<std::size_t>(max_bytes, 1), memory.GetPageSize()))) {}

    [[nodiscard]] void* GetPointer() const noexcept { return addresses_.block.pointer; }
    [[nodiscard]] PoolGroup& GetGroup() const noexcept { return context_.group; }

    /// Makes sure of pages behind the first `bytes`, all or nothing. False if they were there.
    [[nodiscard]] bool Grow(std::size_t bytes) {
        const std::lock_guard lock(mutex_);
        const std::uintptr_t end = GetStart() + AlignUp(bytes, memory_.GetPageSize());
        const std::uintptr_t mapped =
            chunks_.empty() ? GetStart()
                            : chunks_.rbegin()->first + chunks_.rbegin()->second.allocation.size;
        if (end <= mapped) return false;
        ChunkMap fresh = CommitChunks(context_, memory_, {mapped, end - mapped}, GetStart());
        for (auto& entry : fresh) entry.second.charge.Confirm();
        chunks_.merge(fresh);
        return true;
    }

    /// Gives back the chunks that lie wholly beyond the first `bytes`. Nothing is using them.
    void Shrink(std::size_t bytes) noexcept { Drop(GetStart() + bytes, UINTPTR_MAX); }

    /// The same for those between two addresses. Returns their bytes.
    std::size_t Drop(std::uintptr_t begin, std::uintptr_t end) noexcept {
        ChunkMap leaving;
        std::size_t dropped = 0;
        const std::lock_guard lock(mutex_);
        if (context_.suspended) return 0;
        for (auto chunk = chunks_.lower_bound(begin);
             chunk != chunks_.end() && chunk->first + chunk->second.allocation.size <= end;) {
            dropped += chunk->second.allocation.size;
            leaving.insert(chunks_.extract(chunk++));
        }
        return dropped;
    }

    void ForEachChunk(const ChunkVisitor& visit) override {
        const std::lock_guard lock(mutex_);
        for (auto& entry : chunks_) visit(entry.second);
    }

private:
    [[nodiscard]] std::uintptr_t GetStart() const noexcept {
        return reinterpret_cast<std::uintptr_t>(GetPointer());
    }

    const PoolContext& context_;
    IVirtualMemory& memory_;
    Allocation addresses_;
    std::mutex mutex_;
    ChunkMap chunks_;  // after the addresses, so that the pages go first
};

}  // namespace drv_gpu_lib::detail
