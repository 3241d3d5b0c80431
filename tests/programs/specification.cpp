// The specification's four examples, each with a kernel that doubles its data, and a bare `new`.

#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"
#include "examples/example.hpp"
#include "tools/workloads/kernels.hpp"

namespace {

using namespace drv_gpu_lib;
using example::Check;

constexpr std::size_t kCount = 256;
constexpr std::size_t kBytes = kCount * sizeof(float);

class Doubler {
public:
    explicit Doubler(IBackend& backend) : backend_(backend) {
        if (backend.GetType() != BackendType::OPENCL) {
            kernels_ = tools::Kernels::Compile(
                backend,
                "KERNEL void twice(GLOBAL float* v) { if (GLOBAL_ID < 256) v[GLOBAL_ID] *= 2; }");
            return;
        }
        const char* source = "__kernel void twice(__global float* v) { v[get_global_id(0)] *= 2; }";
        const std::shared_ptr<_cl_program> program(
            clCreateProgramWithSource(GetCLContext(backend), 1, &source, nullptr, nullptr),
            clReleaseProgram);
        clBuildProgram(program.get(), 0, nullptr, "", nullptr, nullptr);
        kernel_ = {clCreateKernel(program.get(), "twice", nullptr), clReleaseKernel};
    }

    void Run(IMemoryBuffer& buffer, StreamRef stream = {}) const {
        if (kernels_) return RunOnRaw(buffer.Data(stream), stream);
        SetKernelArgument(kernel_.get(), 0, buffer, stream);
        Enqueue(stream);
    }
    void RunOnRaw(void* memory, StreamRef stream = {}) const {
        if (kernels_)
            return kernels_->Run("twice", {kCount, GetHandle(stream)},
                                 {tools::KernelArgument::Memory(memory)});
        clSetKernelArg(kernel_.get(), 0, sizeof(cl_mem), static_cast<const void*>(&memory));
        Enqueue(stream);
    }

private:
    [[nodiscard]] void* GetHandle(StreamRef stream) const {
        return stream.IsDefault() ? backend_.GetNativeQueue()
                                  : stream.Resolve(backend_)->GetQueue().GetNative();
    }
    void Enqueue(StreamRef stream) const {
        Check(
            clEnqueueNDRangeKernel(static_cast<cl_command_queue>(GetHandle(stream)), kernel_.get(),
                                   1, nullptr, &kCount, nullptr, 0, nullptr, nullptr) == CL_SUCCESS,
            "the kernel was launched");
    }

    IBackend& backend_;
    std::unique_ptr<tools::Kernels> kernels_;
    std::shared_ptr<_cl_kernel> kernel_;
};

void UseRawMemory(DrvGPU& gpu, const Doubler& doubler) {
    std::vector<float> values(kCount, 21);
    void* const data = gpu.GetMemoryManager().Allocate(kBytes);
    gpu.GetBackend().MemcpyHostToDevice(data, values.data(), kBytes);
    doubler.RunOnRaw(data);
    gpu.Synchronize();
    gpu.GetBackend().MemcpyDeviceToHost(values.data(), data, kBytes);
    gpu.GetMemoryManager().Free(data);
    Check(values == std::vector<float>(kCount, 42), "raw memory is doubled");
}

void UseOnePointer(DrvGPU& gpu, const Doubler& doubler, MemoryType type) {
    const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes, type);
    auto* const values = static_cast<float*>(buffer->GetDevicePointer());
    const Stream stream(gpu.GetBackend());
    float copied = 42;
    const std::vector<std::function<void()>> waits = {
        [&] { buffer->Wait(); },
        [&] { gpu.Synchronize(); },
        [&] { buffer->Map(); },
        [&] { buffer->CopyToHost(&copied, sizeof copied); },
        [&] {
            while (!buffer->IsReady()) {
            }
        },
        [&] { stream.Synchronize(); }};
    for (const auto& wait : waits) {
        std::fill_n(values, kCount, 21);
        doubler.Run(*buffer, &wait == &waits.back() ? StreamRef(stream) : StreamRef());
        wait();
        if (values[0] == 42 && values[kCount - 1] == 42 && copied == 42 &&
            buffer->GetMappedPointer() == values)
            continue;
        throw std::runtime_error(std::string(ToString(type)) + " memory holds " +
                                 std::to_string(values[0]) + " after wait " +
                                 std::to_string(&wait - waits.data()));
    }
}

/// The wait for a Stream ends a loan however the launch named that stream, if at all.
void UseOnAStream(DrvGPU& gpu, const Doubler& doubler, MemoryType type) {
    const Stream stream(gpu.GetBackend());
    const Stream other(gpu.GetBackend());
    const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes, type);
    auto* const values = buffer->Data<float>();
    std::fill_n(values, kCount, 21);
    doubler.Run(*buffer, StreamRef::FromNative(stream.GetNative()));
    stream.Synchronize();
    Check(values[0] == 42, "the host sees the write of a kernel on a bare handle");

    const Buffer<float> sevens(gpu.GetMemoryManager(), std::vector<float>(kCount, 7));
    doubler.Run(*buffer, stream);
    other.WaitFor(stream.Record());
    CopyAsync(*buffer, sevens, kBytes, other);
    stream.Synchronize();
    other.Synchronize();
    Check(values[0] == 7, "the host sees a copy on a second stream");
}

void UseForeignMemory(DrvGPU& gpu, const Doubler& doubler) {
    IBackend& backend = gpu.GetBackend();
    void* const foreign = backend.Allocate(kBytes);
    std::shared_ptr<IMemoryBuffer> adapter;
    if (backend.GetType() == BackendType::OPENCL) {
        adapter = std::make_shared<ExternalCLBufferAdapter>(&backend, static_cast<cl_mem>(foreign),
                                                            kBytes, false);
    } else {
        adapter = std::make_shared<ExternalPointerAdapter>(&backend, foreign, kBytes);
    }
    std::vector<float> values(kCount, 21);
    adapter->CopyFromHost(values.data(), kBytes);
    doubler.RunOnRaw(foreign);
    adapter->Wait();
    adapter->CopyToHost(values.data(), kBytes);
    adapter.reset();
    backend.Free(foreign);
    Check(values == std::vector<float>(kCount, 42), "foreign memory is doubled");
}

}  // namespace

int main() {
    return example::Run([] {
        DrvGPU gpu;
        gpu.Initialize();
        const Doubler doubler(gpu.GetBackend());
        const DeviceInfo& info = gpu.GetBackend().GetDeviceInfo();
        // NVIDIA's OpenCL refuses a cl_mem for an argument that was once an SVM pointer.
        UseRawMemory(gpu, doubler);
        UseForeignMemory(gpu, doubler);
        for (const MemoryType type : {MemoryType::Shared, MemoryType::SVM, MemoryType::Unified}) {
            if (!info.Supports(type)) continue;
            UseOnePointer(gpu, doubler, type);
            UseOnAStream(gpu, doubler, type);
        }
        if (!info.Supports(MemoryType::Unified)) return;
        Check(&GetDefaultArena().GetBackend() == &gpu.GetBackend(),
              "a bare new is on the program's device");
    });
}
