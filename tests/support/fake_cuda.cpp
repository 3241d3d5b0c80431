#include "tests/support/fake_drivers.hpp"

#ifdef DRVGPU_HAS_CUDA

#include <cstdio>
#include <cstring>
#include <utility>

#include "backends/cuda/api.hpp"
#include "tests/support/faults.hpp"

namespace drv_gpu_lib::test::fake {
namespace cuda {
namespace {

using detail::CudaApi;

Gpu& GetGpu() {
    static auto* const gpu = new Gpu(/*rerecords=*/true);
    return *gpu;
}

/// The devices of a thread's stack of contexts. It has no destructor, so it works at thread exit.
struct ContextStack {
    std::array<int, 8> devices{-1};
    std::size_t top = 0;
};
thread_local ContextStack contexts;

int& Current() {
    return contexts.devices.at(contexts.top);
}

constexpr std::uintptr_t kFirstContext = 0x100;

CUcontext ContextOf(int device) {
    if (device < 0) return nullptr;
    return static_cast<CUcontext>(ToPointer(kFirstContext + static_cast<unsigned>(device)));
}

int DeviceOf(CUcontext context) {
    return static_cast<int>(ToNumber(context) - kFirstContext);
}

CUresult Result(Status status) {
    return static_cast<CUresult>(status);
}

/// Writes a call's output if it has succeeded.
template <typename To, typename From>
CUresult Give(To* output, From value, Status status = Success) {
    if (status == Success) *output = static_cast<To>(value);
    return Result(status);
}

int GetAttribute(CUdevice_attribute which) {
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
            return GetGpu().GetSettings().concurrent_managed ? 1 : 0;
        case CU_DEVICE_ATTRIBUTE_INTEGRATED:
            return GetGpu().GetSettings().integrated ? 1 : 0;
        case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
        case CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED:
            return 0;
        default:
            return 8;
    }
}

void AddDevices(CudaApi& api) {
    api.GetErrorName = [](CUresult result, const char** name) {
        if (result == CUDA_ERROR_ILLEGAL_ADDRESS) return Give(name, "CUDA_ERROR_ILLEGAL_ADDRESS");
        if (result == CUDA_ERROR_OUT_OF_MEMORY) return Give(name, "CUDA_ERROR_OUT_OF_MEMORY");
        return CUDA_ERROR_INVALID_VALUE;
    };
    api.DeviceGetCount = [](int* count) { return Give(count, Gpu::kDevices); };
    api.DeviceGetName = [](char* name, int length, CUdevice device) {
        std::snprintf(name, static_cast<std::size_t>(length), "Fake GPU %d", device);
        return CUDA_SUCCESS;
    };
    api.DeviceGetPCIBusId = [](char*, int, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; };
    api.DeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice) {
        return Give(value, GetAttribute(which));
    };
    api.DeviceTotalMem = [](std::size_t* bytes, CUdevice) { return Give(bytes, Gpu::kMemory); };
    api.DeviceCanAccessPeer = [](int* possible, CUdevice, CUdevice) {
        return Give(possible, GetGpu().GetSettings().peers);
    };
    api.DevicePrimaryCtxRetain = [](CUcontext* context, CUdevice device) {
        return Give(context, ContextOf(device), GetGpu().Retain(device));
    };
    api.DevicePrimaryCtxRelease = [](CUdevice device) { return Result(GetGpu().Release(device)); };
    api.CtxGetCurrent = [](CUcontext* context) { return Give(context, ContextOf(Current())); };
    api.CtxGetId = [](CUcontext context, unsigned long long* id) {
        return Give(id, ToNumber(context));
    };
    api.CtxGetDevice = [](CUdevice* device) {
        return Give(device, Current(), Current() < 0 ? InvalidContext : Success);
    };
    api.CtxPushCurrent = [](CUcontext context) {
        return Give(&contexts.devices.at(++contexts.top), DeviceOf(context));
    };
    api.CtxPopCurrent = [](CUcontext* context) {
        if (contexts.top != 0) return Give(context, ContextOf(contexts.devices.at(contexts.top--)));
        GetGpu().Violate("pop of a context that was not pushed");
        return CUDA_ERROR_INVALID_CONTEXT;
    };
    api.CtxSynchronize = [] { return Result(GetGpu().FinishDevice(Current())); };
    api.CtxEnablePeerAccess = [](CUcontext peer, unsigned) {
        return Result(GetGpu().EnablePeer(Current(), DeviceOf(peer)));
    };
    api.ThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
        thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
        std::swap(current, *mode);
        return CUDA_SUCCESS;
    };
}

CUresult AllocateAddress(CUdeviceptr* address, Kind kind, std::size_t bytes) {
    void* pointer = nullptr;
    const Status status = GetGpu().Allocate(Current(), kind, bytes, &pointer);
    return Give(address, ToNumber(pointer), status);
}

CUresult GetPointerAttributes(unsigned count, CUpointer_attribute* which, void** values,
                              CUdeviceptr address) {
    const std::optional<Area> known = GetGpu().Examine(ToPointer(address));
    const Area area = known.value_or(GetGpu().FindAddresses(ToPointer(address)));
    const bool host = area.kind == Kind::Pinned || area.kind == Kind::Registered || area.on_host;
    const unsigned type = host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; ++i) {
        switch (which[i]) {
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
                Give(static_cast<unsigned*>(values[i]), known ? type : 0);
                break;
            case CU_POINTER_ATTRIBUTE_IS_MANAGED:
                Give(static_cast<unsigned*>(values[i]), area.kind == Kind::Managed);
                break;
            case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
                Give(static_cast<int*>(values[i]), area.device);
                break;
            case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
                Give(static_cast<CUdeviceptr*>(values[i]), area.begin);
                break;
            case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
                Give(static_cast<std::size_t*>(values[i]), area.size);
                break;
            default:
                return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

void AddMemory(CudaApi& api) {
    api.MemGetInfo = [](std::size_t* free, std::size_t* total) {
        return Result(GetGpu().GetFreeMemory(Current(), free, total));
    };
    api.MemAlloc = [](CUdeviceptr* address, std::size_t bytes) {
        return AllocateAddress(address, Kind::Device, bytes);
    };
    api.MemAllocManaged = [](CUdeviceptr* address, std::size_t bytes, unsigned) {
        return AllocateAddress(address, Kind::Managed, bytes);
    };
    api.MemFree = [](CUdeviceptr address) {
        return Result(GetGpu().Free(Current(), Kind::Device, ToPointer(address)));
    };
    api.MemHostAlloc = [](void** pointer, std::size_t bytes, unsigned) {
        return Result(GetGpu().Allocate(Current(), Kind::Pinned, bytes, pointer));
    };
    api.MemFreeHost = [](void* host) {
        return Result(GetGpu().Free(Current(), Kind::Pinned, host));
    };
    api.MemHostRegister = [](void* host, std::size_t bytes, unsigned flags) {
        return Result(
            GetGpu().Register(Current(), host, bytes, (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0));
    };
    api.MemHostUnregister = [](void* host) {
        return Result(GetGpu().Free(Current(), Kind::Registered, host));
    };
    api.MemHostGetDevicePointer = [](CUdeviceptr* address, void* host, unsigned) {
        return Give(address, ToNumber(host), GetGpu().Examine(host) ? Success : InvalidValue);
    };
    api.PointerGetAttributes = GetPointerAttributes;
    api.MemGetAddressRange = [](CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
        const std::optional<Area> area = GetGpu().FindMapping(ToPointer(address));
        if (!area) return CUDA_ERROR_NOT_FOUND;
        *size = area->size;
        return Give(base, area->begin);
    };
    api.MemPrefetchAsync = [](CUdeviceptr address, std::size_t bytes, CUdevice, CUstream) {
        return Result(GetGpu().Hint(Current(), ToPointer(address), bytes));
    };
    api.MemAdvise = [](CUdeviceptr address, std::size_t bytes, CUmem_advise, CUdevice) {
        return Result(GetGpu().Hint(Current(), ToPointer(address), bytes));
    };
}

void AddVirtualMemory(CudaApi& api) {
    using Handle = CUmemGenericAllocationHandle;
    api.MemGetAllocationGranularity = [](std::size_t* page, auto...) {
        return Give(page, Gpu::kPage);
    };
    api.MemAddressReserve = [](CUdeviceptr* address, std::size_t bytes, auto...) {
        std::uintptr_t begin = 0;
        const Status status = GetGpu().Reserve(bytes, &begin);
        return Give(address, begin, status);
    };
    api.MemAddressFree = [](CUdeviceptr address, std::size_t bytes) {
        return Result(GetGpu().Unreserve(address, bytes));
    };
    api.MemCreate = [](Handle* handle, std::size_t bytes, const CUmemAllocationProp* where, auto) {
        std::uintptr_t pages = 0;
        PageKind kind = where->requestedHandleTypes != 0 ? PageKind::Shareable : PageKind::Plain;
        const bool on_host = where->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
        if (where->allocFlags.gpuDirectRDMACapable != 0) {
            if (on_host || GetGpu().GetSettings().refuses_rdma_pages)
                return CUDA_ERROR_INVALID_DEVICE;
            ++GetGpu().GetRdmaCount();
        }
        if (on_host) kind = PageKind::OnHost;
        const Status status =
            GetGpu().CreatePages(on_host ? Current() : where->location.id, bytes, kind, &pages);
        return Give(handle, pages, status);
    };
    api.MemRelease = [](Handle handle) { return Result(GetGpu().ReleasePages(handle)); };
    api.MemMap = [](CUdeviceptr address, std::size_t bytes, std::size_t, Handle handle, auto) {
        return Result(GetGpu().Map(address, bytes, handle));
    };
    api.MemUnmap = [](CUdeviceptr address, std::size_t bytes) {
        return Result(GetGpu().Unmap(address, bytes));
    };
    api.MemSetAccess = [](CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                          std::size_t count) {
        Status status = Success;
        for (std::size_t i = 0; i < count && status == Success; ++i) {
            status = GetGpu().Grant(address, bytes, access[i].location.id);
        }
        return Result(status);
    };
}

template <typename Word>
CUresult FillWords(CUdeviceptr dst, Word word, std::size_t count, CUstream stream) {
    return Result(GetGpu().Fill(Current(), stream, ToPointer(dst), count, word, sizeof word));
}

CUresult CopyBytes(CUdeviceptr dst, CUdeviceptr src, std::size_t bytes, CUstream stream) {
    return Result(GetGpu().Copy(Current(), stream, ToPointer(dst), ToPointer(src), {bytes}));
}

void AddCopies(CudaApi& api) {
    api.MemcpyAsync = CopyBytes;
    api.Memcpy2DAsync = [](const CUDA_MEMCPY2D* box, CUstream stream) {
        return Result(
            GetGpu().Copy(Current(), stream, ToPointer(box->dstDevice), ToPointer(box->srcDevice),
                          {box->WidthInBytes, box->Height, box->dstPitch, box->srcPitch}));
    };
    api.MemsetD8Async = FillWords<unsigned char>;
    api.MemsetD16Async = FillWords<unsigned short>;
    api.MemsetD32Async = FillWords<unsigned>;
#if CUDA_VERSION >= 13000
    api.MemcpyBatchAsync = [](CUdeviceptr* dsts, CUdeviceptr* srcs, std::size_t* sizes,
                              std::size_t count, CUmemcpyAttributes*, std::size_t*, std::size_t,
                              CUstream stream) {
        const bool legacy = stream == nullptr || stream == CU_STREAM_LEGACY;
        CUresult result = legacy ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
        while (count-- != 0 && result == CUDA_SUCCESS) {
            result = CopyBytes(dsts[count], srcs[count], sizes[count], stream);
        }
        return result;
    };
    Saboteur<&CudaApi::MemcpyBatchAsync>::Install(api, "cuMemcpyBatchAsync");
#endif
}

/// The table is read when the kernel runs. Empty launches behind it say what else it uses.
Status LaunchMove(void* stream, void* dst, void* src, void* table, const detail::MoveShape& shape) {
    const std::size_t table_bytes = shape.width == 0 ? shape.count * sizeof(MovePiece) : 0;
    Status status =
        GetGpu().Launch(Current(), stream, ToPointer(ToNumber(table) + shape.table), table_bytes,
                        {}, [=] { detail::ForEachMove(dst, src, table, shape, std::memcpy); });
    std::map<std::uintptr_t, std::pair<const void*, std::size_t>> by_page;
    detail::ForEachMove(dst, src, table, shape, [&](void* to, void* from, std::size_t bytes) {
        for (void* const end : {to, from}) by_page[ToNumber(end) / (64 * kKiB)] = {end, bytes};
    });
    for (const auto& [page, piece] : by_page) {
        if (status != Success) break;
        status = GetGpu().Launch(Current(), stream, piece.first, piece.second, {}, [] {});
    }
    return status;
}

void AddMoveKernel(CudaApi& api) {
    api.LibraryLoadData = [](auto... /*arguments*/) { return CUDA_SUCCESS; };
    api.LibraryGetKernel = [](void** kernel, void*, const char*) {
        return Give(kernel, &GetGpu());
    };
    api.KernelGetFunction = [](CUfunction*, void*) { return CUDA_SUCCESS; };
    api.LaunchKernel = [](CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned, CUstream stream, void** arguments, void**) {
        const auto pointer = [&](int index) { return *static_cast<void**>(arguments[index]); };
        const auto shape = *static_cast<const detail::MoveShape*>(arguments[3]);
        return Result(LaunchMove(stream, pointer(0), pointer(1), pointer(2), shape));
    };
}

void AddStreams(CudaApi& api) {
    api.CtxGetStreamPriorityRange = [](int* least, int* greatest) {
        *least = 0;
        return Give(greatest, -5);
    };
    api.StreamCreateWithPriority = [](CUstream* stream, unsigned flags, int priority) {
        if (priority < -5 || priority > 0) GetGpu().Violate("priority out of range");
        void* made = nullptr;
        const Status status =
            GetGpu().CreateStream(Current(), (flags & CU_STREAM_NON_BLOCKING) == 0, &made);
        return Give(stream, made, status);
    };
    api.StreamDestroy = [](CUstream stream) {
        return Result(GetGpu().DestroyStream(Current(), stream));
    };
    api.StreamGetCtx = [](CUstream stream, CUcontext* context) {
        int device = 0;
        const Status status = GetGpu().GetStreamDevice(Current(), stream, &device);
        return Give(context, ContextOf(device), status);
    };
    api.StreamGetId = [](CUstream stream, unsigned long long* id) {
        if (GetGpu().IsCapturing(stream)) GetGpu().Violate("id of a capturing stream");
        int device = 0;
        return Give(id, ToNumber(stream), GetGpu().GetStreamDevice(Current(), stream, &device));
    };
    api.StreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* status) {
        int device = 0;
        return Give(status, GetGpu().GetCaptureInfo(stream).status,
                    GetGpu().GetStreamDevice(Current(), stream, &device));
    };
    api.StreamQuery = [](CUstream stream) {
        return Result(GetGpu().FinishStream(Current(), stream, /*wait=*/false));
    };
    api.StreamSynchronize = [](CUstream stream) {
        return Result(GetGpu().FinishStream(Current(), stream, /*wait=*/true));
    };
    api.StreamWaitEvent = [](CUstream stream, CUevent event, unsigned) {
        return Result(GetGpu().Await(Current(), stream, event));
    };
    api.EventCreate = [](CUevent* event, unsigned flags) {
        void* made = nullptr;
        const Status status =
            GetGpu().CreateEvent(Current(), (flags & CU_EVENT_DISABLE_TIMING) == 0, &made);
        return Give(event, made, status);
    };
    api.EventDestroy = [](CUevent event) {
        return Result(GetGpu().DestroyEvent(Current(), event));
    };
    api.EventRecord = [](CUevent event, CUstream stream) {
        return Result(GetGpu().Record(Current(), event, stream));
    };
    api.EventQuery = [](CUevent event) {
        return Result(GetGpu().FinishEvent(Current(), event, /*wait=*/false));
    };
    api.EventSynchronize = [](CUevent event) {
        return Result(GetGpu().FinishEvent(Current(), event, /*wait=*/true));
    };
    api.EventElapsedTime = [](float* milliseconds, CUevent start, CUevent end) {
        return Result(GetGpu().GetMilliseconds(start, end, milliseconds));
    };
}

void AddGraphs(CudaApi& api) {
    api.StreamGetCaptureInfo = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                  CUgraph* graph, const CUgraphNode** nodes, std::size_t* count) {
        const CaptureInfo info = GetGpu().GetCaptureInfo(stream);
        *id = info.id;
        *graph = static_cast<CUgraph>(ToPointer(info.id));
        *nodes = reinterpret_cast<const CUgraphNode*>(info.nodes);
        *count = info.count;
        return Give(status, info.status);
    };
    api.GraphNodeGetDependencies = [](CUgraphNode node, CUgraphNode* nodes, std::size_t* count) {
        return Result(GetGpu().ListDependencies(node, reinterpret_cast<void**>(nodes), count));
    };
    api.StreamUpdateCaptureDependencies = [](CUstream stream, CUgraphNode* nodes, std::size_t count,
                                             unsigned) {
        return Result(GetGpu().AddDependencies(stream, std::vector<void*>(nodes, nodes + count)));
    };
    api.UserObjectCreate = [](CUuserObject* object, void* data, CUhostFn on_end, unsigned,
                              unsigned) {
        return Give(object, GetGpu().CreateUserObject([=] { on_end(data); }));
    };
    api.UserObjectRelease = [](CUuserObject object, unsigned) {
        return Result(GetGpu().MoveUserObject(object, 0));
    };
    api.GraphRetainUserObject = [](CUgraph graph, CUuserObject object, unsigned, unsigned) {
        return Result(GetGpu().MoveUserObject(object, ToNumber(graph)));
    };
}

void AddSharing(CudaApi& api) {
    api.MemExportToShareableHandle = [](void* descriptor, CUmemGenericAllocationHandle handle,
                                        auto...) {
        return Result(GetGpu().ExportPages(handle, static_cast<int*>(descriptor)));
    };
    api.MemImportFromShareableHandle = [](CUmemGenericAllocationHandle* handle, void* descriptor,
                                          auto) {
        std::uintptr_t pages = 0;
        const Status status =
            GetGpu().ImportPages(Current(), static_cast<int>(ToNumber(descriptor)), &pages);
        return Give(handle, pages, status);
    };
    api.IpcGetEventHandle = [](CUipcEventHandle* handle, CUevent event) {
        return Give(handle, ToIpcHandle<CUipcEventHandle>(event));
    };
    api.IpcOpenEventHandle = [](CUevent* event, CUipcEventHandle handle) {
        void* made = nullptr;
        const Status status = GetGpu().OpenEvent(Current(), FromIpcHandle(handle), &made);
        return Give(event, made, status);
    };
}

CudaApi MakeTable() {
    CudaApi api;
    AddDevices(api);
    AddMemory(api);
    AddVirtualMemory(api);
    AddCopies(api);
    AddMoveKernel(api);
    AddStreams(api);
    AddGraphs(api);
    AddSharing(api);
#define DRVGPU_SABOTAGE(name, version, suffix) Saboteur<&CudaApi::name>::Install(api, "cu" #name);
    DRVGPU_CUDA_CALLS(DRVGPU_SABOTAGE)
    DRVGPU_SABOTAGE(StreamGetId, 12000, "")
#undef DRVGPU_SABOTAGE
    return api;
}

std::shared_ptr<IBackend> Open(int index, const ExternalHandles* handles) {
    static const CudaApi api = MakeTable();
    return detail::OpenCudaBackend(api, index, handles);
}

}  // namespace
}  // namespace cuda

const Driver* FindCuda() {
    static const Driver driver{cuda::GetGpu(), cuda::Open, [] { return cuda::Current(); },
                               [](int device) { cuda::Current() = device; }, nullptr};
    return &driver;
}

}  // namespace drv_gpu_lib::test::fake

#else

const drv_gpu_lib::test::fake::Driver* drv_gpu_lib::test::fake::FindCuda() {
    return nullptr;
}

#endif
