#pragma once

#include <memory>
#include <string>

#include "DrvGPU/core/backends.hpp"
#include "tests/support/fake_gpu.hpp"
#include "tools/workloads/kernels.hpp"

// The CUDA and HIP backends over a fake::Gpu each. Every call can also be failed through FaultPlan.

namespace drv_gpu_lib::test::fake {

/// A vendor's API over a Gpu, and what an application would do with that API by itself.
struct Driver {
    Gpu& gpu;
    std::shared_ptr<IBackend> (*open)(int index, const ExternalHandles* handles);
    /// The calling thread's device. On CUDA, -1 stands for no context.
    int (*get_current)();
    void (*set_current)(int device);
    /// Reads and clears the thread's last error. Null on CUDA, whose driver has none.
    int (*take_last_error)();
};

/// Each is null if the vendor's headers are missing.
[[nodiscard]] const Driver* FindCuda();
[[nodiscard]] const Driver* FindHip();

/// The driver of "FakeCUDA" or "FakeHIP", and null for any other target.
[[nodiscard]] inline const Driver* FindDriver(const std::string& target) {
    if (target == "FakeCUDA") return FindCuda();
    return target == "FakeHIP" ? FindHip() : nullptr;
}

/// The test kernels on one device. A spin of "set_slowly" takes a microsecond.
[[nodiscard]] std::unique_ptr<tools::Kernels> MakeKernels(Gpu& gpu, int device);

}  // namespace drv_gpu_lib::test::fake
