#pragma once

#include <cstddef>
#include <memory>
#include <unordered_map>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::tools {

/// An allocator under measurement. Ours is behind the same virtual calls as its peers.
class Allocator {
public:
    virtual ~Allocator() = default;

    [[nodiscard]] virtual void* Allocate(std::size_t bytes, const Stream& stream) = 0;
    virtual void Free(void* pointer, std::size_t bytes, const Stream& stream) = 0;
    /// For traces that have other types than Device.
    [[nodiscard]] virtual void* AllocateAs(MemoryType /*type*/, std::size_t bytes,
                                           const Stream& stream) {
        return Allocate(bytes, stream);
    }
    /// The stream is about to be destroyed, and all of its blocks have been freed.
    virtual void ForgetStream(const Stream& /*stream*/) {}
    /// The most that it has held from the driver, or 0 if it cannot tell.
    [[nodiscard]] virtual std::size_t GetPeakReserved() { return 0; }
    /// The allocations that needed no memory from the driver, or 0 if it cannot tell.
    [[nodiscard]] virtual std::size_t GetCacheHits() { return 0; }
};

class PoolAllocator : public Allocator {
public:
    explicit PoolAllocator(IBackend& backend, MemoryOptions options = {})
        : memory_(&backend, std::move(options)) {}

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return memory_.Allocate(bytes, stream);
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& stream) override {
        memory_.Free(pointer, stream);
    }
    void* AllocateAs(MemoryType type, std::size_t bytes, const Stream& stream) override {
        return memory_.Allocate(bytes, {type, stream});
    }
    std::size_t GetPeakReserved() override {
        return memory_.GetSnapshot().total.peak_reserved_bytes;
    }
    std::size_t GetCacheHits() override { return memory_.GetSnapshot().total.cache_hits; }

    [[nodiscard]] MemoryManager& GetManager() noexcept { return memory_; }

private:
    MemoryManager memory_;
};

/// The driver's own allocation and release, with no pool. For one thread.
class DriverAllocator final : public Allocator {
public:
    explicit DriverAllocator(IBackend& backend) noexcept : backend_(backend) {}

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return AllocateAs(MemoryType::Device, bytes, stream);
    }
    void* AllocateAs(MemoryType type, std::size_t bytes, const Stream& /*stream*/) override {
        Allocation allocation = backend_.AllocateMemory({bytes, type, MemoryFlags::Dedicated});
        return live_.emplace(allocation.block.pointer, std::move(allocation.owner)).first->first;
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        live_.erase(pointer);
    }

private:
    IBackend& backend_;
    std::unordered_map<void*, std::shared_ptr<void>> live_;
};

}  // namespace drv_gpu_lib::tools
