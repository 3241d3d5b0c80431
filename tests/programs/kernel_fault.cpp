// A real kernel's fault ruins its process's context, so it has a process of its own.

#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "examples/example.hpp"
#include "tools/workloads/kernels.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu;
        gpu.Initialize();
        MemoryManager& memory = gpu.GetMemoryManager();
        const auto kernels = tools::Kernels::Compile(
            gpu.GetBackend(), "KERNEL void stray(GLOBAL u32* nowhere) { *nowhere = 1; }");
        const Stream stream(gpu.GetBackend());
        const auto pinned = memory.AllocateBuffer(kMiB, {MemoryType::Shared, stream});
        const auto buffer = memory.AllocateBuffer(16 * kMiB);
        std::vector<char> host(buffer->GetSize());
        Copy(*buffer, host.data(), host.size());

        kernels->Run("stray", {1}, {tools::KernelArgument::Memory(nullptr)});
        for (const std::size_t bytes : {host.size(), std::size_t{4}}) {
            example::Check(!buffer->CopyToHost(host.data(), bytes), "a copy fails");
            example::Check(GetLastError().find("(700)") != std::string::npos,
                           "it names the illegal address");
        }
        example::Check(buffer->IsReady(), "polling ends");
        example::Check(memory.GetAllocationCount() == 2, "the counters hold");
    });
}
