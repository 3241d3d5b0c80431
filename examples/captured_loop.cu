// A loop that allocates its temporaries is captured once as a CUDA graph, and replayed.

#include <thrust/execution_policy.h>
#include <thrust/scan.h>

#include <string>
#include <utility>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/thrust.hpp"
#include "example.hpp"

using namespace drv_gpu_lib;

constexpr unsigned kCount = 1 << 20;

__global__ void AddOne(int* out, const int* in) {
    const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
    out[i] = in[i] + 1;
}

void CheckCuda(cudaError_t result) {
    example::Check(result == cudaSuccess,
                   std::string("CUDA succeeded: ") + cudaGetErrorString(result));
}

int main() {
    return example::Run([] {
        DrvGPU gpu(BackendType::CUDA, 0);
        gpu.Initialize();
        MemoryManager& memory = gpu.GetMemoryManager();
        const Stream stream(gpu.GetBackend());
        const auto native = stream.GetNative<cudaStream_t>();
        const Buffer<int> input(memory, kCount);

        CheckCuda(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal));
        Buffer<int> values(memory, kCount, {MemoryType::Device, stream});
        CopyAsync(values, input, input.GetSize(), stream);
        for (int layer = 0; layer < 100; ++layer) {
            Buffer<int> next(memory, kCount, {MemoryType::Device, stream});
            AddOne<<<kCount / 256, 256, 0, native>>>(next.Data(), values.Data());
            values = std::move(next);  // The old block serves the next layer.
        }
        ThrustScratch scratch(memory, stream);
        thrust::inclusive_scan(thrust::cuda::par_nosync(scratch).on(native), values.Data(),
                               values.Data() + kCount, values.Data());
        cudaGraph_t graph = nullptr;
        CheckCuda(cudaStreamEndCapture(native, &graph));

        cudaGraphExec_t instance = nullptr;
        CheckCuda(cudaGraphInstantiateWithFlags(&instance, graph, 0));
        for (int request = 0; request < 3; ++request) {
            input.Fill(request);
            CheckCuda(cudaGraphLaunch(instance, native));
            int total = 0;
            Copy(&total, values.View(kCount - 1, 1), sizeof total);
            example::Check(total == (request + 100) * static_cast<int>(kCount),
                           "each replay used its input");
        }
        example::Check(memory.GetReservedMemory() <= 4 * input.GetSize(),
                       "100 layers took turns with two blocks");
        memory.PrintStatistics();
        CheckCuda(cudaGraphExecDestroy(instance));
        CheckCuda(cudaGraphDestroy(graph));
    });
}
