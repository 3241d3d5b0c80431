// The calls of interop/opencl.hpp, which need the ICD loader linked, refuse memory of another
// context.

#include <iostream>
#include <memory>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"

namespace {

using namespace drv_gpu_lib;

template <typename Call>
void ExpectRefusal(const std::string& what, Call call) {
    try {
        call();
    } catch (const InvalidArgument& error) {
        if (std::string(error.what()).find("another context") != std::string::npos) return;
        throw;
    }
    throw std::runtime_error(what + " of another context was accepted");
}

void Run() {
    DrvGPU own(BackendType::OPENCL);
    DrvGPU other(BackendType::OPENCL);
    own.Initialize();
    other.Initialize();
    const char* source = "__kernel void mark(__global int* word) { *word = 7; }";
    const std::shared_ptr<_cl_program> program(
        clCreateProgramWithSource(GetCLContext(own.GetBackend()), 1, &source, nullptr, nullptr),
        clReleaseProgram);
    clBuildProgram(program.get(), 0, nullptr, "", nullptr, nullptr);
    const std::shared_ptr<_cl_kernel> kernel(clCreateKernel(program.get(), "mark", nullptr),
                                             clReleaseKernel);
    const Buffer<int> right(own.GetMemoryManager(), std::vector{0});
    SetKernelArgument(kernel.get(), 0, *right);

    const DeviceInfo& info = other.GetBackend().GetDeviceInfo();
    for (const MemoryType type : info.memory_types) {
        if (type == MemoryType::Host) continue;
        const auto wrong = other.GetMemoryManager().AllocateBuffer(sizeof(int), type);
        ExpectRefusal(ToString(type), [&] { SetKernelArgument(kernel.get(), 0, *wrong); });
    }
    const auto foreign = other.GetMemoryManager().AllocateBuffer(sizeof(int));
    ExternalCLBufferAdapter adapter(&own.GetBackend(), foreign->GetCLMem(), sizeof(int));
    ExpectRefusal("a wrapped cl_mem", [&] { SetKernelArgument(kernel.get(), 0, adapter); });
    if (info.Supports(MemoryType::SVM)) {
        Arena arena(other.GetMemoryManager(), MemoryType::SVM);
        const auto node = MakeUnique<int>(arena, 1);
        ExpectRefusal("an arena", [&] { DeclareToKernel(kernel.get(), ArenaAccess(arena)); });
    }

    const std::size_t one = 1;
    clEnqueueNDRangeKernel(GetCLQueue(own.GetBackend()), kernel.get(), 1, nullptr, &one, nullptr, 0,
                           nullptr, nullptr);
    if (right.ToVector() != std::vector{7})
        throw std::runtime_error("a refusal changed the argument");
}

}  // namespace

int main() {
    try {
        if (ProbeBackend(BackendType::OPENCL).devices.empty()) return 77;
        Run();
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
