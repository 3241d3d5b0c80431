#include "DrvGPU/detail/system/process.hpp"
#include "backends/hip/api.hpp"
#include "backends/hip/compiler.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// The compiler that fits the runtime lies beside it. Before ROCm 5.3 it is a part of the runtime.
std::string CompileForAmd(const char* source, const std::string& architecture) {
    std::vector<std::string> names;
    for (const std::string version : {"7", "6", "5"}) {
        const std::string runtime = "libamdhip64.so." + version;
        const std::string folder = FindLoadedFolder(runtime.c_str());
        if (folder.empty()) continue;
        const std::string compiler = folder + "/libhiprtc.so." += version;
        names.push_back(SharedLibrary::IsInstalled({compiler}) ? compiler : runtime);
    }
    if (names.empty()) throw Unsupported("the HIP runtime has no compiler of a known version");
    return CompileAtRunTime({names, "hiprtc", "Code"}, source, architecture);
}

}  // namespace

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
        api.compile = CompileForAmd;
        if (const char* const clash = FindClash(BackendType::ROCm)) throw Unsupported(clash);
        static_cast<void>(CountHipDevices(api));
        HaltOnForkOrExit();
        return api;
    }();
    return loaded;
}

}  // namespace drv_gpu_lib::detail
