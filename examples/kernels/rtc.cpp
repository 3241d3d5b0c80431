// NVRTC with the CUDA driver, and hipRTC with the HIP runtime. The calls used here have the same
// shape in both, and take only handles and plain values, so one class serves the two.

#include <map>
#include <mutex>

#include "DrvGPU/core/abilities.hpp"
#include "kernels.hpp"
#include "runtime_library.hpp"

namespace drv_gpu_lib::tools {
namespace {

constexpr const char* kRtcPrelude = R"(
#define KERNEL extern "C" __global__
#define FUNCTION __device__
#define GLOBAL
#define LOCAL __shared__
#define LOCAL_ID threadIdx.x
#define GROUP_ID blockIdx.x
#define GROUP_SIZE blockDim.x
#define GLOBAL_ID ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define GLOBAL_SIZE ((u64)gridDim.x * blockDim.x)
#define BARRIER __syncthreads()
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
)";

struct Toolchain {
    std::vector<std::string> compiler_names;
    std::string compiler_prefix;
    std::string binary;  // what the compiler's getter calls its output
    BackendType runtime = BackendType::CUDA;
    std::vector<std::string> runtime_names;
    std::string runtime_prefix;
    std::string launch;
};

Toolchain GetAmdToolchain() {
    Toolchain tools;
    tools.runtime = BackendType::ROCm;
    tools.runtime_names = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                           "libamdhip64.so"};
    tools.runtime_prefix = "hip";
    tools.launch = "hipModuleLaunchKernel";
    // The compiler that fits the runtime lies beside it, which may be outside the loader's path.
    const std::string folder = RuntimeLibrary(tools.runtime_names).GetFolder();
    for (const char* const version : {"7", "6", "5"})
        tools.compiler_names.push_back(folder + "/libhiprtc.so." + version);
    tools.compiler_prefix = "hiprtc";
    tools.binary = "Code";
    try {
        const RuntimeLibrary compiler(tools.compiler_names);
    } catch (const Unsupported&) {
        // Before ROCm 5.3 the compiler is a part of the runtime.
        tools.compiler_names = tools.runtime_names;
    }
    return tools;
}

/// Also for HIP on its NVIDIA platform.
Toolchain GetNvidiaToolchain() {
    Toolchain tools;
    tools.runtime = BackendType::CUDA;
    tools.runtime_names = {"libcuda.so.1"};
    tools.runtime_prefix = "cu";
    tools.launch = "cuLaunchKernel";
    tools.compiler_names = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so",
                            "/usr/local/cuda/lib64/libnvrtc.so"};
#ifdef DRVGPU_CUDA_LIBRARY_DIR
    tools.compiler_names.emplace_back(DRVGPU_CUDA_LIBRARY_DIR "/libnvrtc.so");
#endif
    tools.compiler_prefix = "nvrtc";
    tools.binary = "CUBIN";
    return tools;
}

void CheckRtc(int result, const std::string& call) {
    if (result != 0)
        throw DeviceError(call + " failed with error " + std::to_string(result), result);
}

template <typename... Arguments>
int CallSymbol(const RuntimeLibrary& library, const std::string& symbol, Arguments... arguments) {
    return library.Find<int(Arguments...)>(symbol)(arguments...);
}

std::string CompileToBinary(const Toolchain& tools, const DeviceInfo& device,
                            const std::string& source) {
    const RuntimeLibrary compiler(tools.compiler_names);
    const auto call = [&](const std::string& name, auto... arguments) {
        return CallSymbol(compiler, tools.compiler_prefix + name, arguments...);
    };
    const std::string text = kRtcPrelude + source;
    const char* const* const none = nullptr;
    void* program = nullptr;
    CheckRtc(call("CreateProgram", &program, text.c_str(), "kernels", 0, none, none),
             "creating a program");
    const std::shared_ptr<void> owner(program,
                                      [&](void* dying) { call("DestroyProgram", &dying); });
    const auto fetch = [&](const std::string& what) {
        std::size_t size = 0;
        CheckRtc(call("Get" + what + "Size", program, &size), "getting the " + what);
        std::string bytes(size, '\0');
        CheckRtc(call("Get" + what, program, bytes.data()), "getting the " + what);
        return bytes;
    };
    const std::string flag = "--gpu-architecture=" + device.architecture;
    const char* const option = flag.c_str();
    if (call("CompileProgram", program, device.architecture.empty() ? 0 : 1, &option) != 0) {
        throw DeviceError("the kernels do not compile:\n" + fetch("ProgramLog"));
    }
    return fetch(tools.binary);
}

class RtcKernels final : public Kernels {
public:
    RtcKernels(IBackend& backend, ICurrentDevice& device, const std::string& source)
        : backend_(backend),
          device_(device),
          tools_(backend.GetDeviceInfo().vendor == "NVIDIA" ? GetNvidiaToolchain()
                                                            : GetAmdToolchain()),
          runtime_(tools_.runtime_names),
          launch_(runtime_.Find<LaunchFunction>(tools_.launch)) {
        const std::string binary = CompileToBinary(tools_, backend.GetDeviceInfo(), source);
        const std::shared_ptr<void> current = MakeCurrent();
        CheckRtc(
            CallSymbol(runtime_, tools_.runtime_prefix + "ModuleLoadData", &module_, binary.data()),
            "loading the kernels");
    }
    RtcKernels(const RtcKernels&) = delete;
    RtcKernels& operator=(const RtcKernels&) = delete;
    ~RtcKernels() override {
        try {
            backend_.Synchronize();
            const std::shared_ptr<void> current = MakeCurrent();
            CallSymbol(runtime_, tools_.runtime_prefix + "ModuleUnload", module_);
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
            // A kernel may still be running, or the device has failed. Leaving the module loaded is
            // safe, since it goes with its context.
        }
    }

    void Run(const std::string& name, const Launch& launch,
             const std::vector<KernelArgument>& arguments) override {
        const std::shared_ptr<void> current = MakeCurrent();
        std::unique_lock lock(mutex_);
        void*& slot = functions_[name];
        if (slot == nullptr) {
            CheckRtc(CallSymbol(runtime_, tools_.runtime_prefix + "ModuleGetFunction", &slot,
                                module_, name.c_str()),
                     "finding the kernel " + name);
        }
        void* const function = slot;
        lock.unlock();
        std::vector<const void*> values;
        values.reserve(arguments.size());
        for (const KernelArgument& argument : arguments) values.push_back(argument.GetBytes());
        const std::size_t groups = (launch.threads + launch.group_size - 1) / launch.group_size;
        void* const stream = launch.stream != nullptr ? launch.stream : backend_.GetNativeQueue();
        CheckRtc(launch_(function, static_cast<unsigned>(groups), 1, 1,
                         static_cast<unsigned>(launch.group_size), 1, 1, 0, stream, values.data(),
                         nullptr),
                 "launching " + name);
    }

private:
    using LaunchFunction = int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               unsigned, void*, const void**, void**);

    /// On HIP's NVIDIA platform a thread has no driver context until the runtime has needed one.
    [[nodiscard]] std::shared_ptr<void> MakeCurrent() const {
        std::shared_ptr<void> current = device_.MakeCurrent();
        if (backend_.GetType() != tools_.runtime) {
            void* context = nullptr;
            CallSymbol(runtime_, "cuCtxGetCurrent", &context);
            if (context == nullptr) static_cast<void>(backend_.GetFreeMemory());
        }
        return current;
    }

    IBackend& backend_;
    ICurrentDevice& device_;
    Toolchain tools_;
    RuntimeLibrary runtime_;
    LaunchFunction* launch_;
    void* module_ = nullptr;
    std::mutex mutex_;
    std::map<std::string, void*> functions_;
};

}  // namespace

std::unique_ptr<Kernels> Kernels::Compile(IBackend& backend, const std::string& source) {
#ifdef DRVGPU_HAS_OPENCL
    if (backend.GetType() == BackendType::OPENCL) return CompileForOpenCl(backend, source);
#endif
    auto* const device = backend.Find<ICurrentDevice>();
    if (device == nullptr) throw Unsupported(backend.Describe() + " has no kernel compiler");
    return std::make_unique<RtcKernels>(backend, *device, source);
}

}  // namespace drv_gpu_lib::tools
