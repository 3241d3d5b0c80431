// CLBlast computes in pooled buffers.

#include <clblast_c.h>

#include <vector>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu(BackendType::OPENCL);
        gpu.Initialize();
        const Buffer<float> x(gpu.GetMemoryManager(), std::vector<float>(1000, 2.0F));
        const Buffer<float> y(gpu.GetMemoryManager(), std::vector<float>(1000, 1.0F));

        cl_command_queue queue = GetCLQueue(gpu.GetBackend());
        const auto status = CLBlastSaxpy(1000, 3.0F, x->GetCLMemFor(queue), 0, 1,
                                         y->GetCLMemFor(queue), 0, 1, &queue, nullptr);

        example::Check(status == CLBlastSuccess && y.ToVector() == std::vector<float>(1000, 7.0F),
                       "y is 3x + y");
        CLBlastClearCache();
    });
}
