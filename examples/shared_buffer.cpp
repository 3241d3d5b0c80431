// Pinned memory: the host writes it in place, and the device reads it at the speed of the link.

#include <numeric>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"

int main() {
    return example::Run([] {
        drv_gpu_lib::DrvGPU gpu;
        gpu.Initialize();
        drv_gpu_lib::MemoryManager& memory = gpu.GetMemoryManager();

        const auto shared =
            memory.AllocateBuffer(256 * sizeof(float), drv_gpu_lib::MemoryType::Shared);
        auto* const values = static_cast<float*>(shared->GetDevicePointer());
        std::iota(values, values + 256, 0.0F);

        const auto device = memory.AllocateBuffer(shared->GetSize());
        float last = 0;
        const bool copied = shared->CopyToDevice(*device, shared->GetSize()) &&
                            device->CopyToHost(&last, sizeof last, 255 * sizeof last);
        example::Check(copied && last == 255, "the device got what the host wrote");
        std::cout << "The last value on " << gpu.GetDeviceInfo().name << " is " << last << ".\n";
    });
}
