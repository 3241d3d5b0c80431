// hipFFT transforms a pooled buffer in place, on one of our streams. The project's build compiles
// this against hipFFT's headers, and does not link or run it.

#include <hipfft/hipfft.h>

#include <complex>
#include <vector>

#include "../example.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/interop/hip.hpp"

int main() {
    return example::Run([] {
        using namespace drv_gpu_lib;
        DrvGPU gpu(BackendType::ROCm);
        gpu.Initialize();
        const Stream stream(gpu.GetBackend());
        // It has the layout of hipfftComplex, which in some HIP versions is not trivially copyable.
        using Complex = std::complex<float>;
        const std::vector<Complex> constant(1024, 1.0F);
        const Buffer<Complex> signal(gpu.GetMemoryManager(), constant);

        const DeviceGuard current(gpu.GetBackend());
        hipfftHandle plan{};
        hipfftPlan1d(&plan, 1024, HIPFFT_C2C, 1);
        hipfftSetStream(plan, GetHipStream(stream));
        auto* const data = signal->Data<hipfftComplex>(stream);
        hipfftExecC2C(plan, data, data, HIPFFT_FORWARD);

        const std::vector<Complex> spectrum = signal.ToVector();
        hipfftDestroy(plan);
        example::Check(spectrum[0] == 1024.0F && spectrum[1] == 0.0F, "hipFFT found the constant");
    });
}
