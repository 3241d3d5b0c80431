// Wraps a cl_mem that another library made.

#include <CL/cl.h>

#include <memory>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"

int main() {
    return example::Run([] {
        drv_gpu_lib::DrvGPU gpu(drv_gpu_lib::BackendType::OPENCL, 0);
        gpu.Initialize();
        const std::vector<int> numbers(256, 7);
        const std::size_t bytes = numbers.size() * sizeof(int);

        auto* const context = static_cast<cl_context>(gpu.GetBackend().GetNativeContext());
        const std::unique_ptr<_cl_mem, decltype(&clReleaseMemObject)> theirs(
            clCreateBuffer(context, CL_MEM_READ_WRITE, bytes, nullptr, nullptr),
            clReleaseMemObject);
        {
            drv_gpu_lib::ExternalCLBufferAdapter adapter(&gpu.GetBackend(), theirs.get(), bytes,
                                                         /*take_ownership=*/false);
            example::Check(adapter.CopyFromHost(numbers.data(), bytes), "the copy worked");
            adapter.Wait();
        }

        std::vector<int> back(numbers.size());
        clEnqueueReadBuffer(static_cast<cl_command_queue>(gpu.GetBackend().GetNativeQueue()),
                            theirs.get(), CL_TRUE, 0, bytes, back.data(), 0, nullptr, nullptr);
        example::Check(back == numbers, "the owner reads what the adapter wrote");
        std::cout << "The buffer outlived its adapter, and holds " << back.front() << ".\n";
    });
}
