#include "DrvGPU/detail/system/process.hpp"
#include "backends/hip/api.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

const HipApi& LoadHipApi() {
    static const HipApi loaded = [] {
        const SharedLibrary library(GetRuntimeNames(BackendType::ROCm));
        HipApi api;
        // The plain names, not what a newer header maps them to: the table has the plain ABI.
#define DRVGPU_BIND(name, parameters) library.Bind(api.name, "hip" #name);
        DRVGPU_HIP_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
        library.Bind(api.GetErrorName, "hipGetErrorName");
        // The struct changed in ROCm 6, so here the symbol must be the one that the header names.
        library.BindOptional(api.GetDeviceProperties, DRVGPU_SYMBOL_OF(hipGetDeviceProperties));
        library.BindOptional(api.ThreadExchangeStreamCaptureMode,
                             "hipThreadExchangeStreamCaptureMode");
#define DRVGPU_BIND(name, parameters) library.BindOptional(api.name, "hip" #name);
        DRVGPU_LATER_HIP_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
        if (const char* const clash = FindClash(BackendType::ROCm)) throw Unsupported(clash);
        static_cast<void>(CountHipDevices(api));
        HaltOnForkOrExit();
        return api;
    }();
    return loaded;
}

}  // namespace drv_gpu_lib::detail
