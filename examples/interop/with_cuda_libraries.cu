// cuBLAS, cuFFT, Thrust and cuda::mr, all in pooled memory.

#include <cublas_v2.h>
#include <cufft.h>
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <vector>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/cuda.hpp"
#include "DrvGPU/interop/cuda_memory_resource.hpp"
#include "DrvGPU/interop/thrust.hpp"

using namespace drv_gpu_lib;

namespace {

void Multiply(MemoryManager& memory, const Stream& stream) {
    const Buffer<float> a(memory, std::vector<float>(64 * 64, 0.5F));
    const Buffer<float> product(memory, 64 * 64);
    const float one = 1;
    const float zero = 0;
    cublasHandle_t blas = nullptr;
    cublasCreate(&blas);
    cublasSetStream(blas, GetCudaStream(stream));
    cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, 64, 64, 64, &one, a.Data(stream), 64,
                a.Data(stream), 64, &zero, product.Data(stream), 64);
    example::Check(product.ToVector() == std::vector<float>(64 * 64, 16.0F),
                   "cuBLAS squared the matrix");
    cublasDestroy(blas);
}

void Transform(MemoryManager& memory, const Stream& stream) {
    const Buffer<cufftComplex> signal(memory, std::vector<cufftComplex>(1024, {1, 0}));
    cufftHandle plan = 0;
    cufftPlan1d(&plan, 1024, CUFFT_C2C, 1);
    cufftSetStream(plan, GetCudaStream(stream));
    cufftExecC2C(plan, signal.Data(stream), signal.Data(stream), CUFFT_FORWARD);
    const std::vector<cufftComplex> spectrum = signal.ToVector();
    example::Check(spectrum[0].x == 1024 && spectrum[1].x == 0, "cuFFT found the constant");
    cufftDestroy(plan);
}

void Sort(MemoryManager& memory) {
    const std::size_t before = memory.GetTotalAllocatedBytes();
    thrust::device_vector<int, ThrustAllocator<int>> keys(1 << 20, ThrustAllocator<int>(memory));
    thrust::sequence(keys.begin(), keys.end(), 1 << 20, -1);
    ThrustScratch scratch(memory);
    thrust::sort(thrust::cuda::par(scratch), keys.begin(), keys.end());
    example::Check(keys.front() == 1 && keys.back() == 1 << 20, "Thrust sorted the keys");
    example::Check(memory.GetTotalAllocatedBytes() - before >= 8 * kMiB,
                   "keys and scratch were pooled");
}

void UseResource(MemoryManager& memory, const Stream& stream) {
    CudaMemoryResource pool(memory);
#if CCCL_VERSION >= 3001000
    cuda::mr::resource_ref<cuda::mr::device_accessible> resource(pool);
    void* const block = resource.allocate(GetCudaStream(stream), 1000, 4096);
    example::Check(memory.Owns(block), "the resource draws on the pool");
    resource.deallocate(GetCudaStream(stream), block, 1000, 4096);
#else
    cuda::mr::async_resource_ref<cuda::mr::device_accessible> resource(pool);
    void* const block = resource.allocate_async(1000, 4096, GetCudaStream(stream));
    example::Check(memory.Owns(block), "the resource draws on the pool");
    resource.deallocate_async(block, 1000, 4096, GetCudaStream(stream));
#endif
    pool.deallocate(pool.allocate(1000), 1000);
}

}  // namespace

int main() {
    return example::Run([] {
        DrvGPU gpu(BackendType::CUDA);
        gpu.Initialize();
        const DeviceGuard current(gpu.GetBackend());
        const Stream stream(gpu.GetBackend());
        Multiply(gpu.GetMemoryManager(), stream);
        Transform(gpu.GetMemoryManager(), stream);
        Sort(gpu.GetMemoryManager());
        UseResource(gpu.GetMemoryManager(), stream);
        example::Check(gpu.GetMemoryManager().GetAllocationCount() == 0, "everything was freed");
    });
}
