#include "backends/hip/api.hpp"

#include <array>

#include "DrvGPU/detail/system/process.hpp"
#include "backends/driver_error.hpp"
#include "backends/gpu/driver.hpp"
#include "backends/providers.hpp"

namespace drv_gpu_lib::detail {

HipErrorShield::~HipErrorShield() {
    if (was_clean_ && !IsProcessHalted()) static_cast<void>(api_.GetLastError());
}

void CheckHip(const HipApi& api, hipError_t result, const char* call, std::size_t bytes,
              const std::string& device) {
    if (result == hipSuccess) return;
    const char* const name = api.GetErrorName(result);
    ThrowDriverError(call, bytes, device, name == nullptr ? "HIP error" : name, result,
                     result == hipErrorOutOfMemory);
}

std::size_t CountHipDevices(const HipApi& api) {
    const HipErrorShield shield(api);
    int count = 0;
    try {
        CheckHip(api, api.GetDeviceCount(&count), "hipGetDeviceCount");
    } catch (const DeviceError& error) {
        throw Unsupported(error.what());
    }
    if (count <= 0) throw Unsupported("the runtime reports no device");
    return static_cast<std::size_t>(count);
}

DeviceInfo DescribeHipDevice(const HipApi& api, int index) {
    const HipErrorShield shield(api);
    const auto attribute = [&](hipDeviceAttribute_t which) {
        int value = 0;
        const hipError_t result = api.DeviceGetAttribute(&value, which, index);
        // A runtime that does not know an attribute does not have the feature.
        if (result == hipErrorInvalidValue) return 0U;
        CheckHip(api, result, "hipDeviceGetAttribute");
        return static_cast<unsigned>(value);
    };
    DeviceInfo info;
    info.index = index;
    std::array<char, 256> text{};
    CheckHip(api, api.DeviceGetName(text.data(), text.size() - 1, index), "hipDeviceGetName");
    info.name = text.data();
    if (api.DeviceGetPCIBusId(text.data(), text.size() - 1, index) == hipSuccess) {
        info.pci_address = text.data();
    }
#ifdef __HIP_PLATFORM_NVIDIA__
    info.vendor = "NVIDIA";
    info.architecture = "sm_" +
                        std::to_string(attribute(hipDeviceAttributeComputeCapabilityMajor)) +
                        std::to_string(attribute(hipDeviceAttributeComputeCapabilityMinor));
    const bool atomics = false;
#else
    info.vendor = "AMD";
    // With room to spare, in case a later runtime has grown the struct.
    std::array<hipDeviceProp_t, 4> properties{};
    if (api.GetDeviceProperties != nullptr &&
        api.GetDeviceProperties(properties.data(), index) == hipSuccess) {
        info.architecture = properties[0].gcnArchName;
    }
    const bool atomics = attribute(hipDeviceAttributeHostNativeAtomicSupported) != 0;
#endif
    CheckHip(api, api.DeviceTotalMem(&info.total_memory, index), "hipDeviceTotalMem");
    info.integrated = attribute(hipDeviceAttributeIntegrated) != 0;
    info.compute_units = attribute(hipDeviceAttributeMultiprocessorCount);
    info.warp_size = attribute(hipDeviceAttributeWarpSize);
    info.local_memory = attribute(hipDeviceAttributeMaxSharedMemoryPerBlock);
    info.l2_cache = attribute(hipDeviceAttributeL2CacheSize);
    SetGpuMemoryTypes(info, attribute(hipDeviceAttributeManagedMemory) != 0,
                      attribute(hipDeviceAttributeConcurrentManagedAccess) != 0,
                      attribute(hipDeviceAttributePageableMemoryAccess) != 0, atomics);
    // An AMD GPU can take a page fault only with XNACK.
    info.sharing.stays_on_host =
        info.vendor == "AMD" && info.architecture.find("xnack+") == std::string::npos;
    return info;
}

Provider GetHipProvider() noexcept {
    return {[] {
                const HipApi& api = LoadHipApi();
                std::vector<DeviceInfo> devices;
                for (std::size_t i = 0, count = CountHipDevices(api); i < count; ++i) {
                    devices.push_back(DescribeHipDevice(api, static_cast<int>(i)));
                }
                return devices;
            },
            [](int index, const ExternalHandles* handles) {
                return OpenHipBackend(LoadHipApi(), index, handles);
            }};
}

}  // namespace drv_gpu_lib::detail
