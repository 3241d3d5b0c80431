#pragma once

#include <string>
#include <vector>

#include "backends/cuda/api.hpp"
#include "backends/gpu/driver.hpp"

namespace drv_gpu_lib::detail {

class CudaDriver final : public GpuDriver, public std::enable_shared_from_this<CudaDriver> {
public:
    /// Uses the context of `stream` if one is given, and else the device's primary context.
    CudaDriver(const CudaApi& api, int index, CUstream stream);

    /// Makes the context current, and puts back the thread's own afterwards.
    class Scope {
    public:
        /// A capture in global mode, on any thread, is broken by calls that allocate or wait,
        /// unless the calling thread is in relaxed mode. Release is Relaxed that never throws: what
        /// is not given back now is lost, so the call is made even without the context.
        enum class Mode : std::uint8_t { Enqueue, Relaxed, Release };

        explicit Scope(const CudaDriver& driver, Mode mode = Mode::Relaxed);
        Scope(const Scope&) = delete;
        Scope& operator=(const Scope&) = delete;
        ~Scope();

    private:
        const CudaApi& api_;
        bool pushed_ = false;
        bool relaxed_ = false;
        CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    };

    [[nodiscard]] const CudaApi& GetApi() const noexcept { return api_; }
    [[nodiscard]] std::size_t CountDevices() const noexcept { return device_count_; }
    /// The other devices that can have access to this one's memory.
    [[nodiscard]] const std::vector<int>& GetPeers() const noexcept { return peers_; }
    void Check(CUresult result, const char* call, std::size_t bytes = 0) const {
        if (result != CUDA_SUCCESS) CheckCuda(api_, result, call, bytes, description_);
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::CUDA; }
    [[nodiscard]] const DeviceInfo& GetInfo() const noexcept override { return info_; }
    [[nodiscard]] void* GetContext() const noexcept override { return context_; }
    std::shared_ptr<void> MakeCurrent() override;
    std::size_t GetFreeMemory() override;
    void SynchronizeContext() override;
    std::optional<std::uint64_t> GetContextId() noexcept override;
    bool EnablePeer(GpuDriver& peer) override;

    void* Allocate(Space space, std::size_t bytes, bool write_combined) override;
    void Free(Space space, void* pointer) override;
    void Register(void* pointer, std::size_t bytes, bool read_only) override;
    void Unregister(void* pointer) override;
    void* GetMappedAddress(void* host) override;
    PointerFacts Examine(const void* pointer) override;
    const std::byte* FindMappingEnd(const void* pointer) override;

    PriorityRange GetPriorities() override;
    void* CreateStream(int priority) override;
    void DestroyStream(void* stream) override;
    void CheckStream(void* stream) override;
    std::optional<std::uint64_t> GetStreamId(void* stream) override;
    bool IsCapturing(void* stream) override;
    bool QueryStream(void* stream) override;
    void FinishStream(void* stream) override;
    bool AwaitEvent(void* stream, void* event) override;

    void* CreateEvent(bool timed) override;
    void DestroyEvent(void* event) override;
    [[nodiscard]] bool CanRecordPendingEvent() const noexcept override { return true; }
    void RecordEvent(void* event, void* stream) override;
    bool QueryEvent(void* event) override;
    void WaitEvent(void* event) override;
    float GetMilliseconds(void* start, void* end) override;

    void Copy(void* dst, const void* src, std::size_t bytes, void* stream) override;
    void CopyAndFinish(void* dst, const void* src, std::size_t bytes, void* stream) override;
    bool CopyRows(const Rows& rows, void* stream) override;
    void Fill(void* dst, std::size_t count, std::uint32_t pattern, std::size_t pattern_bytes,
              void* stream) override;
    void* FindMoveKernel() override;
    void Launch(void* kernel, KernelGrid grid, void** arguments, void* stream) override;
    std::optional<GpuCapture> FindCapture(void* stream) override;
    std::vector<void*> ListDependencies(void* node) override;
    void AddDependencies(void* stream, std::vector<void*> nodes) override;
    [[nodiscard]] bool HasUserObjects() const noexcept override { return true; }
    void* CreateUserObject(void* data, void (*on_end)(void*)) override;
    void GiveToGraph(void* graph, void* object) override;

    [[nodiscard]] SharedKind GetSharedKind() const noexcept override { return SharedKind::Cuda; }
    std::size_t GetSharedPageSize() override;
    SharedAllocation AllocateShareable(std::size_t bytes) override;
    SharedAllocation OpenShared(const SharedPages& pages) override;
    void* CreateIpcEvent() override;
    IpcHandle GetIpcHandle(void* event) override;
    void* OpenIpcEvent(const IpcHandle& handle) override;

    void Prefetch(void* pointer, std::size_t bytes, Location location, void* stream) override;
    void Advise(void* pointer, std::size_t bytes, Advice advice, Location location,
                bool set) override;

private:
    [[nodiscard, gnu::noinline]] bool IsCapturingInContext(void* stream);
    [[nodiscard]] bool IsDone(CUresult result, const char* call) const;
    [[nodiscard]] CUdevice GetDeviceAt(Location location) const noexcept;

    CudaApi api_;
    DeviceInfo info_;
    std::string description_;
    std::size_t device_count_;
    std::vector<int> peers_;
    CUcontext context_ = nullptr;
    std::shared_ptr<void> primary_;
};

[[nodiscard]] inline CUdeviceptr ToCudaAddress(const void* pointer) noexcept {
    return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace drv_gpu_lib::detail
