// Two models take turns on a device that has room for only one. Each has a cache that grows.

#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        constexpr std::size_t kWeights = 10 * kMiB;
        MemoryOptions options;
        options.budget[MemoryType::Device] = 64 * kMiB;
        DrvGPU gpu(BackendType::AUTO, 0, options);
        gpu.Initialize();
        MemoryManager& memory = gpu.GetMemoryManager();

        MemoryPool chat(memory, "chat");
        const Buffer<float> chat_weights(chat, kWeights);
        chat_weights.Fill(1);
        chat.Suspend(SuspendMode::Keep);  // The device has its 40 MiB back.

        MemoryPool vision(memory, "vision");
        const Buffer<float> vision_weights(vision, kWeights);
        vision_weights.Fill(2);
        vision.Suspend(SuspendMode::Keep);

        chat.Resume();  // Every pointer is as before.

        const std::shared_ptr<GrowableBuffer> cache = chat.AllocateGrowable(4 * kGiB);
        for (std::size_t turn = 1; turn <= 3; ++turn) {
            cache->Resize(turn * kMiB);  // with no copy, at the same address
            Copy({*cache, (turn - 1) * kMiB}, chat_weights, kMiB);

            chat.Suspend(SuspendMode::Keep);
            vision.Resume();
            std::vector<float> seen(kWeights);
            Copy(seen.data(), vision_weights, vision_weights.GetSize());
            example::Check(seen == std::vector<float>(kWeights, 2), "the weights came back");
            vision.Suspend(SuspendMode::Keep);
            chat.Resume();
        }
        std::vector<float> cached(cache->GetSize() / sizeof(float));
        Copy(cached.data(), *cache, cache->GetSize());
        example::Check(cached == std::vector<float>(cached.size(), 1), "the cache kept every turn");
        memory.PrintStatistics();
    });
}
