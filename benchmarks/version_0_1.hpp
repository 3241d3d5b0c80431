#pragma once

#include <memory>

#include "tools/workloads/allocator_interface.hpp"

namespace drv_gpu_lib::benchmarks {

/// A device as an earlier version of the library has opened it. None of its types shows here.
class EarlierVersion {
public:
    virtual ~EarlierVersion() = default;

    /// Allocate and Free on a MemoryManager of its own. It takes only streams from Borrow.
    [[nodiscard]] virtual std::unique_ptr<tools::HandleAllocator> MakeAllocator() = 0;
    /// That version's Stream around a native one.
    [[nodiscard]] virtual tools::StreamHandle Borrow(tools::StreamHandle native) = 0;
};

/// Version 0.1 on the first CUDA device, or else on the CPU.
[[nodiscard]] std::shared_ptr<EarlierVersion> OpenVersion01(bool on_cuda);

}  // namespace drv_gpu_lib::benchmarks
