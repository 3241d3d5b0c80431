// A kernel follows a struct's inner pointer and walks a linked list, with no deep copy.

#include <memory>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

namespace {

struct Node : drv_gpu_lib::Managed {
    Node* next = nullptr;
    std::uint64_t value = 0;
};

struct Job {
    Node* head = nullptr;
    const std::uint64_t* weights = nullptr;
    std::uint64_t sum = 0;
};

constexpr const char* kSource = R"(
    struct Node { GLOBAL struct Node* next; u64 value; };
    struct Job { GLOBAL struct Node* head; GLOBAL const u64* weights; u64 sum; };

    KERNEL void weigh(GLOBAL struct Job* job) {
        if (GLOBAL_ID != 0) return;
        for (GLOBAL struct Node* node = job->head; node; node = node->next) {
            node->value *= job->weights[node->value % 2];
            job->sum += node->value;
        }
    })";

}  // namespace

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu;
        gpu.Initialize();
        const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), kSource);

        Arena arena(gpu.GetMemoryManager(), MemoryType::Unified);
        const std::vector<std::uint64_t, ArenaAllocator<std::uint64_t>> weights({2, 3}, arena);
        const auto job = MakeUnique<Job>(arena);
        job->weights = weights.data();
        std::vector<std::unique_ptr<Node>> nodes(10'000);
        std::uint64_t expected = 0;
        for (std::uint64_t i = 0; i < nodes.size(); ++i) {
            nodes[i].reset(new (arena) Node{{}, job->head, i});
            job->head = nodes[i].get();
            expected += i * weights[i % 2];
        }

        {
            const ArenaAccess access(arena);
            kernels->Run("weigh", {1, nullptr, 1, access.GetPointers()},
                         {tools::KernelArgument::Pointer(job.get())});
        }
        example::Check(job->sum == expected && nodes[7]->value == 21,
                       "the kernel changed every node");
        std::cout << nodes.size() << " nodes in "
                  << FormatBytes(gpu.GetMemoryManager().GetCurrentMemoryUsage()) << ".\n";
    });
}
