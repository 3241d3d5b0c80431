#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/memory/pooled_storage.hpp"
#include "DrvGPU/diagnostics/statistics.hpp"
#include "DrvGPU/diagnostics/tags.hpp"
#include "DrvGPU/memory/gpu_buffer.hpp"
#include "DrvGPU/memory/growable_buffer.hpp"
#include "DrvGPU/memory/memory_options.hpp"
#include "DrvGPU/memory/svm_buffer.hpp"

namespace drv_gpu_lib {

class MemoryManager;
class MemoryPool;

namespace detail {
[[nodiscard]] inline ManagerState& GetState(MemoryManager& memory) noexcept;
}  // namespace detail

/// Pooled, counted memory of every type on one device. All calls are thread-safe.
///
/// Allocation throws OutOfMemory, Unsupported, InvalidArgument or DeviceError, and the manager
/// stays usable. What is allocated on a stream that is capturing a graph stays apart, and is
/// not reused outside that graph while the graph or an instance of it lives.
class MemoryManager {
public:
    /// Keeps `backend` alive if that is held in a shared_ptr, as DrvGPU's is.
    explicit MemoryManager(IBackend* backend) : MemoryManager(backend, MemoryOptions()) {}
    MemoryManager(IBackend* backend, MemoryOptions options)
        : state_(detail::ManagerState::Create(backend, std::move(options))),
          front_(state_->GetMain()) {}
    MemoryManager(const MemoryManager&) = delete;
    MemoryManager& operator=(const MemoryManager&) = delete;

    /// Buffers stay valid. Raw allocations do not, once every MemoryPool of it has gone too: those
    /// still live go to the error handler as leaks.
    ~MemoryManager() { state_->Close(front_); }

    /// Device memory for any stream, aligned to 256 bytes; null for 0 bytes. On OpenCL the
    /// result is a cl_mem.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, unsigned int flags = 0) {
        return AllocateRaw(size_bytes, {MemoryType::Device, {}, flags});
    }
    /// Device memory for `stream`.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, StreamRef stream) {
        return AllocateRaw(size_bytes, {MemoryType::Device, stream});
    }
    /// Memory of any type. Where it is not coherent it stays with the host: kernels need a buffer.
    [[nodiscard]] void* Allocate(std::size_t size_bytes, const AllocationOptions& options) {
        return AllocateRaw(size_bytes, options);
    }

    /// Frees after the work enqueued so far on the stream of the allocation; on the whole device,
    /// if none was named. It does not wait for that work. Null is fine. Any other pointer that is
    /// not a live raw allocation of this manager goes to the error handler, and nothing changes.
    void Free(void* ptr) noexcept { state_->Free(front_, ptr, nullptr); }
    /// Frees after the work on `stream`, which must come after every other use of the memory.
    void Free(void* ptr, StreamRef stream) noexcept { state_->Free(front_, ptr, &stream); }

    /// Frees after the work on all of `streams`, which must between them cover every use. A Stream
    /// here may be another device's.
    void FreeAfter(void* ptr, const std::vector<StreamRef>& streams) noexcept {
        state_->FreeAfter(front_, ptr, streams);
    }

    /// The result is an SVMBuffer for SVM, and a GPUBuffer for the other types.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(
        std::size_t size, MemoryType type = MemoryType::Device) {
        return AllocateBuffer(size, AllocationOptions{type});
    }
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(std::size_t size,
                                                                StreamRef stream) {
        return AllocateBuffer(size, AllocationOptions{MemoryType::Device, stream});
    }
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> AllocateBuffer(std::size_t size,
                                                                const AllocationOptions& options) {
        if (options.type == MemoryType::SVM) return MakeSvmBuffer(size, options);
        return detail::PooledStorage::MakeBuffer<GPUBuffer>(*state_, front_, size, options);
    }

    [[nodiscard]] std::shared_ptr<SVMBuffer> AllocateSVM(std::size_t size) {
        return AllocateSVM(size, MemoryFlags::Default);
    }
    [[nodiscard]] std::shared_ptr<SVMBuffer> AllocateSVM(std::size_t size, unsigned int flags) {
        return MakeSvmBuffer(size, {MemoryType::SVM, {}, flags});
    }

    /// A Device buffer of no bytes for `stream`, which can grow in place to `max_bytes`. Only its
    /// addresses are reserved now. Throws Unsupported without virtual memory.
    [[nodiscard]] std::shared_ptr<GrowableBuffer> AllocateGrowable(std::size_t max_bytes,
                                                                   StreamRef stream = {}) {
        return std::make_shared<GrowableBuffer>(*state_, front_, max_bytes, stream);
    }

    /// Live allocations. This and the next three are exact under threads, count the bytes that
    /// callers asked for, and cover all memory types.
    [[nodiscard]] std::size_t GetAllocationCount() const {
        return state_->GetUsage(front_).live_count;
    }
    /// The sum of all requests since the last reset.
    [[nodiscard]] std::size_t GetTotalAllocatedBytes() const {
        return state_->GetUsage(front_).total_bytes;
    }
    [[nodiscard]] std::size_t GetPeakMemoryUsage() const {
        return state_->GetUsage(front_).peak_bytes;
    }
    [[nodiscard]] std::size_t GetCurrentMemoryUsage() const {
        return state_->GetUsage(front_).live_bytes;
    }
    /// Bytes held from the driver, in use or not.
    [[nodiscard]] std::size_t GetReservedMemory() const noexcept {
        return state_->GetReservedBytes(front_);
    }
    /// What could still be allocated: free memory plus the idle part of the pool, within the
    /// budget.
    [[nodiscard]] std::size_t GetAvailableMemory(MemoryType type = MemoryType::Device) const {
        return state_->GetAvailable(type);
    }

    [[nodiscard]] MemoryStatistics GetSnapshot() const { return state_->GetSnapshot(front_); }
    /// The snapshot as a table.
    [[nodiscard]] std::string GetStatistics() const { return ToString(GetSnapshot()); }
    /// Writes that table to standard output.
    void PrintStatistics() const { detail::PrintText(GetStatistics()); }
    /// Clears the sums and lowers the peaks to the current usage. Live memory stays counted.
    void ResetStatistics() { state_->ResetStatistics(front_); }

    [[nodiscard]] std::size_t GetBudget(MemoryType type = MemoryType::Device) const {
        return state_->GetBudget(type);
    }
    /// Trims what is idle above the new budget. Live memory above it stays.
    void SetBudget(std::size_t bytes, MemoryType type = MemoryType::Device) {
        state_->SetBudget(type, bytes);
    }

    /// Gets memory from the driver now, so that `bytes` are free in one block for any stream.
    /// Throws Unsupported where blocks cannot be carved, as for OpenCL buffers.
    void Reserve(std::size_t bytes, MemoryType type = MemoryType::Device) {
        state_->Reserve(front_, bytes, type);
    }

    /// Waits for pending frees, and gives idle memory back to the driver until no more than `keep`
    /// bytes of each type are idle. Returns the bytes given back. For frees that named no
    /// stream it waits for the whole device. Graph captures stay valid.
    std::size_t Trim(std::size_t keep = 0) {
        std::size_t released = 0;
        for (const MemoryType type : kMemoryTypes) released += Trim(type, keep);
        return released;
    }
    std::size_t Trim(MemoryType type, std::size_t keep = 0) {
        return state_->Trim(front_, type, keep);
    }

    /// Waits for the device, and then applies the release thresholds.
    void Synchronize() { state_->Synchronize(); }

    /// Whether a live allocation or buffer of this manager starts at `ptr`.
    [[nodiscard]] bool Owns(const void* ptr) const { return state_->Owns(front_, ptr); }

    /// In checking mode, waits for the device and examines every live and quarantined block. Each
    /// fault goes to the error handler, once; the result is their number. Otherwise it gives 0.
    std::size_t Check() { return state_->Check(); }

    [[nodiscard]] IBackend& GetBackend() const noexcept { return state_->GetBackend(); }

private:
    friend class Arena;
    friend class MemoryPool;
    friend detail::ManagerState& detail::GetState(MemoryManager& memory) noexcept;

    /// The same manager, allocating from a new pool.
    MemoryManager(MemoryManager& manager, std::string pool, bool graphs_share_memory)
        : state_(manager.state_), front_(state_->OpenPool(std::move(pool), graphs_share_memory)) {}

    [[nodiscard, gnu::always_inline]] void* AllocateRaw(std::size_t size,
                                                        const AllocationOptions& options) {
        return state_->Allocate(front_, size, options, detail::BlockState::Raw).block.pointer;
    }
    [[nodiscard]] std::shared_ptr<SVMBuffer> MakeSvmBuffer(std::size_t size,
                                                           const AllocationOptions& options) {
        return detail::PooledStorage::MakeBuffer<SVMBuffer>(*state_, front_, size, options);
    }

    std::shared_ptr<detail::ManagerState> state_;
    detail::PoolFront& front_;
};

inline detail::ManagerState& detail::GetState(MemoryManager& memory) noexcept {
    return *memory.state_;
}

}  // namespace drv_gpu_lib
