// Does each thing that has a range, after a line that names it.

#include <cstdio>
#include <optional>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

int main() try {
    using namespace drv_gpu_lib;  // NOLINT(google-build-using-namespace)
    TransferOptions staged;
    staged.threads = 1;
    staged.always_stage = true;
    SetTransferOptions(staged);
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    MemoryManager& memory = gpu.GetMemoryManager();
    std::vector<char> host(kMiB);

    std::puts("step tags");
    std::optional<ScopedTag> first(std::in_place, "100%s");
    std::optional<ScopedTag> second(std::in_place, "second");
    first.reset();
    second.reset();
    std::puts("step miss");
    auto buffer = memory.AllocateBuffer(host.size());
    std::puts("step hit");
    buffer.reset();
    buffer = memory.AllocateBuffer(host.size());
    std::puts("step upload");
    const Event done = CopyAsync(*buffer, host.data(), host.size());
    std::puts("step wait");
    done.Wait();
    memory.Synchronize();
    std::puts("step download");
    buffer->CopyToHost(host.data(), host.size());
    std::puts("step trim");
    buffer.reset();
    memory.Trim();
    std::puts("step exit");
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
