// The filter of filter.hpp, on cuFFT. With DrvGPU installed:
//     nvcc -std=c++17 -O2 fft_filter_cufft.cu -ldrvgpu -lcufft

#include <cufft.h>

#include <map>

#include "DrvGPU/interop/cuda.hpp"
#include "filter.hpp"

using namespace drv_gpu_lib;
using filter::kBlock;
using filter::kHop;
using filter::kOverlap;

namespace {

__global__ void Multiply(cufftComplex* blocks, const cufftComplex* spectrum) {
    cufftComplex& value = blocks[(blockIdx.x * kBlock) + threadIdx.x];
    value = cuCmulf(value, spectrum[threadIdx.x]);
}

__global__ void DropOverlap(cufftComplex* results, const cufftComplex* blocks) {
    results[(blockIdx.x * kHop) + threadIdx.x] =
        blocks[(blockIdx.x * kBlock) + kOverlap + threadIdx.x];
}

void Check(cufftResult result) {
    if (result != CUFFT_SUCCESS) throw std::runtime_error("cuFFT error " + std::to_string(result));
}

/// Transforms `blocks` blocks that begin `distance` samples apart, to blocks with no overlap.
class Plan {
public:
    Plan(cudaStream_t stream, int blocks, int distance) {
        int length = kBlock;
        Check(cufftPlanMany(&handle_, 1, &length, &length, 1, distance, &length, 1, length,
                            CUFFT_C2C, blocks));
        Check(cufftSetStream(handle_, stream));
    }
    Plan(const Plan&) = delete;
    Plan& operator=(const Plan&) = delete;
    ~Plan() { cufftDestroy(handle_); }

    void Run(cufftComplex* input, cufftComplex* output, int direction) const {
        Check(cufftExecC2C(handle_, input, output, direction));
    }

private:
    cufftHandle handle_ = 0;
};

/// A plan has scratch memory, so each stream needs its own.
struct Plans {
    Plans(cudaStream_t stream, int blocks)
        : forward(stream, blocks, kHop), inverse(stream, blocks, kBlock) {}

    Plan forward;
    Plan inverse;
};

void Filter() {
    DrvGPU gpu(BackendType::CUDA);
    gpu.Initialize();
    const DeviceGuard current(gpu.GetBackend());
    MemoryManager& memory = gpu.GetMemoryManager();
    const Buffer<filter::Sample> spectrum(memory, filter::MakeSpectrum());
    std::map<cudaStream_t, Plans> plans;

    filter::Run(memory, [&](const PipelineChunk& chunk) {
        cudaStream_t stream = GetCudaStream(chunk.stream);
        const auto blocks = static_cast<unsigned>(chunk.records / kHop);
        const Plans& own = plans.try_emplace(stream, stream, blocks).first->second;
        const Buffer<cufftComplex> work(memory, blocks * kBlock,
                                        {MemoryType::Device, chunk.stream});
        own.forward.Run(chunk.input.Data<cufftComplex>(), work.Data(), CUFFT_FORWARD);
        Multiply<<<blocks, kBlock, 0, stream>>>(work.Data(), spectrum->Data<cufftComplex>());
        own.inverse.Run(work.Data(), work.Data(), CUFFT_INVERSE);
        DropOverlap<<<blocks, kHop, 0, stream>>>(chunk.output.Data<cufftComplex>(), work.Data());
    });
}

}  // namespace

int main() {
    return filter::ReportErrors(Filter);
}
