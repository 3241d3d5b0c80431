// The program of docs/guide.md. It makes three common mistakes, which its report names.

#include <cstdio>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

using namespace drv_gpu_lib;  // NOLINT(google-build-using-namespace)

int main() try {
    DrvGPU gpu(BackendType::AUTO, 0);
    gpu.Initialize();
    MemoryManager& memory = gpu.GetMemoryManager();

    const ScopedTag setup("weights");
    const auto weights = memory.AllocateBuffer(64 * kMiB);
    const std::vector<char> frame(4 * kMiB, 1);
    std::vector<std::shared_ptr<IMemoryBuffer>> history;

    for (int step = 0; step < 100; ++step) {
        const ScopedTag input("frames");
        const auto on_device = memory.AllocateBuffer(frame.size());
        Copy(*on_device, frame.data(), frame.size());

        const ScopedTag update("settings");
        for (std::size_t i = 0; i < 16; ++i) Copy({*weights, i * kMiB}, &step, sizeof step);

        const ScopedTag kept("history");
        history.push_back(memory.AllocateBuffer(kMiB));
        Copy(*history.back(), *on_device, kMiB);
    }
    memory.PrintStatistics();

    char last = 0;
    Copy(&last, *history.back(), 1);
    return last == frame.front() ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
