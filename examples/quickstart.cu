#include <DrvGPU/drv_gpu.hpp>
#include <cstdio>
#include <vector>

__global__ void Scale(float* values, float factor) {
    values[(blockIdx.x * blockDim.x) + threadIdx.x] *= factor;
}

int main() try {
    drv_gpu_lib::DrvGPU gpu(drv_gpu_lib::BackendType::CUDA, 0);
    gpu.Initialize();

    std::vector<float> values(1 << 24, 21.0F);
    const size_t bytes = values.size() * sizeof(float);
    auto buffer = gpu.GetMemoryManager().AllocateBuffer(bytes);  // pooled

    buffer->CopyFromHost(values.data(), bytes);  // several times the driver's speed
    Scale<<<(1 << 24) / 256, 256>>>(buffer->Data<float>(), 2.0F);
    buffer->CopyToHost(values.data(), bytes);  // after the kernel

    std::printf("%g\n", values.back());
    return values.back() == 42.0F ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
