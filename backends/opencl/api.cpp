#include "backends/opencl/api.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>

#include "backends/driver_error.hpp"
#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {
namespace {

// Properties of vendor extensions, which not every release of the headers names.
constexpr cl_uint kNvidiaCapabilityMajor = 0x4000;
constexpr cl_uint kNvidiaCapabilityMinor = 0x4001;
constexpr cl_uint kNvidiaWarpSize = 0x4003;
constexpr cl_uint kAmdBoardName = 0x4038;
constexpr cl_uint kAmdFreeKibibytes = 0x4039;
constexpr cl_uint kAmdWavefrontWidth = 0x4043;
constexpr cl_uint kPciBusInfo = 0x410F;

const char* GetClErrorName(cl_int error) {
    switch (error) {
#define DRVGPU_NAME(code) \
    case code:            \
        return #code;
        DRVGPU_NAME(CL_DEVICE_NOT_AVAILABLE)
        DRVGPU_NAME(CL_MEM_OBJECT_ALLOCATION_FAILURE)
        DRVGPU_NAME(CL_OUT_OF_RESOURCES)
        DRVGPU_NAME(CL_OUT_OF_HOST_MEMORY)
        DRVGPU_NAME(CL_MEM_COPY_OVERLAP)
        DRVGPU_NAME(CL_MAP_FAILURE)
        DRVGPU_NAME(CL_MISALIGNED_SUB_BUFFER_OFFSET)
        DRVGPU_NAME(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)
        DRVGPU_NAME(CL_INVALID_VALUE)
        DRVGPU_NAME(CL_INVALID_DEVICE)
        DRVGPU_NAME(CL_INVALID_CONTEXT)
        DRVGPU_NAME(CL_INVALID_COMMAND_QUEUE)
        DRVGPU_NAME(CL_INVALID_MEM_OBJECT)
        DRVGPU_NAME(CL_INVALID_EVENT)
        DRVGPU_NAME(CL_INVALID_OPERATION)
        DRVGPU_NAME(CL_INVALID_BUFFER_SIZE)
#undef DRVGPU_NAME
        default:
            return "OpenCL error";
    }
}

template <typename Query, typename Object>
std::string QueryText(Query query, Object object, cl_uint what, const char* call) {
    std::size_t length = 0;
    CheckCl(query(object, what, 0, nullptr, &length), call);
    std::vector<char> text(length + 1);
    CheckCl(query(object, what, length, text.data(), nullptr), call);
    return std::string(TrimSpace(text.data()));
}

/// A property that not every device has.
template <typename Value>
std::optional<Value> FindProperty(const ClApi& api, cl_device_id device, cl_uint what) {
    Value value{};
    const cl_int result = api.GetDeviceInfo(device, what, sizeof value, &value, nullptr);
    if (result == CL_INVALID_VALUE) return std::nullopt;
    CheckCl(result, "clGetDeviceInfo");
    return value;
}

SharingSupport GetSharing(const ClApi& api, cl_device_id device) {
    cl_device_svm_capabilities bits = 0;
    // A driver from before 2.0 has no entry for the SVM calls, whatever it answers here.
    if (api.SVMAlloc == nullptr || GetClText(api, device, CL_DEVICE_VERSION) < "OpenCL 2" ||
        api.GetDeviceInfo(device, CL_DEVICE_SVM_CAPABILITIES, sizeof bits, &bits, nullptr) !=
            CL_SUCCESS) {
        bits = 0;
    }
    const std::string limit = ToLower(GetEnvironment("DRVGPU_OPENCL_SVM").value_or("best"));
    if (limit == "none") {
        bits = 0;
    } else if (limit == "coarse") {
        bits &= CL_DEVICE_SVM_COARSE_GRAIN_BUFFER;
    } else if (limit != "best") {
        throw InvalidArgument("DRVGPU_OPENCL_SVM is '" + limit + "': choose best, coarse or none");
    }
    return {(bits & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER) != 0,
            (bits & CL_DEVICE_SVM_FINE_GRAIN_BUFFER) != 0,
            (bits & CL_DEVICE_SVM_FINE_GRAIN_SYSTEM) != 0, (bits & CL_DEVICE_SVM_ATOMICS) != 0};
}

void DescribeExtensions(const ClApi& api, cl_device_id device, DeviceInfo& info) {
    const std::string extensions = GetClText(api, device, CL_DEVICE_EXTENSIONS);
    const auto has = [&](const char* name) { return extensions.find(name) != std::string::npos; };
    const auto number = [&](cl_uint what) {
        return FindProperty<cl_uint>(api, device, what).value_or(0);
    };
    if (has("cl_nv_device_attribute_query")) {
        info.warp_size = number(kNvidiaWarpSize);
        info.architecture = "sm_" + std::to_string(number(kNvidiaCapabilityMajor)) +
                            std::to_string(number(kNvidiaCapabilityMinor));
    } else if (has("cl_amd_device_attribute_query")) {
        info.warp_size = number(kAmdWavefrontWidth);
        // The standard name is that of the instruction set, such as "gfx1030".
        info.architecture = info.name;
        if (std::string board = GetClText(api, device, kAmdBoardName); !board.empty())
            info.name = std::move(board);
    }
    if (!has("cl_khr_pci_bus_info")) return;
    if (const auto pci = FindProperty<std::array<cl_uint, 4>>(api, device, kPciBusInfo)) {
        std::array<char, 48> text{};
        static_cast<void>(std::snprintf(text.data(), text.size(), "%04X:%02X:%02X.%X", (*pci)[0],
                                        (*pci)[1], (*pci)[2], (*pci)[3]));
        info.pci_address = text.data();
    }
}

bool IsGpu(const ClApi& api, cl_device_id device) {
    return (QueryCl<cl_device_type>(api.GetDeviceInfo, device, CL_DEVICE_TYPE, "clGetDeviceInfo") &
            CL_DEVICE_TYPE_GPU) != 0;
}

}  // namespace

const ClApi& LoadClApi() {
    static const ClApi loaded = [] {
        const SharedLibrary library(GetRuntimeNames(BackendType::OPENCL));
        ClApi api;
#define DRVGPU_BIND(name) library.Bind(api.name, "cl" #name);
        DRVGPU_OPENCL_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
#define DRVGPU_BIND(name) library.BindOptional(api.name, "cl" #name);
        DRVGPU_LATER_OPENCL_CALLS(DRVGPU_BIND)
#undef DRVGPU_BIND
        // Listing the devices is what loads and starts the vendors' drivers.
        static_cast<void>(ListClDevices(api));
        HaltOnForkOrExit();
        return api;
    }();
    return loaded;
}

void CheckCl(cl_int result, const char* call, std::size_t bytes, const std::string& device) {
    if (result == CL_SUCCESS) return;
    ThrowDriverError(call, bytes, device, GetClErrorName(result), result,
                     result == CL_MEM_OBJECT_ALLOCATION_FAILURE || result == CL_OUT_OF_HOST_MEMORY);
}

std::vector<cl_device_id> ListClDevices(const ClApi& api) {
    cl_uint count = 0;
    std::string failures;
    const auto works = [&](cl_int result, cl_int none, const char* call) {
        if (result != CL_SUCCESS && result != none) {
            failures += std::string("; ") + call + " gave " + GetClErrorName(result) + " (" +
                        std::to_string(result) + ")";
        }
        return result == CL_SUCCESS;
    };
    constexpr cl_int kPlatformNotFound = -1001;
    if (!works(api.GetPlatformIDs(0, nullptr, &count), kPlatformNotFound, "clGetPlatformIDs") ||
        count == 0) {
        throw Unsupported("the ICD loader finds no platform; install a vendor's driver, or PoCL" +
                          failures);
    }
    std::vector<cl_platform_id> platforms(count);
    CheckCl(api.GetPlatformIDs(count, platforms.data(), nullptr), "clGetPlatformIDs");
    std::vector<cl_device_id> devices;
    for (cl_platform_id platform : platforms) {
        // One broken platform must not hide the others.
        if (!works(api.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count),
                   CL_DEVICE_NOT_FOUND, "clGetDeviceIDs")) {
            continue;
        }
        if (count == 0) continue;
        const std::size_t first = devices.size();
        devices.resize(first + count);
        CheckCl(api.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, &devices[first], nullptr),
                "clGetDeviceIDs");
    }
    if (devices.empty()) throw Unsupported("no OpenCL platform has a device" + failures);
    std::stable_partition(devices.begin(), devices.end(),
                          [&](cl_device_id device) { return IsGpu(api, device); });
    return devices;
}

std::string GetClText(const ClApi& api, cl_device_id device, cl_uint what) {
    return QueryText(api.GetDeviceInfo, device, what, "clGetDeviceInfo");
}

std::string GetClText(const ClApi& api, cl_platform_id platform, cl_uint what) {
    return QueryText(api.GetPlatformInfo, platform, what, "clGetPlatformInfo");
}

std::optional<std::size_t> FindFreeClMemory(const ClApi& api, cl_device_id device) {
    // The second number is the largest free block.
    const auto free = FindProperty<std::array<std::size_t, 2>>(api, device, kAmdFreeKibibytes);
    return free ? std::optional((*free)[0] * kKiB) : std::nullopt;
}

DeviceInfo DescribeClDevice(const ClApi& api, cl_device_id device, int index) {
    const auto size = [&](cl_uint what) -> std::size_t {
        return QueryCl<cl_ulong>(api.GetDeviceInfo, device, what, "clGetDeviceInfo");
    };
    DeviceInfo info;
    info.index = index;
    info.name = GetClText(api, device, CL_DEVICE_NAME);
    info.vendor = GetClText(api, device, CL_DEVICE_VENDOR);
    info.architecture = GetClText(api, device, CL_DEVICE_VERSION);
    info.total_memory = size(CL_DEVICE_GLOBAL_MEM_SIZE);
    info.max_allocation = size(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    info.local_memory = size(CL_DEVICE_LOCAL_MEM_SIZE);
    info.l2_cache = size(CL_DEVICE_GLOBAL_MEM_CACHE_SIZE);
    info.compute_units =
        FindProperty<cl_uint>(api, device, CL_DEVICE_MAX_COMPUTE_UNITS).value_or(0);
    info.is_gpu = IsGpu(api, device);
    info.integrated =
        FindProperty<cl_bool>(api, device, CL_DEVICE_HOST_UNIFIED_MEMORY).value_or(0) != 0;
    info.sharing = GetSharing(api, device);
    info.memory_types = {MemoryType::Device, MemoryType::Host, MemoryType::Shared};
    if (info.sharing.coarse_grain) {
        info.memory_types.insert(info.memory_types.end(), {MemoryType::SVM, MemoryType::Unified});
    }
    DescribeExtensions(api, device, info);
    return info;
}

Provider GetOpenClProvider() noexcept {
    return {[] {
                std::vector<DeviceInfo> devices;
                for (cl_device_id device : ListClDevices(LoadClApi())) {
                    devices.push_back(
                        DescribeClDevice(LoadClApi(), device, static_cast<int>(devices.size())));
                }
                return devices;
            },
            [](int index, const ExternalHandles* handles) {
                return OpenClBackend(LoadClApi(), index, handles);
            },
            [] { return OpenAllClBackends(LoadClApi()); }};
}

}  // namespace drv_gpu_lib::detail
