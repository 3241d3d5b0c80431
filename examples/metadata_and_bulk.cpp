// The bulk of the data stays in Device memory. The few numbers that both sides change are Unified.

#include <algorithm>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"
#include "kernels/kernels.hpp"

namespace {

struct Step {
    float gain;
    float first_sample;
};

constexpr const char* kSource = R"(
    struct Step { float gain; float first_sample; };
    KERNEL void amplify(GLOBAL float* samples, GLOBAL struct Step* step) {
        samples[GLOBAL_ID] *= step->gain;
        if (GLOBAL_ID == 0) step->first_sample = samples[0];
    })";

}  // namespace

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu;
        gpu.Initialize();
        const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), kSource);

        const Buffer<float> samples(gpu.GetMemoryManager(), std::vector<float>(1 << 20, 1.0F));
        const Buffer<Step> step(gpu.GetMemoryManager(), 1, MemoryType::Unified);
        *step.Data() = {2, 1};
        while (step.Data()->first_sample < 1000) {
            const DeviceAccess access(*step);
            kernels->Run("amplify", {samples.GetCount()}, {*samples, *step});
        }

        const std::vector<float> result = samples.ToVector();
        example::Check(std::count(result.begin(), result.end(), 1024.0F) == 1 << 20,
                       "all samples doubled ten times");
        std::cout << RecommendMemory({sizeof(Step)}, gpu.GetMemoryManager()).reason << '\n';
    });
}
