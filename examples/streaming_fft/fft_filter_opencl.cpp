// The filter of filter.hpp, as one OpenCL kernel. With DrvGPU installed:
//     c++ -std=c++17 -O2 fft_filter_opencl.cpp -ldrvgpu -lOpenCL

#include <memory>

#include "DrvGPU/interop/opencl.hpp"
#include "filter.hpp"

using namespace drv_gpu_lib;

namespace {

// A group filters one block. The forward transform leaves its bins in bit-reversed order, and the
// inverse takes them so.
constexpr const char* kSource = R"(
float2 times(float2 a, float2 b) { return (float2)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

float2 turn(float share) { return (float2)(cospi(share), sinpi(share)); }

__kernel void filter(__global const float2* input, __global const float2* spectrum,
                     __global float2* results) {
    __local float2 block[BLOCK];
    const int first = get_local_id(0), step = get_local_size(0);
    const size_t start = get_group_id(0) * (BLOCK - OVERLAP);
    for (int i = first; i < BLOCK; i += step) block[i] = input[start + i];
    for (int span = BLOCK / 2; span > 0; span /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = first; i < BLOCK / 2; i += step) {
            const int phase = i & (span - 1), at = 2 * i - phase;
            const float2 a = block[at], b = block[at + span];
            block[at] = a + b;
            block[at + span] = times(a - b, turn(-(float)phase / span));
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = first; i < BLOCK; i += step) {
        int bin = 0;
        for (int bit = 1; bit < BLOCK; bit *= 2) bin = 2 * bin + ((i & bit) != 0);
        block[i] = times(block[i], spectrum[bin]);
    }
    for (int span = 1; span < BLOCK; span *= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = first; i < BLOCK / 2; i += step) {
            const int phase = i & (span - 1), at = 2 * i - phase;
            const float2 a = block[at], b = times(block[at + span], turn((float)phase / span));
            block[at] = a + b;
            block[at + span] = a - b;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = OVERLAP + first; i < BLOCK; i += step) results[start + i - OVERLAP] = block[i];
})";

void Check(cl_int result) {
    if (result != CL_SUCCESS) throw std::runtime_error("OpenCL error " + std::to_string(result));
}

std::shared_ptr<_cl_kernel> BuildKernel(const IBackend& backend) {
    const char* source = kSource;
    cl_int result = CL_SUCCESS;
    cl_program program =
        clCreateProgramWithSource(GetCLContext(backend), 1, &source, nullptr, &result);
    Check(result);
    const std::shared_ptr<_cl_program> owner(program, clReleaseProgram);
    const std::string sizes = "-DBLOCK=" + std::to_string(filter::kBlock) +
                              " -DOVERLAP=" + std::to_string(filter::kOverlap);
    Check(clBuildProgram(program, 0, nullptr, sizes.c_str(), nullptr, nullptr));
    cl_kernel kernel = clCreateKernel(program, "filter", &result);
    Check(result);
    return {kernel, clReleaseKernel};
}

void Filter() {
    DrvGPU gpu(BackendType::OPENCL);
    gpu.Initialize();
    const std::shared_ptr<_cl_kernel> kernel = BuildKernel(gpu.GetBackend());
    const Buffer<filter::Sample> spectrum(gpu.GetMemoryManager(), filter::MakeSpectrum());
    SetKernelArgument(kernel.get(), 1, *spectrum);

    filter::Run(gpu.GetMemoryManager(), [&](const PipelineChunk& chunk) {
        SetKernelArgument(kernel.get(), 0, chunk.input, chunk.stream);
        SetKernelArgument(kernel.get(), 2, chunk.output, chunk.stream);
        const std::size_t group = 256;
        const std::size_t threads = chunk.records / filter::kHop * group;
        Check(clEnqueueNDRangeKernel(GetCLQueue(chunk.stream), kernel.get(), 1, nullptr, &threads,
                                     &group, 0, nullptr, nullptr));
    });
}

}  // namespace

int main() {
    return filter::ReportErrors(Filter);
}
