#include "backends/cuda/api.hpp"

#include <array>

#include "DrvGPU/detail/system/process.hpp"
#include "backends/driver_error.hpp"
#include "backends/gpu/driver.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

const CudaApi& LoadCudaApi() {
    static const CudaApi loaded = [] {
        const SharedLibrary library(GetRuntimeNames(BackendType::CUDA));
        CudaApi api;
#define DRVGPU_BIND(name, version, suffix) library.Bind(api.name, "cu" #name suffix);
        DRVGPU_CUDA_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
        library.BindOptional(api.StreamGetId, "cuStreamGetId");
        library.BindOptional(api.CtxGetId, "cuCtxGetId");
        library.BindOptional(api.LibraryLoadData, "cuLibraryLoadData");
        library.BindOptional(api.LibraryGetKernel, "cuLibraryGetKernel");
        library.BindOptional(api.KernelGetFunction, "cuKernelGetFunction");
        library.BindOptional(api.StreamGetCtxAndGreen, "cuStreamGetCtx_v2");
        library.BindOptional(api.StreamGetCaptureInfoAndEdges, "cuStreamGetCaptureInfo_v3");
        library.BindOptional(api.GraphNodeGetDependenciesAndEdges, "cuGraphNodeGetDependencies_v2");
#if CUDA_VERSION >= 13000
        library.BindOptional(api.MemcpyBatchAsync, "cuMemcpyBatchAsync_v2");
#endif
        try {
            CheckCuda(api, api.Init(0), "cuInit");
        } catch (const DeviceError& error) {
            throw Unsupported(error.what());
        }
        HaltOnForkOrExit();
        return api;
    }();
    return loaded;
}

void CheckCuda(const CudaApi& api, CUresult result, const char* call, std::size_t bytes,
               const std::string& device) {
    if (result == CUDA_SUCCESS) return;
    const char* name = nullptr;
    if (api.GetErrorName(result, &name) != CUDA_SUCCESS || name == nullptr) name = "CUDA error";
    ThrowDriverError(call, bytes, device, name, result, result == CUDA_ERROR_OUT_OF_MEMORY);
}

std::size_t CountCudaDevices(const CudaApi& api) {
    int count = 0;
    CheckCuda(api, api.DeviceGetCount(&count), "cuDeviceGetCount");
    if (count <= 0) throw Unsupported("the driver reports no device");
    return static_cast<std::size_t>(count);
}

DeviceInfo DescribeCudaDevice(const CudaApi& api, int index) {
    const auto attribute = [&](CUdevice_attribute which) {
        int value = 0;
        CheckCuda(api, api.DeviceGetAttribute(&value, which, index), "cuDeviceGetAttribute");
        return static_cast<unsigned>(value);
    };
    DeviceInfo info;
    info.index = index;
    std::array<char, 256> text{};
    CheckCuda(api, api.DeviceGetName(text.data(), text.size() - 1, index), "cuDeviceGetName");
    info.name = text.data();
    if (api.DeviceGetPCIBusId(text.data(), text.size() - 1, index) == CUDA_SUCCESS) {
        info.pci_address = text.data();
    }
    info.vendor = "NVIDIA";
    info.architecture = "sm_" +
                        std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                        std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    CheckCuda(api, api.DeviceTotalMem(&info.total_memory, index), "cuDeviceTotalMem");
    info.integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
    info.compute_units = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info.warp_size = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    info.local_memory = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
    info.l2_cache = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    SetGpuMemoryTypes(info, attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) != 0,
                      attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0,
                      attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0,
                      attribute(CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED) != 0);
    return info;
}

Provider GetCudaProvider() noexcept {
    return {[] {
                const CudaApi& api = LoadCudaApi();
                std::vector<DeviceInfo> devices(CountCudaDevices(api));
                for (std::size_t i = 0; i < devices.size(); ++i) {
                    devices[i] = DescribeCudaDevice(api, static_cast<int>(i));
                }
                return devices;
            },
            [](int index, const ExternalHandles* handles) {
                return OpenCudaBackend(LoadCudaApi(), index, handles);
            }};
}

}  // namespace drv_gpu_lib::detail
