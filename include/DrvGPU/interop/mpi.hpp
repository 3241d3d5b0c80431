#pragma once

#include <mpi.h>
#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/memory/read_only.hpp"

namespace drv_gpu_lib {

/// An initialised device for this process: the ranks of a node take its GPUs in turn, or its other
/// devices if it has no GPU. Every rank of `communicator` must call it.
[[nodiscard]] inline DrvGPU OpenDeviceForRank(MPI_Comm communicator = MPI_COMM_WORLD,
                                              BackendType type = BackendType::AUTO,
                                              MemoryOptions options = {}) {
    MPI_Comm node = MPI_COMM_NULL;
    const int result =
        MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    if (result != MPI_SUCCESS) throw DeviceError("MPI_Comm_split_type failed", result);
    int rank = 0;
    MPI_Comm_rank(node, &rank);
    MPI_Comm_free(&node);
    const BackendStatus status = ProbeBackend(type);
    const auto gpus = std::count_if(status.devices.begin(), status.devices.end(),
                                    [](const DeviceInfo& device) { return device.is_gpu; });
    const int count = gpus != 0 ? static_cast<int>(gpus) : static_cast<int>(status.devices.size());
    return DrvGPU(CreateBackend(status.type, rank % std::max(count, 1)), std::move(options));
}

/// Whether MPI says that it takes this backend's device pointers. Only Open MPI is asked.
[[nodiscard]] inline bool IsGpuAwareMpi([[maybe_unused]] const IBackend& backend) {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
    if (backend.GetType() == BackendType::CUDA) return MPIX_Query_cuda_support() != 0;
#endif
#if defined(MPIX_ROCM_AWARE_SUPPORT) && MPIX_ROCM_AWARE_SUPPORT
    if (backend.GetType() == BackendType::ROCm) return MPIX_Query_rocm_support() != 0;
#endif
    return false;
}

/// What an MPI call does with lent memory.
enum class MpiUse : std::uint8_t {
    Send,
    /// It overwrites the whole range. If it may fill only a part, use SendAndReceive.
    Receive,
    SendAndReceive,
};

/// Lends a range of any buffer to MPI for a scope, after the work on the buffer's streams.
///
/// MPI gets the memory itself if the host can reach it, or if MPI is GPU-aware and the buffer is a
/// driver allocation of its own (MemoryFlags::Dedicated, or from no pool). Otherwise it gets
/// pinned staging. A non-blocking call must be complete before the loan ends.
class MpiLoan {
public:
    MpiLoan(MemoryManager& memory, IMemoryBuffer& buffer, MpiUse use, ByteRange range = {})
        : buffer_(buffer), offset_(range.offset), receives_(use != MpiUse::Send) {
        if (receives_) detail::RequireWritable(buffer);
        bytes_ = detail::CountBytes(range, buffer.GetSize());
        if (CanLendDirectly()) {
            buffer.Wait();
            data_ =
                static_cast<std::byte*>(detail::GetStorage(buffer)->GetBlock().pointer) + offset_;
            return;
        }
        staging_ = memory.AllocateBuffer(bytes_, MemoryType::Shared);
        data_ = detail::GetStorage(*staging_)->GetBlock().pointer;
        if (use != MpiUse::Receive) Copy(*staging_, {buffer, offset_}, bytes_);
    }
    MpiLoan(const MpiLoan&) = delete;
    MpiLoan& operator=(const MpiLoan&) = delete;

    /// Brings what was received into the buffer, unless an exception is ending the scope. A failure
    /// goes to the error handler.
    ~MpiLoan() {
        if (!staging_ || !receives_ || std::uncaught_exceptions() != exceptions_) return;
        detail::Attempt("~MpiLoan", [&] { Copy({buffer_, offset_}, *staging_, bytes_); });
    }

    /// The pointer for MPI.
    [[nodiscard]] void* Data() const noexcept { return data_; }
    [[nodiscard]] bool IsStaged() const noexcept { return staging_ != nullptr; }

private:
    [[nodiscard]] bool CanLendDirectly() const {
        const detail::Storage* const storage = detail::GetStorage(buffer_);
        if (storage == nullptr) return false;
        if (storage->GetType() != MemoryType::Device) return storage->IsMapped();
        return IsGpuAwareMpi(storage->GetBackend()) && storage->IsDriverAllocation();
    }

    IMemoryBuffer& buffer_;
    std::size_t offset_;
    std::size_t bytes_ = 0;
    bool receives_;
    int exceptions_ = std::uncaught_exceptions();
    std::shared_ptr<IMemoryBuffer> staging_;
    void* data_ = nullptr;
};

}  // namespace drv_gpu_lib
