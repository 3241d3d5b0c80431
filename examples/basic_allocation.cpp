// Raw device memory: allocate, copy in and out, free.
// DRVGPU_BACKEND picks the backend, here and in the other examples.

#include <numeric>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"

int main() {
    return example::Run([] {
        drv_gpu_lib::DrvGPU gpu(drv_gpu_lib::BackendType::AUTO, 0);
        gpu.Initialize();
        drv_gpu_lib::MemoryManager& memory = gpu.GetMemoryManager();

        std::vector<float> samples(1024);
        std::iota(samples.begin(), samples.end(), 0.0F);
        const std::size_t bytes = samples.size() * sizeof(float);

        void* const on_device = memory.Allocate(bytes);
        gpu.GetBackend().MemcpyHostToDevice(on_device, samples.data(), bytes);
        gpu.Synchronize();
        std::vector<float> back(samples.size());
        gpu.GetBackend().MemcpyDeviceToHost(back.data(), on_device, bytes);
        memory.Free(on_device);

        example::Check(back == samples, "the samples came back");
        memory.PrintStatistics();
    });
}
