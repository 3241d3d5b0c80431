#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/route.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

namespace detail {

inline constexpr unsigned kMostCopyThreads = 256;

[[nodiscard]] DRVGPU_API unsigned GetDefaultCopyThreads();
[[nodiscard]] DRVGPU_API std::size_t GetSizeSetting(const char* variable, std::size_t otherwise);

}  // namespace detail

/// How copies from and to ordinary host memory are made, for the whole process. A field that is not
/// given starts from the environment, and throws InvalidArgument if its variable cannot be read.
struct TransferOptions {
    /// The most threads of one copy, the caller's included. All copies share the others, so one
    /// fewer than this run besides the callers. The default is three quarters of the cores that the
    /// affinity mask and the CPU quota allow, 16 at most. With 0, blocking copies are left to the
    /// driver. Environment: DRVGPU_COPY_THREADS.
    unsigned threads = detail::GetDefaultCopyThreads();
    /// The pinned memory that each backend may keep for staging, apart from any manager's budget.
    /// On OpenCL, the kernel that scatters may keep a quarter as much device memory.
    std::size_t staging_limit = detail::GetSizeSetting("DRVGPU_STAGING", 64 * kMiB);
    /// Blocking downloads of less than this, and uploads of less than a sixteenth of it, are left
    /// to the driver. After a pause, and unless `always_stage`, so are downloads of less than four
    /// times this and uploads of less than this.
    std::size_t staging_threshold = detail::GetSizeSetting("DRVGPU_STAGING_THRESHOLD", 512 * kKiB);
    /// Stage even where host and device share memory, as if the GPU were discrete.
    bool always_stage = false;
};

/// The defaults as of the first call, until SetTransferOptions replaces them.
[[nodiscard]] DRVGPU_API TransferOptions GetTransferOptions();
/// Applies to copies that start later; a lower `threads` also to those that are running. Throws
/// InvalidArgument for more than 256 threads.
DRVGPU_API void SetTransferOptions(const TransferOptions& options);

/// Where the library's copy threads run. They never take the cores or the real-time priority of the
/// thread whose copy starts them.
struct CopyThreadOptions {
    /// The cores that they share, and no more of them run than are named. Empty means the cores of
    /// the process's main thread.
    std::vector<unsigned> cores{};
    /// From 1 to 99 for SCHED_FIFO. With 0 they are ordinary threads.
    int realtime_priority = 0;
    /// From -20 to 19. Empty means the value of the process's main thread.
    std::optional<int> nice{};
};

[[nodiscard]] DRVGPU_API CopyThreadOptions GetCopyThreadOptions();
/// Holds for every copy thread on return. Throws InvalidArgument, and changes nothing, unless the
/// system grants all of it.
DRVGPU_API void SetCopyThreadOptions(const CopyThreadOptions& options);

/// Does now what the backend's first copies would otherwise wait for: starts the copy threads, pins
/// staging for two large copies, and loads the kernel that scatters and gathers. It may wait for
/// the device.
DRVGPU_API void WarmUpCopies(IBackend& backend);

struct TransferStatistics {
    std::array<std::size_t, kRoutes.size()> bytes_by_route{};
    /// The pinned memory now held for staging.
    std::size_t staging_bytes = 0;
    /// The bytes, of any route, that the library's kernel moved or filled.
    std::size_t kernel_bytes = 0;

    [[nodiscard]] std::size_t operator[](Route route) const noexcept {
        return bytes_by_route[static_cast<std::size_t>(route)];
    }
};

/// What has been copied on a backend's streams since it was opened.
[[nodiscard]] DRVGPU_API TransferStatistics GetTransferStatistics(IBackend& backend);

/// Gives the backend's idle staging memory back. The next staged copy pins it again.
DRVGPU_API void ReleaseStaging(IBackend& backend);

}  // namespace drv_gpu_lib
