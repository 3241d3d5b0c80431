#include "backends/opencl/move_kernel.hpp"

#include <algorithm>

#include "DrvGPU/core/errors.hpp"
#include "backends/kernel/move_kernel.hpp"
#include "backends/opencl/queue.hpp"

namespace drv_gpu_lib::detail {

void ClMoveKernel::Build() {
    const ClContext& context = *kernel_context_;
    const ClApi& api = context.GetApi();
    const char* source = GetMoveKernelSource();
    cl_device_id device = context.GetDevice();
    cl_int result = CL_SUCCESS;
    const ClRef<cl_program> program(
        api.CreateProgramWithSource(context.GetContext(), 1, &source, nullptr, &result),
        {api.ReleaseProgram});
    context.Check(result, "clCreateProgramWithSource");
    context.Check(api.BuildProgram(program.get(), 1, &device, "", nullptr, nullptr),
                  "clBuildProgram");
    ClRef<cl_kernel> kernel(api.CreateKernel(program.get(), kMoveKernelName, &result),
                            {api.ReleaseKernel});
    context.Check(result, "clCreateKernel");
    std::size_t largest = 0;
    context.Check(api.GetKernelWorkGroupInfo(kernel.get(), device, CL_KERNEL_WORK_GROUP_SIZE,
                                             sizeof largest, &largest, nullptr),
                  "clGetKernelWorkGroupInfo");
    group_size_ = std::min(FloorPowerOfTwo(largest), kMoveGroupSize);
    kernel_ = std::move(kernel);
}

bool ClMoveKernel::LoadMoveKernel() {
    // Without the kernel the driver's own copies serve, and they report a lost device.
    std::call_once(built_, [&] { Succeeds([&] { Build(); }); });
    return kernel_ != nullptr;
}

bool ClMoveKernel::IsInKernelReach(const Region& region, bool written) {
    if (region.space != Space::Device) return false;
    // A foreign buffer may bar kernels from one or the other. Copies ignore that.
    const auto flags = QueryCl<cl_mem_flags>(kernel_context_->GetApi().GetMemObjectInfo,
                                             AsClMem(region), CL_MEM_FLAGS, "clGetMemObjectInfo");
    return (flags & (written ? CL_MEM_READ_ONLY : CL_MEM_WRITE_ONLY)) == 0;
}

void ClMoveKernel::LaunchMove(IQueue& queue, const MoveLaunch& launch) {
    const ClContext& context = *kernel_context_;
    const ClApi& api = context.GetApi();
    // A kernel must not write a buffer while it has a sub-buffer of it, or the other way round.
    MoveLaunch named = launch;
    const Region dst_root = context.GetRoot(launch.dst);
    const Region src_root = context.GetRoot(launch.src);
    if (dst_root.base == src_root.base && launch.dst.base != launch.src.base) {
        named.dst = dst_root;
        named.src = src_root;
    }
    const MoveShape shape = MakeMoveShape(named);
    const KernelGrid grid = ChooseGrid(shape, context.GetInfo(), group_size_);
    const std::size_t threads = std::size_t{grid.groups} * grid.group_size;

    const std::lock_guard lock(arguments_);
    cl_uint index = 0;
    // A box reads no table, and not every driver takes a null buffer.
    for (const Region& memory :
         {named.dst, named.src, named.table.base != nullptr ? named.table : named.src}) {
        context.Check(api.SetKernelArg(kernel_.get(), index++, sizeof(cl_mem),
                                       static_cast<const void*>(&memory.base)),
                      "clSetKernelArg");
    }
    context.Check(api.SetKernelArg(kernel_.get(), index, sizeof shape, &shape), "clSetKernelArg");
    dynamic_cast<ClQueue&>(queue).InOrder(
        "clEnqueueNDRangeKernel", 0, [&](cl_command_queue native) {
            return api.EnqueueNDRangeKernel(native, kernel_.get(), 1, nullptr, &threads,
                                            &group_size_, 0, nullptr, nullptr);
        });
}

}  // namespace drv_gpu_lib::detail
