// What test_torch.py needs of the C++ side: a tensor to hand out, and a way to take one in.

#include <numeric>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/dlpack.hpp"

using namespace drv_gpu_lib;

namespace {

const DrvGPU& GetGpu() {
    static const DrvGPU gpu(CreateBackend(BackendType::CUDA));
    return gpu;
}

}  // namespace

extern "C" {

/// The numbers 0 to 11, as the transpose of 4 rows of 3.
DLManagedTensor* Export(void* consumer, void** address) {
    std::vector<float> numbers(12);
    std::iota(numbers.begin(), numbers.end(), 0.0F);
    const Buffer<float> buffer(GetGpu().GetMemoryManager(), numbers);
    *address = buffer.Data();
    return ToDLPack(buffer.Share(), {GetDLDataType<float>(), {3, 4}, {1, 3}},
                    {StreamRef::FromNative(consumer)});
}

float ImportAndSum(DLManagedTensor* tensor, void** address) {
    const ImportedTensor imported = FromDLPack(GetGpu().GetBackend(), tensor);
    *address = imported.buffer->Data();
    const std::vector<float> numbers = BufferView<float>(*imported.buffer).ToVector();
    return std::accumulate(numbers.begin(), numbers.end(), 0.0F);
}

std::size_t CountLiveBuffers() {
    GetGpu().Synchronize();
    return GetGpu().GetMemoryManager().GetAllocationCount();
}

}  // extern "C"
