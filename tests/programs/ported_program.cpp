// Programs that are right on the CUDA runtime's own calls, ported line by line. Each runs in a
// process of its own, since what matters for some is how they end.

#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <cuda_runtime_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <map>

#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/device_guard.hpp"
#include "examples/example.hpp"
#include "tests/support/test_kernels.hpp"

namespace {

using namespace drv_gpu_lib;
using example::Check;
using tools::KernelArgument;

constexpr std::size_t kWords = 1024;
constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);
/// Some tens of milliseconds.
constexpr std::uint32_t kSpins = 3'000'000;

struct Program {
    explicit Program(DrvGPU device = DrvGPU()) : gpu(std::move(device)) {
        gpu.Initialize();
        kernels = test::CompileTestKernels(gpu.GetBackend());
    }

    void Set(void* words, std::uint32_t value, std::uint32_t spins, cudaStream_t stream) const {
        kernels->Run("set_slowly", {1, stream, 1},
                     {KernelArgument::Memory(words), kWords, value, spins, 0U});
    }
    [[nodiscard]] MemoryManager& Memory() const { return gpu.GetMemoryManager(); }

    DrvGPU gpu;
    std::unique_ptr<tools::Kernels> kernels;
};

cudaStream_t CreateStream() {
    cudaStream_t stream = nullptr;
    Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess,
          "a stream was made");
    return stream;
}

bool Holds(const void* words, std::uint32_t value) {
    std::vector<std::uint32_t> host(kWords);
    Check(cudaMemcpy(host.data(), words, kBytes, cudaMemcpyDefault) == cudaSuccess, "the copy ran");
    return host == std::vector(kWords, value);
}

void FreeUnderAKernel() {
    const Program program;
    for (int round = 0; round < 4; ++round) {
        cudaStream_t late = CreateStream();
        program.Set(program.Memory().AllocateBuffer(kBytes)->Data(), 1, kSpins, late);
        cudaStreamDestroy(late);
        const auto next = program.Memory().AllocateBuffer(kBytes);
        program.Set(next->Data(), 2, 0, cudaStreamLegacy);
        cudaDeviceSynchronize();
        Check(Holds(next->Data(), 2), "the next owner's words are its own");
    }
}

void UsePerThreadStreams() {
    const Program program;
    const auto work = [&](std::uint32_t value, cudaStream_t zero) {
        const DeviceGuard current(program.gpu.GetBackend());
        for (int round = 0; round < 12; ++round) {
            const auto allocate = [&] {
                return round % 2 == 0 ? program.Memory().AllocateBuffer(kBytes)
                                      : program.Memory().AllocateBuffer(kBytes, zero);
            };
            program.Set(allocate()->Data(), 0, kSpins / 4, cudaStreamPerThread);
            std::this_thread::sleep_for(std::chrono::milliseconds(value));
            const auto kept = allocate();
            program.Set(kept->Data(), value, 0, cudaStreamPerThread);
            std::this_thread::sleep_for(std::chrono::milliseconds(30));
            Check(Holds(kept->Data(), value), "a thread's words are its own");
        }
    };
    auto other = std::async(std::launch::async, work, 1, nullptr);
    work(2, nullptr);
    other.get();
}

void DestroyStreamsFirst() {
    cudaStream_t stream = CreateStream();
    const Program program;
    const Program adopting(
        DrvGPU(AdoptBackend(program.gpu.GetBackend().GetType(), 0, {nullptr, nullptr, stream})));
    MemoryManager& memory = program.Memory();
    const Stream borrowed = Stream::Borrow(memory.GetBackend(), stream);
    const std::array buffers = {memory.AllocateBuffer(kBytes, stream),
                                memory.AllocateBuffer(kBytes, borrowed),
                                memory.AllocateBuffer(kBytes)};
    const auto copied = memory.AllocateBuffer(kBytes);
    const auto adopted = adopting.Memory().AllocateBuffer(kBytes);
    void* const raw = memory.Allocate(kBytes, stream);
    for (const auto& buffer : buffers) program.Set(buffer->Data(stream), 3, kSpins, stream);
    CopyAsync(*copied, *buffers[0], kBytes, stream);
    FillAsync(*adopted, kBytes, 1U);
    program.Set(raw, 3, 0, stream);
    cudaStreamDestroy(stream);

    std::uint32_t word = 0;
    Copy(&word, *copied, sizeof word);
    Check(word == 3, "a copy comes after the work of the stream that has gone");
    buffers[1]->Wait();
    Check(Holds(buffers[1]->Data(), 3), "so does a wait");
    memory.Free(raw);
}

void ResetTheDeviceFirst() {
    DrvGPU gpu;
    gpu.Initialize();
    MemoryManager& memory = gpu.GetMemoryManager();
    const Stream stream(gpu.GetBackend());
    const auto device = memory.AllocateBuffer(kMiB, stream);
    const auto pinned = memory.AllocateBuffer(4 * kMiB, MemoryType::Shared);
    const GPUBuffer unpooled(&gpu.GetBackend(), kMiB);
    const Event copied = CopyAsync(*device, *pinned, kMiB, stream);
    static_cast<void>(memory.AllocateBuffer(kMiB)->Data());
    FramePipeline pipeline(
        memory, [](const PipelineChunk& /*chunk*/) {},
        [](const void* /*results*/, std::size_t /*bytes*/) {});
    pipeline.Push(pinned->Data(), kBytes);
    Check(cudaDeviceReset() == cudaSuccess, "the device was reset");
}

void ReadPinnedMemoryInAChild() {
    const Program program;
    for (const std::size_t bytes : {kBytes, 64 * kMiB}) {
        const auto pinned = program.Memory().AllocateBuffer(bytes, MemoryType::Shared);
        auto* const words = pinned->Data<std::uint32_t>();
        program.Set(words, 5, 0, cudaStreamLegacy);
        pinned->Wait();
        const pid_t child = fork();
        if (child == 0) _exit(words[kWords - 1] == 5 ? 0 : 1);
        int status = 1;
        Check(waitpid(child, &status, 0) == child && status == 0, "the child has read it");
        words[0] = 6;
        program.kernels->Run("add", {1}, {KernelArgument::Memory(words), std::size_t{1}, 1U});
        pinned->Wait();
        Check(words[0] == 7, "the parent and the device still share it");
    }
}

}  // namespace

int main() {
    const std::map<std::string, void (*)()> programs = {
        {"a free under a kernel", FreeUnderAKernel},
        {"per-thread streams", UsePerThreadStreams},
        {"streams destroyed first", DestroyStreamsFirst},
        {"the device reset first", ResetTheDeviceFirst},
        {"a forked child", ReadPinnedMemoryInAChild}};
    int result = 0;
    for (const auto& [name, program] : programs) {
        const pid_t child = fork();
        if (child == 0) return example::Run(program);
        int status = 1;
        waitpid(child, &status, 0);
        if (WIFEXITED(status) && WEXITSTATUS(status) == 77) return 77;
        if (status == 0) continue;
        std::cerr << name << ": wait status " << status << '\n';
        result = 1;
    }
    return result;
}
