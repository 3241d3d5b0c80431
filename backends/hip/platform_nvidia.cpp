// On this platform HIP is a set of inline functions over the CUDA runtime, which is linked
// statically and opens the driver itself.

#include "backends/gpu/backend.hpp"
#include "backends/hip/compiler.hpp"
#include "backends/hip/driver.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"

#include <cstring>

#include "DrvGPU/detail/system/process.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// HIP's own wrappers for these call the driver directly, which would tie the binary to it.
struct DriverCalls {
    decltype(&cuMemGetAddressRange) get_address_range = nullptr;
    decltype(&cuMemsetD16Async) memset_16 = nullptr;
    decltype(&cuMemsetD32Async) memset_32 = nullptr;
    decltype(&cuDeviceGetName) get_name = nullptr;
    decltype(&cuDeviceTotalMem) total_memory = nullptr;
    decltype(&cuLaunchKernel) launch = nullptr;
    /// Null before CUDA 12. A library, unlike a module, outlives every context.
    CUresult (*load_library)(CUmodule*, const void*, void*, void**, unsigned, void*, void**,
                             unsigned) = nullptr;
    CUresult (*get_kernel)(CUfunction*, CUmodule, const char*) = nullptr;
};

const DriverCalls& GetDriverCalls() {
    static const DriverCalls loaded = [] {
        const SharedLibrary library(GetRuntimeNames(BackendType::CUDA));
        DriverCalls calls;
        library.Bind(calls.get_address_range, DRVGPU_SYMBOL_OF(cuMemGetAddressRange));
        library.Bind(calls.memset_16, "cuMemsetD16Async");
        library.Bind(calls.memset_32, "cuMemsetD32Async");
        library.Bind(calls.get_name, "cuDeviceGetName");
        library.Bind(calls.total_memory, DRVGPU_SYMBOL_OF(cuDeviceTotalMem));
        library.Bind(calls.launch, "cuLaunchKernel");
        library.BindOptional(calls.load_library, "cuLibraryLoadData");
        library.BindOptional(calls.get_kernel, "cuLibraryGetKernel");
        return calls;
    }();
    return loaded;
}

/// A call into the driver needs the runtime's context bound to the thread first.
template <typename Function, typename... Arguments>
hipError_t InContext(Function function, Arguments... arguments) {
    int device = 0;
    hipError_t result = hipGetDevice(&device);
    if (result == hipSuccess) result = hipSetDevice(device);
    return result == hipSuccess ? hipCUResultTohipError(function(arguments...)) : result;
}

/// HIP's wrapper fails for managed memory. This answers as ROCm 5 does.
hipError_t GetPointerAttributes(hipPointerAttribute_t* attributes, const void* pointer) {
    cudaPointerAttributes cuda{};
    const cudaError_t result = cudaPointerGetAttributes(&cuda, pointer);
    if (result != cudaSuccess) return hipCUDAErrorTohipError(result);
    if (cuda.type == cudaMemoryTypeUnregistered) return hipErrorInvalidValue;
    const int type = cuda.type == cudaMemoryTypeHost ? 0 : 1;
    std::memcpy(attributes, &type, sizeof type);
    attributes->device = cuda.device;
    attributes->isManaged = cuda.type == cudaMemoryTypeManaged ? 1 : 0;
    return hipSuccess;
}

// Name look-up in MakeTable finds these before the global ones.
namespace shim {
// NOLINTBEGIN(readability-identifier-naming): HIP's names.
constexpr auto hipPointerGetAttributes = GetPointerAttributes;
hipError_t hipRuntimeGetVersion(int* version) {
    *version = 50000000;
    return hipSuccess;
}
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, std::size_t* size, hipDeviceptr_t address) {
    return InContext(GetDriverCalls().get_address_range, base, size, address);
}
hipError_t hipMemsetD16Async(hipDeviceptr_t dst, unsigned short value, std::size_t count,
                             hipStream_t stream) {
    return InContext(GetDriverCalls().memset_16, dst, value, count, stream);
}
hipError_t hipMemsetD32Async(hipDeviceptr_t dst, int value, std::size_t count, hipStream_t stream) {
    return InContext(GetDriverCalls().memset_32, dst, static_cast<unsigned>(value), count, stream);
}
hipError_t hipDeviceGetName(char* name, int length, hipDevice_t device) {
    return hipCUResultTohipError(GetDriverCalls().get_name(name, length, device));
}
hipError_t hipDeviceTotalMem(std::size_t* bytes, hipDevice_t device) {
    return hipCUResultTohipError(GetDriverCalls().total_memory(bytes, device));
}
hipError_t hipDeviceGetPCIBusId(char* text, int length, int device) {
    return hipCUDAErrorTohipError(cudaDeviceGetPCIBusId(text, length, device));
}
hipError_t hipModuleLoadData(hipModule_t* module, const void* code) {
    if (GetDriverCalls().load_library == nullptr) return hipErrorNotSupported;
    return InContext(GetDriverCalls().load_library, module, code, nullptr, nullptr, 0U, nullptr,
                     nullptr, 0U);
}
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
    return InContext(GetDriverCalls().get_kernel, kernel, module, name);
}
template <typename... Arguments>
hipError_t hipModuleLaunchKernel(Arguments... arguments) {
    return InContext(GetDriverCalls().launch, arguments...);
}
// HIP 5 declares this one only under nvcc.
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
    return hipCUDAErrorTohipError(cudaStreamIsCapturing(stream, status));
}
// NOLINTEND(readability-identifier-naming)

/// HIP 5 has no wrappers for these.
void AddGraphCalls(HipApi& api) {
    api.StreamGetCaptureInfo_v2 = [](hipStream_t stream, hipStreamCaptureStatus* status,
                                     unsigned long long* id, void** graph, void* const** nodes,
                                     std::size_t* count) {
        auto* const native_graph = reinterpret_cast<cudaGraph_t*>(graph);
        auto* const native_nodes = reinterpret_cast<const cudaGraphNode_t**>(nodes);
#if CUDART_VERSION >= 13000
        const cudaGraphEdgeData* edges = nullptr;
        return hipCUDAErrorTohipError(cudaStreamGetCaptureInfo(stream, status, id, native_graph,
                                                               native_nodes, &edges, count));
#else
        return hipCUDAErrorTohipError(
            cudaStreamGetCaptureInfo_v2(stream, status, id, native_graph, native_nodes, count));
#endif
    };
    api.GraphNodeGetDependencies = [](void* node, void** nodes, std::size_t* count) {
        auto* const native = static_cast<cudaGraphNode_t>(node);
        auto* const native_nodes = reinterpret_cast<cudaGraphNode_t*>(nodes);
#if CUDART_VERSION >= 13000
        std::vector<cudaGraphEdgeData> edges(*count);
        return hipCUDAErrorTohipError(cudaGraphNodeGetDependencies(
            native, native_nodes, nodes == nullptr ? nullptr : edges.data(), count));
#else
        return hipCUDAErrorTohipError(cudaGraphNodeGetDependencies(native, native_nodes, count));
#endif
    };
    api.StreamUpdateCaptureDependencies = [](hipStream_t stream, void** nodes, std::size_t count,
                                             unsigned flags) {
        auto* const native_nodes = reinterpret_cast<cudaGraphNode_t*>(nodes);
#if CUDART_VERSION >= 13000
        return hipCUDAErrorTohipError(
            cudaStreamUpdateCaptureDependencies(stream, native_nodes, nullptr, count, flags));
#else
        return hipCUDAErrorTohipError(
            cudaStreamUpdateCaptureDependencies(stream, native_nodes, count, flags));
#endif
    };
    api.UserObjectCreate = [](void** object, void* data, void (*on_end)(void*), unsigned count,
                              unsigned flags) {
        return hipCUDAErrorTohipError(cudaUserObjectCreate(
            reinterpret_cast<cudaUserObject_t*>(object), data, on_end, count, flags));
    };
    api.UserObjectRelease = [](void* object, unsigned count) {
        return hipCUDAErrorTohipError(
            cudaUserObjectRelease(static_cast<cudaUserObject_t>(object), count));
    };
    api.GraphRetainUserObject = [](void* graph, void* object, unsigned count, unsigned flags) {
        return hipCUDAErrorTohipError(cudaGraphRetainUserObject(
            static_cast<cudaGraph_t>(graph), static_cast<cudaUserObject_t>(object), count, flags));
    };
}

HipApi MakeTable() {
    HipApi api;
    AddGraphCalls(api);
#define DRVGPU_BIND(name, parameters) api.name = hip##name;
    DRVGPU_HIP_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
    api.GetErrorName = hipGetErrorName;
    // Here hipRTC is NVRTC, of the toolkit that the runtime came with.
    api.compile = [](const char* source, const std::string& architecture) {
        const std::string name = "libnvrtc.so." + std::to_string(CUDART_VERSION / 1000);
        return CompileAtRunTime({{name, "/usr/local/cuda/lib64/" + name}, "nvrtc", "CUBIN"}, source,
                                architecture);
    };
    api.ThreadExchangeStreamCaptureMode = [](hipStreamCaptureMode* mode) {
        return hipCUDAErrorTohipError(cudaThreadExchangeStreamCaptureMode(mode));
    };
#if CUDART_VERSION >= 12000
    api.StreamGetId = [](hipStream_t stream, unsigned long long* id) {
        return hipCUDAErrorTohipError(cudaStreamGetId(stream, id));
    };
#endif
    return api;
}
}  // namespace shim

}  // namespace

const HipApi& LoadHipApi() {
    static const HipApi loaded = [] {
        static_cast<void>(GetDriverCalls());
        const HipApi api = shim::MakeTable();
        static_cast<void>(CountHipDevices(api));
        HaltOnForkOrExit();
        return api;
    }();
    return loaded;
}

std::shared_ptr<IBackend> OpenHipBackend(const HipApi& api, int index,
                                         const ExternalHandles* handles) {
    CheckDeviceIndex(BackendType::ROCm, index, CountHipDevices(api));
    return MakeForkSafe<GpuBackend>(std::make_shared<HipDriver>(api, index),
                                    handles == nullptr ? nullptr : handles->queue);
}

}  // namespace drv_gpu_lib::detail
