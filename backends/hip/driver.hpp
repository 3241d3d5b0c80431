#pragma once

#include <array>
#include <cstring>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "backends/gpu/driver.hpp"
#include "backends/hip/api.hpp"

namespace drv_gpu_lib::detail {

/// hipMemoryType was renumbered in ROCm 6, so the runtime's version decides, not the header's.
inline Space DecodeMemoryType(int type, bool renumbered) noexcept {
    if (!renumbered) {
        if (type == 0) return Space::Pinned;
        return type == 3 || type == 4 ? Space::Managed : Space::Device;
    }
    if (type == 0) return Space::Pageable;
    if (type == 1) return Space::Pinned;
    return type == 3 || type == 11 ? Space::Managed : Space::Device;
}

/// HIP as it is documented. AmdDriver adds what AMD's runtime needs beyond that.
class HipDriver : public GpuDriver, public std::enable_shared_from_this<HipDriver> {
public:
    HipDriver(const HipApi& api, int index)
        : api_(api),
          info_(DescribeHipDevice(api, index)),
          description_("HIP device " + std::to_string(index) + " (" + info_.name + ")") {
        const HipErrorShield shield(api_);
        Check(api_.RuntimeGetVersion(&version_), "hipRuntimeGetVersion");
    }

    [[nodiscard]] const HipApi& GetApi() const noexcept { return api_; }
    [[nodiscard]] bool IsAtLeast(int major, int minor) const noexcept {
        return version_ >= (major * 10'000'000) + (minor * 100'000);
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::ROCm; }
    [[nodiscard]] const DeviceInfo& GetInfo() const noexcept override { return info_; }
    /// HIP has no context object. No real address is this low.
    [[nodiscard]] void* GetContext() const noexcept override {
        return CastBits<void*>(static_cast<std::intptr_t>(info_.index) + 1);
    }
    std::shared_ptr<void> MakeCurrent() override { return std::make_shared<DeviceScope>(*this); }

    std::size_t GetFreeMemory() override {
        std::size_t free = 0;
        std::size_t total = 0;
        Call("hipMemGetInfo", 0, api_.MemGetInfo, &free, &total);
        return free;
    }
    void SynchronizeContext() override { Call("hipDeviceSynchronize", 0, api_.DeviceSynchronize); }
    bool EnablePeer(GpuDriver& peer) override {
        const int other = peer.GetInfo().index;
        if (other == info_.index) return true;
        int possible = 0;
        Call("hipDeviceCanAccessPeer", 0, api_.DeviceCanAccessPeer, &possible, info_.index, other);
        if (possible == 0) return false;
        const hipError_t result = Try(api_.DeviceEnablePeerAccess, other, 0U);
        if (result != hipErrorPeerAccessAlreadyEnabled) Check(result, "hipDeviceEnablePeerAccess");
        return true;
    }

    void* Allocate(Space space, std::size_t bytes, bool write_combined) override {
        void* pointer = nullptr;
        if (space == Space::Pinned) {
            // Portable alone would give memory that is not coherent.
            unsigned flags = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
            if (write_combined) flags |= hipHostMallocWriteCombined;
            Call("hipHostMalloc", bytes, api_.HostMalloc, &pointer, bytes, flags);
        } else if (space == Space::Managed) {
            Call("hipMallocManaged", bytes, api_.MallocManaged, &pointer, bytes,
                 unsigned{hipMemAttachGlobal});
        } else {
            Call("hipMalloc", bytes, api_.Malloc, &pointer, bytes);
        }
        return pointer;
    }
    void Free(Space space, void* pointer) override {
        Release("hipFree", space == Space::Pinned ? api_.HostFree : api_.Free, pointer);
    }
    void Register(void* pointer, std::size_t bytes, bool read_only) override {
        constexpr unsigned kReadOnly = 0x08;  // HIP 5 has no name for it
        const unsigned flags =
            hipHostRegisterPortable | hipHostRegisterMapped | (read_only ? kReadOnly : 0);
        // ROCm accepts a range twice, and then the first release unpins it for both owners.
        const hipError_t result =
            Examine(pointer).space != Space::Pageable ||
                    Examine(static_cast<std::byte*>(pointer) + bytes - 1).space != Space::Pageable
                ? hipErrorHostMemoryAlreadyRegistered
                : Try(api_.HostRegister, pointer, bytes, flags);
        if (result == hipErrorHostMemoryAlreadyRegistered) {
            throw InvalidArgument("the range at " + FormatAddress(pointer) + " is already pinned");
        }
        Check(result, "hipHostRegister", bytes);
    }
    void Unregister(void* pointer) override {
        Release("hipHostUnregister", api_.HostUnregister, pointer);
    }
    void* GetMappedAddress(void* host) override {
        void* address = nullptr;
        Call("hipHostGetDevicePointer", 0, api_.HostGetDevicePointer, &address, host, 0U);
        return address;
    }
    PointerFacts Examine(const void* pointer) override {
        const Scope scope(*this);
        hipPointerAttribute_t attributes{};
        const hipError_t result = api_.PointerGetAttributes(&attributes, pointer);
        if (result == hipErrorInvalidValue) return {};  // how ROCm 5 says "not ours"
        Check(result, "hipPointerGetAttributes");
        int type = 0;  // the first field, whose name changed in ROCm 5.5
        std::memcpy(&type, &attributes, sizeof type);
        PointerFacts facts;
        facts.space =
            attributes.isManaged != 0 ? Space::Managed : DecodeMemoryType(type, IsAtLeast(6, 0));
        facts.device = attributes.device;
        if (facts.space == Space::Pageable) return facts;
        hipDeviceptr_t base{};
        const hipError_t ranged =
            api_.MemGetAddressRange(&base, &facts.size, CastBits<hipDeviceptr_t>(pointer));
        // ROCm gives the size of a registration, and its start only through another call.
        if (ranged == hipSuccess && base == hipDeviceptr_t{} &&
            api_.PointerGetAttribute != nullptr) {
            constexpr int kRangeStart = 11;  // HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR
            Check(api_.PointerGetAttribute(static_cast<void*>(&base), kRangeStart, pointer),
                  "hipPointerGetAttribute");
        }
        facts.base = CastBits<std::byte*>(base);
        const std::size_t into = CastBits<std::uintptr_t>(pointer) - CastBits<std::uintptr_t>(base);
        if (ranged != hipSuccess || into >= facts.size) facts.size = 0;
        return facts;
    }
    const std::byte* FindMappingEnd(const void* pointer) override {
        hipDeviceptr_t base{};
        std::size_t size = 0;
        const hipError_t result =
            Try(api_.MemGetAddressRange, &base, &size, CastBits<hipDeviceptr_t>(pointer));
        if (result == hipErrorNotFound || result == hipErrorInvalidValue) return nullptr;
        Check(result, "hipMemGetAddressRange");
        return CastBits<std::byte*>(base) + size;
    }

    PriorityRange GetPriorities() override {
        int least = 0;
        int greatest = 0;
        Call("hipDeviceGetStreamPriorityRange", 0, api_.DeviceGetStreamPriorityRange, &least,
             &greatest);
        return {-least, -greatest};
    }
    void* CreateStream(int priority) override {
        hipStream_t stream = nullptr;
        Call("hipStreamCreateWithPriority", 0, api_.StreamCreateWithPriority, &stream,
             unsigned{hipStreamNonBlocking}, -priority);
        return stream;
    }
    void DestroyStream(void* stream) override {
        Release("hipStreamDestroy", api_.StreamDestroy, Stream(stream));
    }
    /// ROCm 5 cannot tell a stream's device, and probing a dead handle crashes ROCm 7.
    void CheckStream(void* /*stream*/) override {}
    std::optional<std::uint64_t> GetStreamId(void* stream) override {
        if (api_.StreamGetId == nullptr || IsCapturing(stream)) return std::nullopt;
        unsigned long long id = 0;
        const HipErrorShield shield(api_);
        Check(api_.StreamGetId(Stream(stream), &id), "hipStreamGetId");
        return id;
    }
    bool IsCapturing(void* stream) override {
        hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
        const HipErrorShield shield(api_);
        const DeviceScope device(*this);
        const hipError_t result = api_.StreamIsCapturing(Stream(stream), &status);
        if (result == hipErrorStreamCaptureImplicit) return true;
        Check(result, "hipStreamIsCapturing");
        return status != hipStreamCaptureStatusNone;
    }
    bool QueryStream(void* stream) override {
        return IsDone(Try(api_.StreamQuery, Stream(stream)), "hipStreamQuery");
    }
    void FinishStream(void* stream) override {
        Call("hipStreamSynchronize", 0, api_.StreamSynchronize, Stream(stream));
    }
    bool AwaitEvent(void* stream, void* event) override {
        const hipError_t result = Try(api_.StreamWaitEvent, Stream(stream), Event(event), 0U);
        // AMD's runtime refuses an event from before its stream began to capture.
        if (result == hipErrorStreamCaptureIsolation && !IsCapturing(stream)) return false;
        Check(result, "hipStreamWaitEvent");
        return true;
    }

    void* CreateEvent(bool timed) override {
        hipEvent_t event = nullptr;
        // Without the release, a wait would not show writes to pinned memory that is not coherent.
        const unsigned flags =
            (timed ? hipEventDefault : hipEventDisableTiming) | hipEventReleaseToSystem;
        Call("hipEventCreateWithFlags", 0, api_.EventCreateWithFlags, &event, flags);
        return event;
    }
    void DestroyEvent(void* event) override {
        Release("hipEventDestroy", api_.EventDestroy, Event(event));
    }
    [[nodiscard]] bool CanRecordPendingEvent() const noexcept override { return false; }
    void RecordEvent(void* event, void* stream) override {
        Call("hipEventRecord", 0, api_.EventRecord, Event(event), Stream(stream));
    }
    bool QueryEvent(void* event) override {
        return IsDone(Try(api_.EventQuery, Event(event)), "hipEventQuery");
    }
    void WaitEvent(void* event) override {
        Call("hipEventSynchronize", 0, api_.EventSynchronize, Event(event));
    }
    float GetMilliseconds(void* start, void* end) override {
        float milliseconds = 0;
        Call("hipEventElapsedTime", 0, api_.EventElapsedTime, &milliseconds, Event(start),
             Event(end));
        return milliseconds;
    }

    void Copy(void* dst, const void* src, std::size_t bytes, void* stream) override {
        // Enqueueing is safe during any capture, so this skips the relaxed mode that Call enters.
        const HipErrorShield shield(api_);
        const DeviceScope device(*this);
        Check(api_.MemcpyAsync(dst, src, bytes, hipMemcpyDefault, Stream(stream)), "hipMemcpyAsync",
              bytes);
    }
    void CopyAndFinish(void* dst, const void* src, std::size_t bytes, void* stream) override {
        const Scope scope(*this);
        Check(api_.MemcpyAsync(dst, src, bytes, hipMemcpyDefault, Stream(stream)), "hipMemcpyAsync",
              bytes);
        const hipError_t result = api_.StreamSynchronize(Stream(stream));
        if (result == hipErrorStreamCaptureUnsupported) {
            FinishStream(stream);  // which may know another way
        } else {
            Check(result, "hipStreamSynchronize");
        }
    }
    bool CopyRows(const Rows& rows, void* stream) override {
        const hipError_t result =
            Try(api_.Memcpy2DAsync, rows.dst, rows.dst_pitch, rows.src, rows.src_pitch, rows.width,
                rows.height, hipMemcpyDefault, Stream(stream));
        if (result == hipErrorInvalidValue || result == hipErrorInvalidPitchValue) return false;
        Check(result, "hipMemcpy2DAsync", rows.width * rows.height);
        return true;
    }
    void Fill(void* dst, std::size_t count, std::uint32_t pattern, std::size_t pattern_bytes,
              void* stream) override {
        const auto address = CastBits<hipDeviceptr_t>(dst);
        const auto value = static_cast<int>(pattern);
        if (pattern_bytes == 1) {
            Call("hipMemsetAsync", count, api_.MemsetAsync, dst, value, count, Stream(stream));
        } else if (pattern_bytes == 2) {
            Call("hipMemsetD16Async", 2 * count, api_.MemsetD16Async, address,
                 static_cast<std::uint16_t>(pattern), count, Stream(stream));
        } else {
            Call("hipMemsetD32Async", 4 * count, api_.MemsetD32Async, address, value, count,
                 Stream(stream));
        }
    }

    void* FindMoveKernel() override {
        if (api_.compile == nullptr) return nullptr;
        return api_.kernels->Find(info_.index, [&]() -> void* {
            // The runtime reads the code object again when it first launches the kernel.
            const char* const code =
                api_.kernels->Keep(api_.compile(GetMoveKernelSource(), info_.architecture));
            hipModule_t module = nullptr;
            hipFunction_t kernel = nullptr;
            Call("hipModuleLoadData", 0, api_.ModuleLoadData, &module, code);
            Call("hipModuleGetFunction", 0, api_.ModuleGetFunction, &kernel, module,
                 kMoveKernelName);
            return kernel;
        });
    }
    void Launch(void* kernel, KernelGrid grid, void** arguments, void* stream) override {
        Call("hipModuleLaunchKernel", 0, api_.ModuleLaunchKernel,
             static_cast<hipFunction_t>(kernel), grid.groups, 1U, 1U, grid.group_size, 1U, 1U, 0U,
             Stream(stream), arguments, nullptr);
    }

    std::optional<GpuCapture> FindCapture(void* stream) override;
    std::vector<void*> ListDependencies(void* node) override;
    void AddDependencies(void* stream, std::vector<void*> nodes) override;
    [[nodiscard]] bool HasUserObjects() const noexcept override {
        return api_.UserObjectCreate != nullptr;
    }
    void* CreateUserObject(void* data, void (*on_end)(void*)) override;
    void GiveToGraph(void* graph, void* object) override;

    [[nodiscard]] SharedKind GetSharedKind() const noexcept override { return SharedKind::Hip; }
    std::size_t GetSharedPageSize() override { return 2 * kMiB; }
    SharedAllocation AllocateShareable(std::size_t bytes) override;
    SharedAllocation OpenShared(const SharedPages& pages) override;
    void* CreateIpcEvent() override;
    IpcHandle GetIpcHandle(void* event) override;
    void* OpenIpcEvent(const IpcHandle& handle) override;

    void Prefetch(void* pointer, std::size_t bytes, Location location, void* stream) override {
        Call("hipMemPrefetchAsync", bytes, api_.MemPrefetchAsync, pointer, bytes,
             GetDeviceAt(location), Stream(stream));
    }
    void Advise(void* pointer, std::size_t bytes, Advice advice, Location location,
                bool set) override {
        hipMemoryAdvise which = set ? hipMemAdviseSetReadMostly : hipMemAdviseUnsetReadMostly;
        if (advice == Advice::PreferredLocation) {
            which = set ? hipMemAdviseSetPreferredLocation : hipMemAdviseUnsetPreferredLocation;
        } else if (advice == Advice::AccessedBy) {
            which = set ? hipMemAdviseSetAccessedBy : hipMemAdviseUnsetAccessedBy;
        }
        Call("hipMemAdvise", bytes, api_.MemAdvise, pointer, bytes, which, GetDeviceAt(location));
    }

    // Each of the first three makes one call on our device.
    template <typename Function, typename... Arguments>
    [[nodiscard]] hipError_t Try(Function function, Arguments... arguments) const {
        const Scope scope(*this);
        return function(arguments...);
    }

    template <typename Function, typename... Arguments>
    void Call(const char* name, std::size_t bytes, Function function,
              Arguments... arguments) const {
        Check(Try(function, arguments...), name, bytes);
    }

    /// What is not given back now is lost, so this makes the call even without the device.
    template <typename Function, typename Handle>
    void Release(const char* name, Function function, Handle handle) const {
        const HipErrorShield shield(api_);
        hipError_t result = hipSuccess;
        if (!Succeeds([&] { result = Try(function, handle); })) result = function(handle);
        Check(result, name);
    }

    void Check(hipError_t result, const char* call, std::size_t bytes = 0) const {
        if (result != hipSuccess) CheckHip(api_, result, call, bytes, description_);
    }
    [[nodiscard]] bool IsDone(hipError_t result, const char* call) const {
        if (result != hipErrorNotReady) Check(result, call);
        return result == hipSuccess;
    }
    [[nodiscard]] int GetDeviceAt(Location location) const noexcept {
        return location == Location::Host ? hipCpuDeviceId : info_.index;
    }
    /// Several of AMD's calls take the handle of hipStreamLegacy for an address.
    static hipStream_t Stream(void* stream) noexcept {
        return CastBits<std::uintptr_t>(stream) == kLegacyStream ? nullptr
                                                                 : static_cast<hipStream_t>(stream);
    }
    static hipEvent_t Event(void* event) noexcept { return static_cast<hipEvent_t>(event); }

private:
    /// Makes the device current, and puts back the thread's own afterwards.
    class DeviceScope {
    public:
        explicit DeviceScope(const HipDriver& driver) : api_(driver.api_) {
            driver.Check(api_.GetDevice(&previous_), "hipGetDevice");
            switched_ = previous_ != driver.info_.index;
            if (switched_) driver.Check(api_.SetDevice(driver.info_.index), "hipSetDevice");
        }
        DeviceScope(const DeviceScope&) = delete;
        DeviceScope& operator=(const DeviceScope&) = delete;
        ~DeviceScope() {
            if (switched_ && !IsProcessHalted()) static_cast<void>(api_.SetDevice(previous_));
        }

    private:
        const HipApi& api_;
        int previous_ = 0;
        bool switched_ = false;
    };

    /// For calls on our device, in the relaxed capture mode that keeps them from breaking another
    /// stream's capture.
    class Scope {
    public:
        explicit Scope(const HipDriver& driver)
            : shield_(driver.api_),
              device_(driver),
              exchange_(driver.api_.ThreadExchangeStreamCaptureMode) {
            if (exchange_ != nullptr && exchange_(&mode_) != hipSuccess) exchange_ = nullptr;
        }
        Scope(const Scope&) = delete;
        Scope& operator=(const Scope&) = delete;
        ~Scope() {
            if (exchange_ != nullptr && !IsProcessHalted()) static_cast<void>(exchange_(&mode_));
        }

    private:
        HipErrorShield shield_;
        DeviceScope device_;
        decltype(HipApi::ThreadExchangeStreamCaptureMode) exchange_;
        hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
    };

    HipApi api_;
    DeviceInfo info_;
    std::string description_;
    int version_ = 0;
};

}  // namespace drv_gpu_lib::detail
