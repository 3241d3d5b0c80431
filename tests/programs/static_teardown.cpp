// Leaves a DrvGPU, a stream, a buffer and cached blocks to the destructors of static objects.

#include <optional>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "examples/example.hpp"

namespace {

// Made before the driver starts, so destroyed after its own exit hooks have run.
drv_gpu_lib::DrvGPU gpu;
std::optional<drv_gpu_lib::Stream> stream;
std::shared_ptr<drv_gpu_lib::IMemoryBuffer> pinned;

}  // namespace

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        gpu.Initialize();
        SetTransferOptions({3, kMiB, 1, true});
        MemoryManager& memory = gpu.GetMemoryManager();
        Copy(*memory.AllocateBuffer(kMiB, stream.emplace(gpu.GetBackend())),
             std::vector<char>(kMiB).data(), kMiB);
        pinned = memory.AllocateBuffer(kMiB, MemoryType::Shared);
        example::Check(memory.GetReservedMemory() > memory.GetCurrentMemoryUsage(),
                       "a block is cached");
    });
}
