// The README's example, for OpenCL.
// g++ -std=c++17 -DCL_TARGET_OPENCL_VERSION=120 quickstart_opencl.cpp -ldrvgpu -lOpenCL

#include <DrvGPU/drv_gpu.hpp>
#include <DrvGPU/interop/opencl.hpp>
#include <cstdio>
#include <vector>

int main() try {
    drv_gpu_lib::DrvGPU gpu(drv_gpu_lib::BackendType::OPENCL, 0);
    gpu.Initialize();
    cl_context context = GetCLContext(gpu.GetBackend());
    cl_command_queue queue = GetCLQueue(gpu.GetBackend());

    const char* source =
        "kernel void scale(global float* v, float f) { v[get_global_id(0)] *= f; }";
    cl_program program = clCreateProgramWithSource(context, 1, &source, nullptr, nullptr);
    clBuildProgram(program, 0, nullptr, "", nullptr, nullptr);
    cl_kernel scale = clCreateKernel(program, "scale", nullptr);

    std::vector<float> values(1 << 24, 21.0F);
    const size_t count = values.size();
    const size_t bytes = count * sizeof(float);
    auto buffer = gpu.GetMemoryManager().AllocateBuffer(bytes);  // pooled

    buffer->CopyFromHost(values.data(), bytes);  // several times the driver's speed
    const float factor = 2.0F;
    SetKernelArgument(scale, 0, *buffer);
    clSetKernelArg(scale, 1, sizeof factor, &factor);
    clEnqueueNDRangeKernel(queue, scale, 1, nullptr, &count, nullptr, 0, nullptr, nullptr);
    buffer->CopyToHost(values.data(), bytes);  // after the kernel

    clReleaseKernel(scale);
    clReleaseProgram(program);
    std::printf("%g\n", values.back());
    return values.back() == 42.0F ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
