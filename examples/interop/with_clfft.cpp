// clFFT transforms a pooled buffer in place.

#include <clFFT.h>

#include <cmath>
#include <complex>
#include <vector>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/opencl.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu(BackendType::OPENCL);
        gpu.Initialize();
        const std::size_t length = 64;
        std::vector<std::complex<float>> wave(length);
        for (std::size_t i = 0; i < length; ++i) {
            wave[i] = std::polar(1.0F, 2 * std::acos(-1.0F) * 5 * static_cast<float>(i) / length);
        }
        const Buffer<std::complex<float>> signal(gpu.GetMemoryManager(), wave);

        clfftSetupData setup{};
        clfftInitSetupData(&setup);
        clfftSetup(&setup);
        clfftPlanHandle plan = 0;
        clfftCreateDefaultPlan(&plan, GetCLContext(gpu.GetBackend()), CLFFT_1D, &length);
        cl_command_queue queue = GetCLQueue(gpu.GetBackend());
        cl_mem handle = signal->GetCLMemFor(queue);
        clfftEnqueueTransform(plan, CLFFT_FORWARD, 1, &queue, 0, nullptr, nullptr, &handle, nullptr,
                              nullptr);

        const std::vector<std::complex<float>> spectrum = signal.ToVector();
        clfftDestroyPlan(&plan);
        clfftTeardown();
        for (std::size_t i = 0; i < length; ++i) {
            example::Check(std::abs(spectrum[i] - (i == 5 ? 64.0F : 0.0F)) < 1e-3F,
                           "the spectrum has one line");
        }
    });
}
