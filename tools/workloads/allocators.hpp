#pragma once

#include <cstddef>
#include <memory>
#include <unordered_map>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "tools/workloads/allocator_interface.hpp"

namespace drv_gpu_lib::tools {

/// Gives pointers for a Stream.
class Allocator : public BasicAllocator<void*, Stream> {
public:
    /// For traces that have other types than Device.
    [[nodiscard]] virtual void* AllocateAs(MemoryType /*type*/, std::size_t bytes,
                                           const Stream& stream) {
        return Allocate(bytes, stream);
    }
};

/// What all the ways into a MemoryManager have in common.
template <typename Interface>
class ManagerAllocator : public Interface {
public:
    explicit ManagerAllocator(IBackend& backend, MemoryOptions options = {})
        : memory_(&backend, std::move(options)) {}

    void Trim() override { memory_.Trim(); }
    std::size_t GetPeakReserved() override {
        return memory_.GetSnapshot().total.peak_reserved_bytes;
    }
    std::size_t GetCacheHits() override { return memory_.GetSnapshot().total.cache_hits; }

    [[nodiscard]] MemoryManager& GetManager() noexcept { return memory_; }

private:
    MemoryManager memory_;
};

/// MemoryManager::Allocate on a Stream.
class PoolAllocator : public ManagerAllocator<Allocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return GetManager().Allocate(bytes, stream);
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& stream) override {
        GetManager().Free(pointer, stream);
    }
    void* AllocateAs(MemoryType type, std::size_t bytes, const Stream& stream) override {
        return GetManager().Allocate(bytes, {type, stream});
    }
};

/// MemoryManager::Allocate and Free with no stream, as in place of cudaMalloc and cudaFree.
class NoStreamAllocator final : public ManagerAllocator<Allocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    void* Allocate(std::size_t bytes, const Stream& /*stream*/) override {
        return GetManager().Allocate(bytes);
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        GetManager().Free(pointer);
    }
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
