// A kernel looks up a few entries of a large table where it lies, in pinned host memory.

#include <numeric>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu;
        gpu.Initialize();
        const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), R"(
            KERNEL void look_up(GLOBAL const u32* table, GLOBAL u32* keys) {
                keys[GLOBAL_ID] = table[keys[GLOBAL_ID]];
            })");

        const Buffer<std::uint32_t> table(gpu.GetMemoryManager(), 1 << 22, MemoryType::Shared);
        const Buffer<std::uint32_t> keys(gpu.GetMemoryManager(), 256, MemoryType::Shared);
        std::iota(table.Data(), table.Data() + table.GetCount(), 1000U);
        for (std::uint32_t i = 0; i < 256; ++i) keys.Data()[i] = i * 9973;

        {
            const DeviceAccess table_access(*table);
            const DeviceAccess keys_access(*keys);
            kernels->Run("look_up", {keys.GetCount()}, {*table, *keys});
        }
        const Mapping<std::uint32_t> found = keys.Map();
        for (std::uint32_t i = 0; i < 256; ++i)
            example::Check(found[i] == 1000 + (i * 9973), "each key was looked up");
        std::cout << "Looked up 256 of " << table.GetCount() << " entries in place.\n";
    });
}
