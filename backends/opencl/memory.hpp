#pragma once

#include <memory>

#include "DrvGPU/core/allocation.hpp"
#include "backends/opencl/context.hpp"

namespace drv_gpu_lib::detail {

class ClGraveyard;

/// Makes the five memory types out of what an OpenCL device offers.
class ClMemory {
public:
    explicit ClMemory(std::shared_ptr<ClContext> context);
    ClMemory(const ClMemory&) = delete;
    ClMemory& operator=(const ClMemory&) = delete;
    ~ClMemory();

    [[nodiscard]] Allocation Allocate(const AllocationRequest& request);
    /// Gives foreign SVM, which starts on the device's side, a mapping.
    [[nodiscard]] Allocation WrapSvm(void* pointer, std::size_t bytes);
    /// A Device buffer that is made over host memory, and keeps it.
    [[nodiscard]] Allocation WrapHostPages(const Allocation& pages);

private:
    using CreateBufferNv = cl_mem (*)(cl_context, cl_mem_flags, cl_bitfield, std::size_t, void*,
                                      cl_int*);

    [[nodiscard]] Allocation AllocateBuffer(std::size_t bytes);
    [[nodiscard]] Allocation AllocateShared(const AllocationRequest& request);
    [[nodiscard]] Allocation AllocateSvm(const AllocationRequest& request, bool fine_grain);
    [[nodiscard]] ClRef<cl_mem> CreateBufferOver(const Allocation& storage);

    std::shared_ptr<ClContext> context_;
    std::shared_ptr<ClGraveyard> graveyard_;
    CreateBufferNv create_buffer_nv_ = nullptr;
};

}  // namespace drv_gpu_lib::detail
