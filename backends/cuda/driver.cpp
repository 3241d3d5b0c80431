#include "backends/cuda/driver.hpp"

#include <array>

#include "backends/cuda/virtual_memory.hpp"
#include "backends/release.hpp"
#include "src/core/protected_ranges.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr auto kEnqueue = CudaDriver::Scope::Mode::Enqueue;
constexpr auto kRelease = CudaDriver::Scope::Mode::Release;

CUstream AsStream(void* stream) noexcept {
    return static_cast<CUstream>(stream);
}

CUevent AsEvent(void* event) noexcept {
    return static_cast<CUevent>(event);
}

/// The fixed handles mean a stream of whichever context is current.
bool NeedsContext(void* stream) noexcept {
    return reinterpret_cast<std::uintptr_t>(stream) <= kPerThreadStream;
}

}  // namespace

CudaDriver::Scope::Scope(const CudaDriver& driver, Mode mode) : api_(driver.api_) {
    CUcontext current = nullptr;
    if (api_.CtxGetCurrent(&current) != CUDA_SUCCESS || current != driver.context_) {
        const CUresult result = api_.CtxPushCurrent(driver.context_);
        if (mode != Mode::Release) driver.Check(result, "cuCtxPushCurrent");
        pushed_ = result == CUDA_SUCCESS;
    }
    relaxed_ =
        mode != Mode::Enqueue && api_.ThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS;
}

CudaDriver::Scope::~Scope() {
    if (IsProcessHalted()) return;
    if (relaxed_) api_.ThreadExchangeStreamCaptureMode(&mode_);
    CUcontext popped = nullptr;
    if (pushed_) api_.CtxPopCurrent(&popped);
}

CudaDriver::CudaDriver(const CudaApi& api, int index, CUstream stream)
    : api_(api),
      info_(DescribeCudaDevice(api, index)),
      description_("CUDA device " + std::to_string(index) + " (" + info_.name + ")"),
      device_count_(CountCudaDevices(api)) {
    for (int other = 0; other < static_cast<int>(device_count_); ++other) {
        int possible = 0;
        if (other != index)
            Check(api_.DeviceCanAccessPeer(&possible, other, index), "cuDeviceCanAccessPeer");
        if (possible != 0) peers_.push_back(other);
    }
    Check(api_.DevicePrimaryCtxRetain(&context_, index), "cuDevicePrimaryCtxRetain");
    primary_ = Own(context_, [release = api_.DevicePrimaryCtxRelease, index](void* /*context*/) {
        release(index);
    });
    if (NeedsContext(stream)) return;
    Check(api_.StreamGetCtx(stream, &context_), "cuStreamGetCtx");
    const Scope scope(*this);
    CUdevice device = 0;
    Check(api_.CtxGetDevice(&device), "cuCtxGetDevice");
    if (device != index) {
        throw InvalidArgument("the stream is on CUDA device " + std::to_string(device) +
                              ", not on " + description_);
    }
}

std::shared_ptr<void> CudaDriver::MakeCurrent() {
    return std::make_shared<Scope>(*this, kEnqueue);
}

std::size_t CudaDriver::GetFreeMemory() {
    const Scope scope(*this);
    std::size_t free = 0;
    std::size_t total = 0;
    Check(api_.MemGetInfo(&free, &total), "cuMemGetInfo");
    return free;
}

void CudaDriver::SynchronizeContext() {
    const Scope scope(*this);
    Check(api_.CtxSynchronize(), "cuCtxSynchronize");
}

/// A context that was reset has no id until its next use, and then a new one.
std::optional<std::uint64_t> CudaDriver::GetContextId() noexcept {
    if (api_.CtxGetId == nullptr) return std::nullopt;
    unsigned long long id = 0;
    return api_.CtxGetId(context_, &id) == CUDA_SUCCESS ? id : UINT64_MAX;
}

bool CudaDriver::EnablePeer(GpuDriver& peer) {
    const int other = peer.GetInfo().index;
    if (other == info_.index) return true;
    int possible = 0;
    Check(api_.DeviceCanAccessPeer(&possible, info_.index, other), "cuDeviceCanAccessPeer");
    if (possible == 0) return false;
    const Scope scope(*this);
    const CUresult result = api_.CtxEnablePeerAccess(static_cast<CUcontext>(peer.GetContext()), 0);
    if (result == CUDA_ERROR_TOO_MANY_PEERS) return false;
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) Check(result, "cuCtxEnablePeerAccess");
    OpenMappingsToPeer(*this, peer.GetContext());
    return true;
}

void* CudaDriver::Allocate(Space space, std::size_t bytes, bool write_combined) {
    const Scope scope(*this);
    if (space == Space::Pinned) {
        unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        if (write_combined) flags |= CU_MEMHOSTALLOC_WRITECOMBINED;
        void* pointer = nullptr;
        Check(api_.MemHostAlloc(&pointer, bytes, flags), "cuMemHostAlloc", bytes);
        return pointer;
    }
    CUdeviceptr address = 0;
    if (space == Space::Managed) {
        Check(api_.MemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL), "cuMemAllocManaged",
              bytes);
    } else {
        Check(api_.MemAlloc(&address, bytes), "cuMemAlloc", bytes);
    }
    return reinterpret_cast<void*>(address);
}

void CudaDriver::Free(Space space, void* pointer) {
    const Scope scope(*this, kRelease);
    if (space == Space::Pinned) {
        Check(api_.MemFreeHost(pointer), "cuMemFreeHost");
    } else {
        Check(api_.MemFree(ToCudaAddress(pointer)), "cuMemFree");
    }
}

void CudaDriver::Register(void* pointer, std::size_t bytes, bool read_only) {
    const Scope scope(*this);
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    if (read_only) flags |= CU_MEMHOSTREGISTER_READ_ONLY;
    const CUresult result = api_.MemHostRegister(pointer, bytes, flags);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) {
        throw InvalidArgument("the range at " + FormatAddress(pointer) + " is already pinned");
    }
    if (result == CUDA_ERROR_NOT_SUPPORTED) {
        throw Unsupported(description_ + " cannot register this host memory");
    }
    Check(result, "cuMemHostRegister", bytes);
}

void CudaDriver::Unregister(void* pointer) {
    const Scope scope(*this, kRelease);
    Check(api_.MemHostUnregister(pointer), "cuMemHostUnregister");
}

void* CudaDriver::GetMappedAddress(void* host) {
    const Scope scope(*this);
    CUdeviceptr address = 0;
    Check(api_.MemHostGetDevicePointer(&address, host, 0), "cuMemHostGetDevicePointer");
    return reinterpret_cast<void*>(address);
}

PointerFacts CudaDriver::Examine(const void* pointer) {
    const Scope scope(*this, kEnqueue);
    PointerFacts facts;
    unsigned type = 0;
    unsigned managed = 0;
    CUdeviceptr base = 0;
    std::array<CUpointer_attribute, 5> which = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, 5> values = {&type, &managed, &facts.device, &base, &facts.size};
    // The plural form gives zeros for ordinary host memory, where the singular one fails.
    Check(api_.PointerGetAttributes(which.size(), which.data(), values.data(),
                                    ToCudaAddress(pointer)),
          "cuPointerGetAttributes");
    if (type != 0) facts.space = type == CU_MEMORYTYPE_HOST ? Space::Pinned : Space::Device;
    if (managed != 0) facts.space = Space::Managed;
    // The host pages of a suspended pool are the device's to reach, and not the host's.
    if (facts.space == Space::Pinned && FindProtected(pointer) == MemoryType::Device) {
        facts.space = Space::Device;
    }
    facts.base = reinterpret_cast<std::byte*>(base);
    if (ToCudaAddress(pointer) - base >= facts.size) facts.size = 0;
    return facts;
}

const std::byte* CudaDriver::FindMappingEnd(const void* pointer) {
    const Scope scope(*this, kEnqueue);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    const CUresult result = api_.MemGetAddressRange(&base, &size, ToCudaAddress(pointer));
    if (result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE) return nullptr;
    Check(result, "cuMemGetAddressRange");
    return reinterpret_cast<const std::byte*>(base + size);
}

PriorityRange CudaDriver::GetPriorities() {
    const Scope scope(*this);
    int least = 0;
    int greatest = 0;
    Check(api_.CtxGetStreamPriorityRange(&least, &greatest), "cuCtxGetStreamPriorityRange");
    return {-least, -greatest};
}

void* CudaDriver::CreateStream(int priority) {
    const Scope scope(*this);
    CUstream stream = nullptr;
    Check(api_.StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -priority),
          "cuStreamCreateWithPriority");
    return stream;
}

void CudaDriver::DestroyStream(void* stream) {
    const Scope scope(*this, kRelease);
    Check(api_.StreamDestroy(AsStream(stream)), "cuStreamDestroy");
}

void CudaDriver::CheckStream(void* stream) {
    if (NeedsContext(stream) || IsCapturing(stream)) return;
    const Scope scope(*this);
    CUcontext context = nullptr;
    // For a green context's stream this gives the primary context, whose memory it uses.
    if (void* green = nullptr;
        api_.StreamGetCtxAndGreen != nullptr &&
        api_.StreamGetCtxAndGreen(AsStream(stream), &context, &green) == CUDA_SUCCESS &&
        context == context_) {
        return;
    }
    Check(api_.StreamGetCtx(AsStream(stream), &context), "cuStreamGetCtx");
    if (context != context_) {
        throw InvalidArgument("the stream belongs to another context than " + description_);
    }
}

std::optional<std::uint64_t> CudaDriver::GetStreamId(void* stream) {
    if (api_.StreamGetId == nullptr || IsCapturing(stream)) return std::nullopt;
    unsigned long long id = 0;
    if (api_.StreamGetId(AsStream(stream), &id) == CUDA_SUCCESS) return id;
    const Scope scope(*this, kEnqueue);
    Check(api_.StreamGetId(AsStream(stream), &id), "cuStreamGetId");
    return id;
}

bool CudaDriver::IsCapturing(void* stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    // Every allocation on a stream asks this, so the context is set only when it has to be.
    if (!NeedsContext(stream) &&
        api_.StreamIsCapturing(AsStream(stream), &status) == CUDA_SUCCESS) {
        return status != CU_STREAM_CAPTURE_STATUS_NONE;
    }
    return IsCapturingInContext(stream);
}

bool CudaDriver::IsCapturingInContext(void* stream) {
    const Scope scope(*this, kEnqueue);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = api_.StreamIsCapturing(AsStream(stream), &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
    Check(result, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool CudaDriver::IsDone(CUresult result, const char* call) const {
    if (result == CUDA_ERROR_NOT_READY) return false;
    Check(result, call);
    return true;
}

bool CudaDriver::QueryStream(void* stream) {
    const Scope scope(*this);
    return IsDone(api_.StreamQuery(AsStream(stream)), "cuStreamQuery");
}

void CudaDriver::FinishStream(void* stream) {
    const Scope scope(*this);
    Check(api_.StreamSynchronize(AsStream(stream)), "cuStreamSynchronize");
}

bool CudaDriver::AwaitEvent(void* stream, void* event) {
    const Scope scope(*this, kEnqueue);
    Check(api_.StreamWaitEvent(AsStream(stream), AsEvent(event), 0), "cuStreamWaitEvent");
    return true;
}

void* CudaDriver::CreateEvent(bool timed) {
    const Scope scope(*this);
    CUevent event = nullptr;
    Check(api_.EventCreate(&event, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "cuEventCreate");
    return event;
}

void CudaDriver::DestroyEvent(void* event) {
    const Scope scope(*this, kRelease);
    Check(api_.EventDestroy(AsEvent(event)), "cuEventDestroy");
}

void CudaDriver::RecordEvent(void* event, void* stream) {
    const Scope scope(*this, kEnqueue);
    Check(api_.EventRecord(AsEvent(event), AsStream(stream)), "cuEventRecord");
}

bool CudaDriver::QueryEvent(void* event) {
    const Scope scope(*this);
    return IsDone(api_.EventQuery(AsEvent(event)), "cuEventQuery");
}

void CudaDriver::WaitEvent(void* event) {
    const Scope scope(*this);
    Check(api_.EventSynchronize(AsEvent(event)), "cuEventSynchronize");
}

float CudaDriver::GetMilliseconds(void* start, void* end) {
    const Scope scope(*this);
    float milliseconds = 0;
    Check(api_.EventElapsedTime(&milliseconds, AsEvent(start), AsEvent(end)), "cuEventElapsedTime");
    return milliseconds;
}

void CudaDriver::Copy(void* dst, const void* src, std::size_t bytes, void* stream) {
    const Scope scope(*this, kEnqueue);
    Check(api_.MemcpyAsync(ToCudaAddress(dst), ToCudaAddress(src), bytes, AsStream(stream)),
          "cuMemcpyAsync", bytes);
}

void CudaDriver::CopyAndFinish(void* dst, const void* src, std::size_t bytes, void* stream) {
    const Scope scope(*this);
    Check(api_.MemcpyAsync(ToCudaAddress(dst), ToCudaAddress(src), bytes, AsStream(stream)),
          "cuMemcpyAsync", bytes);
    Check(api_.StreamSynchronize(AsStream(stream)), "cuStreamSynchronize");
}

bool CudaDriver::CopyRows(const Rows& rows, void* stream) {
    constexpr std::size_t kLargestPitch = 0x7fffffff;
    if (rows.dst_pitch > kLargestPitch || rows.src_pitch > kLargestPitch) return false;
    const Scope scope(*this, kEnqueue);
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = ToCudaAddress(rows.src);
    copy.srcPitch = rows.src_pitch;
    copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.dstDevice = ToCudaAddress(rows.dst);
    copy.dstPitch = rows.dst_pitch;
    copy.WidthInBytes = rows.width;
    copy.Height = rows.height;
    const CUresult result = api_.Memcpy2DAsync(&copy, AsStream(stream));
    if (result == CUDA_ERROR_INVALID_VALUE) return false;
    Check(result, "cuMemcpy2DAsync", rows.width * rows.height);
    return true;
}

void CudaDriver::Fill(void* dst, std::size_t count, std::uint32_t pattern,
                      std::size_t pattern_bytes, void* stream) {
    const Scope scope(*this, kEnqueue);
    const CUdeviceptr address = ToCudaAddress(dst);
    CUstream on = AsStream(stream);
    CUresult result = CUDA_SUCCESS;
    if (pattern_bytes == 1) {
        result = api_.MemsetD8Async(address, static_cast<std::uint8_t>(pattern), count, on);
    } else if (pattern_bytes == 2) {
        result = api_.MemsetD16Async(address, static_cast<std::uint16_t>(pattern), count, on);
    } else {
        result = api_.MemsetD32Async(address, pattern, count, on);
    }
    Check(result, "cuMemsetAsync", count * pattern_bytes);
}

/// A library, unlike a module, belongs to no context: it needs no unloading, which would wait for
/// the device.
void* CudaDriver::FindMoveKernel() {
    if (api_.LibraryLoadData == nullptr) return nullptr;
    return api_.kernels->Find(info_.index, [&] {
        const Scope scope(*this);
        void* library = nullptr;
        void* kernel = nullptr;
        Check(api_.LibraryLoadData(&library, GetMoveKernelPtx(), nullptr, nullptr, 0, nullptr,
                                   nullptr, 0),
              "cuLibraryLoadData");
        Check(api_.LibraryGetKernel(&kernel, library, kMoveKernelName), "cuLibraryGetKernel");
        // The driver may put off compiling the PTX, and so failing, until the kernel is needed.
        CUfunction function = nullptr;
        Check(api_.KernelGetFunction(&function, kernel), "cuKernelGetFunction");
        return kernel;
    });
}

void CudaDriver::Launch(void* kernel, KernelGrid grid, void** arguments, void* stream) {
    const Scope scope(*this);
    Check(api_.LaunchKernel(static_cast<CUfunction>(kernel), grid.groups, 1, 1, grid.group_size, 1,
                            1, 0, AsStream(stream), arguments, nullptr),
          "cuLaunchKernel");
}

CUdevice CudaDriver::GetDeviceAt(Location location) const noexcept {
    return location == Location::Host ? CU_DEVICE_CPU : info_.index;
}

void CudaDriver::Prefetch(void* pointer, std::size_t bytes, Location location, void* stream) {
    const Scope scope(*this);
    Check(api_.MemPrefetchAsync(ToCudaAddress(pointer), bytes, GetDeviceAt(location),
                                AsStream(stream)),
          "cuMemPrefetchAsync", bytes);
}

void CudaDriver::Advise(void* pointer, std::size_t bytes, Advice advice, Location location,
                        bool set) {
    constexpr std::array<std::array<CUmem_advise, 2>, 3> kUnsetAndSet = {{
        {CU_MEM_ADVISE_UNSET_READ_MOSTLY, CU_MEM_ADVISE_SET_READ_MOSTLY},
        {CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, CU_MEM_ADVISE_SET_PREFERRED_LOCATION},
        {CU_MEM_ADVISE_UNSET_ACCESSED_BY, CU_MEM_ADVISE_SET_ACCESSED_BY},
    }};
    const Scope scope(*this);
    Check(api_.MemAdvise(ToCudaAddress(pointer), bytes,
                         kUnsetAndSet.at(static_cast<std::size_t>(advice)).at(set ? 1 : 0),
                         GetDeviceAt(location)),
          "cuMemAdvise", bytes);
}

}  // namespace drv_gpu_lib::detail
