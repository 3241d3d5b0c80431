// Shared virtual memory: the host and a kernel use the same pointer.

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu;
        gpu.Initialize();
        if (!SVMBuffer::IsSupported(&gpu.GetBackend())) throw Unsupported("the device has no SVM");
        const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), R"(
            KERNEL void twice(GLOBAL float* value) { if (GLOBAL_ID == 0) *value *= 2; })");

        const auto svm = gpu.GetMemoryManager().AllocateSVM(1024);
        auto* const value = svm->Data<float>();
        *value = 21;
        {
            const DeviceAccess access(*svm);
            kernels->Run("twice", {1}, {*svm});
        }
        example::Check(*value == 42, "the host sees the kernel's write");
        std::cout << *value << ", through " << ToString(svm->GetSVMType()) << " SVM\n";
    });
}
