#include "tests/support/fake_drivers.hpp"

#ifdef __HIP_PLATFORM_AMD__

#include <cstdio>
#include <cstring>
#include <utility>

#include "backends/hip/api.hpp"
#include "tests/support/faults.hpp"

namespace drv_gpu_lib::test::fake {
namespace hip {
namespace {

using detail::HipApi;

Gpu& GetGpu() {
    static auto* const gpu = new Gpu(/*rerecords=*/false);
    return *gpu;
}

thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;

hipError_t Result(Status status) {
    return static_cast<hipError_t>(status);
}

/// Writes a call's output if it has succeeded.
template <typename To, typename From>
hipError_t Give(To* output, From value, Status status = Success) {
    if (status == Success) *output = static_cast<To>(value);
    return Result(status);
}

/// Stands in one entry of the table, and keeps the thread's last error. Before ROCm 7 every call
/// overwrites it; from then on only a failure does.
template <auto kMember>
class ErrorKeeper;

template <typename... Arguments, hipError_t (*HipApi::*kMember)(Arguments...)>
class ErrorKeeper<kMember> {
public:
    static void Install(HipApi& api) { inner = std::exchange(api.*kMember, Call); }

private:
    static hipError_t Call(Arguments... arguments) {
        const hipError_t result = inner(arguments...);
        const bool failed = result != hipSuccess && result != hipErrorNotReady;
        if (failed || GetGpu().GetSettings().rocm_major < 7) last_error = result;
        return result;
    }

    static inline hipError_t (*inner)(Arguments...) = nullptr;
};

int GetAttribute(hipDeviceAttribute_t which) {
    switch (which) {
        case hipDeviceAttributeConcurrentManagedAccess:
            return GetGpu().GetSettings().concurrent_managed ? 1 : 0;
        case hipDeviceAttributeIntegrated:
        case hipDeviceAttributePageableMemoryAccess:
        case hipDeviceAttributeHostNativeAtomicSupported:
            return 0;
        default:
            return 8;
    }
}

void AddDevices(HipApi& api) {
    api.GetErrorName = [](hipError_t result) -> const char* {
        if (result == hipErrorIllegalAddress) return "hipErrorIllegalAddress";
        return result == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorUnknown";
    };
    api.RuntimeGetVersion = [](int* version) {
        return Give(version, (GetGpu().GetSettings().rocm_major * 10'000'000) + 300'000);
    };
    api.GetDeviceCount = [](int* count) { return Give(count, Gpu::kDevices); };
    api.GetDevice = [](int* device) { return Give(device, current); };
    api.SetDevice = [](int device) {
        return Give(&current, device,
                    device >= 0 && device < Gpu::kDevices ? Success : InvalidDevice);
    };
    api.DeviceGetName = [](char* name, int length, hipDevice_t device) {
        std::snprintf(name, static_cast<std::size_t>(length), "Fake GPU %d", device);
        return hipSuccess;
    };
    api.DeviceGetPCIBusId = [](char*, int, int) { return hipErrorNotSupported; };
    api.DeviceTotalMem = [](std::size_t* bytes, hipDevice_t) { return Give(bytes, Gpu::kMemory); };
    api.DeviceGetAttribute = [](int* value, hipDeviceAttribute_t which, int) {
        return Give(value, GetAttribute(which));
    };
    api.GetDeviceProperties = [](hipDeviceProp_t* properties, int) {
        std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "gfx000:xnack+");
        return hipSuccess;
    };
    api.DeviceCanAccessPeer = [](int* possible, int, int) {
        return Give(possible, GetGpu().GetSettings().peers);
    };
    api.DeviceEnablePeerAccess = [](int peer, unsigned) {
        return Result(GetGpu().EnablePeer(current, peer));
    };
    api.DeviceSynchronize = [] { return Result(GetGpu().FinishDevice(current)); };
    api.ThreadExchangeStreamCaptureMode = [](hipStreamCaptureMode* mode) {
        thread_local hipStreamCaptureMode own = hipStreamCaptureModeGlobal;
        std::swap(own, *mode);
        return hipSuccess;
    };
}

hipError_t GetPointerAttributes(hipPointerAttribute_t* attributes, const void* pointer) {
    const bool old = GetGpu().GetSettings().rocm_major < 6;
    const std::optional<Area> area = GetGpu().Examine(pointer);
    *attributes = {};
    if (!area) return old ? hipErrorInvalidValue : hipSuccess;
    // ROCm 5 marks managed memory by the flag alone.
    int type = old ? 0 : 1;
    if (area->kind == Kind::Device) type = old ? 1 : 2;
    if (area->kind == Kind::Managed && !old) type = 3;
    std::memcpy(attributes, &type, sizeof type);
    attributes->device = area->device;
    attributes->isManaged = area->kind == Kind::Managed ? 1 : 0;
    return hipSuccess;
}

void AddMemory(HipApi& api) {
    api.MemGetInfo = [](std::size_t* free, std::size_t* total) {
        return Result(GetGpu().GetFreeMemory(current, free, total));
    };
    api.Malloc = [](void** pointer, std::size_t bytes) {
        return Result(GetGpu().Allocate(current, Kind::Device, bytes, pointer));
    };
    api.MallocManaged = [](void** pointer, std::size_t bytes, unsigned) {
        return Result(GetGpu().Allocate(current, Kind::Managed, bytes, pointer));
    };
    api.HostMalloc = [](void** pointer, std::size_t bytes, unsigned flags) {
        if ((flags & hipHostMallocCoherent) == 0) GetGpu().Violate("pinned memory not coherent");
        return Result(GetGpu().Allocate(current, Kind::Pinned, bytes, pointer));
    };
    api.Free = [](void* pointer) { return Result(GetGpu().Free(current, Kind::Device, pointer)); };
    api.HostFree = [](void* host) { return Result(GetGpu().Free(current, Kind::Pinned, host)); };
    api.HostRegister = [](void* host, std::size_t bytes, unsigned flags) {
        if ((flags & 0x08U) != 0)
            GetGpu().Violate("CUDA's read-only flag, which ROCm reads otherwise");
        const Status status = GetGpu().Register(current, host, bytes, /*read_only=*/false);
        if (status == AlreadyRegistered) GetGpu().Violate("second registration, which ROCm takes");
        return Result(status);
    };
    api.HostUnregister = [](void* host) {
        return Result(GetGpu().Free(current, Kind::Registered, host));
    };
    api.HostGetDevicePointer = [](void** address, void* host, unsigned) {
        return Give(address, host, GetGpu().Examine(host) ? Success : InvalidValue);
    };
    api.PointerGetAttributes = GetPointerAttributes;
    api.MemGetAddressRange = [](hipDeviceptr_t* base, std::size_t* size, hipDeviceptr_t pointer) {
        const std::optional<Area> area = GetGpu().Examine(pointer);
        if (!area) return hipErrorNotFound;
        *size = area->size;
        return Give(base, ToPointer(area->begin));
    };
    api.MemPrefetchAsync = [](const void* pointer, std::size_t bytes, int, hipStream_t) {
        return Result(GetGpu().Hint(current, pointer, bytes));
    };
    api.MemAdvise = [](const void* pointer, std::size_t bytes, hipMemoryAdvise, int) {
        return Result(GetGpu().Hint(current, pointer, bytes));
    };
}

template <typename Word, std::size_t kBytes>
hipError_t FillWords(void* dst, Word word, std::size_t count, hipStream_t stream) {
    return Result(
        GetGpu().Fill(current, stream, dst, count, static_cast<std::uint32_t>(word), kBytes));
}

void AddCopies(HipApi& api) {
    api.MemcpyAsync = [](void* dst, const void* src, std::size_t bytes, hipMemcpyKind,
                         hipStream_t stream) {
        return Result(GetGpu().Copy(current, stream, dst, src, {bytes}));
    };
    api.Memcpy2DAsync = [](void* dst, std::size_t dst_pitch, const void* src, std::size_t src_pitch,
                           std::size_t width, std::size_t height, hipMemcpyKind,
                           hipStream_t stream) {
        return Result(
            GetGpu().Copy(current, stream, dst, src, {width, height, dst_pitch, src_pitch}));
    };
    api.MemsetAsync = FillWords<int, 1>;
    api.MemsetD16Async = FillWords<unsigned short, 2>;
    api.MemsetD32Async = FillWords<int, 4>;
}

void AddStreams(HipApi& api) {
    api.DeviceGetStreamPriorityRange = [](int* least, int* greatest) {
        *least = 1;
        return Give(greatest, -1);
    };
    api.StreamCreateWithPriority = [](hipStream_t* stream, unsigned flags, int) {
        void* made = nullptr;
        const Status status =
            GetGpu().CreateStream(current, (flags & hipStreamNonBlocking) == 0, &made);
        return Give(stream, made, status);
    };
    api.StreamDestroy = [](hipStream_t stream) {
        return Result(GetGpu().DestroyStream(current, stream));
    };
    api.StreamIsCapturing = [](hipStream_t stream, hipStreamCaptureStatus* status) {
        int device = 0;
        return Give(status, GetGpu().GetCaptureInfo(stream).status,
                    GetGpu().GetStreamDevice(current, stream, &device));
    };
    api.StreamGetId = [](hipStream_t stream, unsigned long long* id) {
        int device = 0;
        return Give(id, ToNumber(stream), GetGpu().GetStreamDevice(current, stream, &device));
    };
    api.StreamQuery = [](hipStream_t stream) {
        return Result(GetGpu().FinishStream(current, stream, /*wait=*/false));
    };
    api.StreamSynchronize = [](hipStream_t stream) {
        return Result(GetGpu().FinishStream(current, stream, /*wait=*/true));
    };
    api.StreamWaitEvent = [](hipStream_t stream, hipEvent_t event, unsigned) {
        return Result(GetGpu().Await(current, stream, event));
    };
    api.EventCreateWithFlags = [](hipEvent_t* event, unsigned flags) {
        void* made = nullptr;
        const Status status =
            GetGpu().CreateEvent(current, (flags & hipEventDisableTiming) == 0, &made);
        return Give(event, made, status);
    };
    api.EventDestroy = [](hipEvent_t event) {
        return Result(GetGpu().DestroyEvent(current, event));
    };
    api.EventRecord = [](hipEvent_t event, hipStream_t stream) {
        return Result(GetGpu().Record(current, event, stream));
    };
    api.EventQuery = [](hipEvent_t event) {
        return Result(GetGpu().FinishEvent(current, event, /*wait=*/false));
    };
    api.EventSynchronize = [](hipEvent_t event) {
        return Result(GetGpu().FinishEvent(current, event, /*wait=*/true));
    };
    api.EventElapsedTime = [](float* milliseconds, hipEvent_t start, hipEvent_t end) {
        if (const Status status = GetGpu().FinishEvent(current, end, /*wait=*/false))
            return Result(status);
        return Result(GetGpu().GetMilliseconds(start, end, milliseconds));
    };
}

void AddGraphs(HipApi& api) {
    api.StreamGetCaptureInfo_v2 = [](hipStream_t stream, hipStreamCaptureStatus* status,
                                     unsigned long long* id, void** graph, void* const** nodes,
                                     std::size_t* count) {
        const CaptureInfo info = GetGpu().GetCaptureInfo(stream);
        *graph = ToPointer(*id = info.id);
        *nodes = info.nodes;
        *count = info.count;
        return Give(status, info.status);
    };
    api.GraphNodeGetDependencies = [](void* node, void** nodes, std::size_t* count) {
        return Result(GetGpu().ListDependencies(node, nodes, count));
    };
    api.StreamUpdateCaptureDependencies = [](hipStream_t stream, void** nodes, std::size_t count,
                                             unsigned) {
        return Result(GetGpu().AddDependencies(stream, std::vector<void*>(nodes, nodes + count)));
    };
    api.UserObjectCreate = [](void** object, void* data, void (*on_end)(void*), unsigned,
                              unsigned) {
        return Give(object, GetGpu().CreateUserObject([=] { on_end(data); }));
    };
    api.UserObjectRelease = [](void* object, unsigned) {
        return Result(GetGpu().MoveUserObject(object, 0));
    };
    api.GraphRetainUserObject = [](void* graph, void* object, unsigned, unsigned) {
        return Result(GetGpu().MoveUserObject(object, ToNumber(graph)));
    };
}

void AddSharing(HipApi& api) {
    api.IpcGetMemHandle = [](hipIpcMemHandle_t* handle, void* pointer) {
        return Give(handle, ToIpcHandle<hipIpcMemHandle_t>(pointer));
    };
    api.IpcOpenMemHandle = [](void** pointer, hipIpcMemHandle_t handle, unsigned) {
        return Give(pointer, FromIpcHandle(handle),
                    GetGpu().OpenIpc(current, FromIpcHandle(handle)));
    };
    api.IpcCloseMemHandle = [](void* pointer) { return Result(GetGpu().CloseIpc(pointer)); };
    api.IpcGetEventHandle = [](hipIpcEventHandle_t* handle, hipEvent_t event) {
        return Give(handle, ToIpcHandle<hipIpcEventHandle_t>(event));
    };
    api.IpcOpenEventHandle = [](hipEvent_t* event, hipIpcEventHandle_t handle) {
        void* made = nullptr;
        const Status status = GetGpu().OpenEvent(current, FromIpcHandle(handle), &made);
        return Give(event, made, status);
    };
}

HipApi MakeTable() {
    HipApi api;
    AddDevices(api);
    AddMemory(api);
    AddCopies(api);
    AddStreams(api);
    AddGraphs(api);
    AddSharing(api);
#define DRVGPU_SABOTAGE(name, parameters)               \
    Saboteur<&HipApi::name>::Install(api, "hip" #name); \
    ErrorKeeper<&HipApi::name>::Install(api);
    DRVGPU_HIP_CALLS(DRVGPU_SABOTAGE)
    DRVGPU_SABOTAGE(GetDeviceProperties, ())
    DRVGPU_SABOTAGE(StreamGetId, ())
    DRVGPU_SABOTAGE(StreamGetCaptureInfo_v2, ())
    DRVGPU_SABOTAGE(GraphNodeGetDependencies, ())
    DRVGPU_SABOTAGE(StreamUpdateCaptureDependencies, ())
    DRVGPU_SABOTAGE(UserObjectCreate, ())
    DRVGPU_SABOTAGE(GraphRetainUserObject, ())
    DRVGPU_SABOTAGE(ThreadExchangeStreamCaptureMode, ())
#undef DRVGPU_SABOTAGE
    // The result of these two is the last error, so they have no way to fail.
    api.GetLastError = [] { return std::exchange(last_error, hipSuccess); };
    api.PeekAtLastError = [] { return last_error; };
    return api;
}

std::shared_ptr<IBackend> Open(int index, const ExternalHandles* handles) {
    static const HipApi api = MakeTable();
    HipApi offered = api;
    if (GetGpu().GetSettings().rocm_major < 7) offered.StreamGetId = nullptr;
    return detail::OpenHipBackend(offered, index, handles);
}

}  // namespace
}  // namespace hip

const Driver* FindHip() {
    static const Driver driver{hip::GetGpu(), hip::Open, [] { return hip::current; },
                               [](int device) { hip::current = device; },
                               []() -> int { return std::exchange(hip::last_error, hipSuccess); }};
    return &driver;
}

}  // namespace drv_gpu_lib::test::fake

#else

const drv_gpu_lib::test::fake::Driver* drv_gpu_lib::test::fake::FindHip() {
    return nullptr;
}

#endif
