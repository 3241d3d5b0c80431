// Host memory behind the device interface. Its streams run each command as it is enqueued.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <optional>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/core/traits.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "backends/kernel/move_kernel.hpp"
#include "backends/providers.hpp"
#include "src/core/host_allocation.hpp"
#include "src/core/shared_pages.hpp"
#include "src/system/records.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {
namespace {

class CpuEvent final : public IEvent {
public:
    explicit CpuEvent(bool timed) {
        if (timed) time_ = std::chrono::steady_clock::now();
    }

    bool Query() override { return true; }
    void Wait() override {}
    double GetSecondsSince(IEvent& start) override {
        const auto* const earlier = dynamic_cast<const CpuEvent*>(&start);
        if (earlier == nullptr || !earlier->time_ || !time_) {
            throw InvalidArgument("both events must come from timing streams of one device");
        }
        return std::chrono::duration<double>(*time_ - *earlier->time_).count();
    }

private:
    std::optional<std::chrono::steady_clock::time_point> time_;
};

/// The work before a record is done by then, in every process, so there is nothing to share.
class CpuSharedEvent final : public ISharedEvent {
public:
    [[nodiscard]] IpcHandle GetHandle() const noexcept override { return {}; }
    void Record(IQueue& /*queue*/) override {}
    void Precede(IQueue& /*queue*/) override {}
    bool Query() override { return true; }
    void Wait() override {}
};

class CpuQueue final : public IQueue {
public:
    explicit CpuQueue(void* native) noexcept : native_(native) {}

    [[nodiscard]] void* GetNative() const noexcept override { return native_; }

    void Copy(const Region& dst, const Region& src, std::size_t bytes) override {
        std::memcpy(dst.Address(), src.Address(), bytes);
    }
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
              std::size_t pattern_bytes) override {
        std::byte* const begin = dst.Address();
        std::memcpy(begin, &pattern, pattern_bytes);
        for (std::size_t done = pattern_bytes; done < bytes; done *= 2) {
            std::memcpy(begin + done, begin, std::min(done, bytes - done));
        }
    }

    std::shared_ptr<IEvent> Record(bool timed) override { return MakeInRecord<CpuEvent>(timed); }
    bool Await(IEvent& event) override { return dynamic_cast<CpuEvent*>(&event) != nullptr; }
    void Finish() override {}
    bool IsIdle() override { return true; }

private:
    void* native_;
};

const DeviceInfo& GetHostInfo() {
    static const auto* const host = [] {
        auto* const info = new DeviceInfo;
        info->name = GetProcessorName();
        info->vendor = "host";
        info->architecture = "cpu";
        info->total_memory = GetHostMemory();
        info->max_allocation = info->total_memory;
        info->integrated = true;
        info->portable_pinned = true;
        info->compute_units = GetUsableCores();
        info->warp_size = 1;
        info->memory_types.assign(kMemoryTypes.begin(), kMemoryTypes.end());
        info->sharing = {true, true, true, true};
        return info;
    }();
    return *host;
}

class CpuBackend final : public IBackend,
                         public ITraits,
                         public IVirtualMemory,
                         public IHostPages,
                         public ISharedMemory,
                         public ISharedEvents,
                         public IMoveKernel,
                         public IHostRegistration {
public:
    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::CPU; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return *info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override {
        return GetFreeHostMemory();
    }
    [[nodiscard]] void* GetNativeContext() const noexcept override {
        return const_cast<DeviceInfo*>(info_);
    }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType /*type*/) const noexcept override { return true; }
    /// No work is ever pending, so a handle has nothing to outlive or to be mistaken for.
    [[nodiscard]] StreamIdentity IdentifyStream(void* native) const override {
        return {reinterpret_cast<std::uintptr_t>(native), /*reliable=*/true, /*per_thread=*/false};
    }
    [[nodiscard]] BackendTraits GetTraits() const noexcept override {
        BackendTraits traits;
        traits.recognises_pointers = true;
        traits.retains_streams = true;
        traits.identifies_outside_captures = true;
        return traits;
    }

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return kHugePage; }
    Allocation ReserveAddresses(std::size_t bytes) override {
        return ToAllocation(ReserveHostAddresses(bytes), bytes);
    }
    Allocation CommitPages(void* address, std::size_t bytes) override {
        return ToAllocation(CommitHostPages(address, bytes), bytes);
    }

    Allocation CreateHostPages(std::size_t bytes) override {
        return ToAllocation(AllocateRemappable(bytes), bytes);
    }
    Allocation MapHostPages(void* address, const Allocation& pages) override {
        return ToAllocation(MapAgain(address, pages.block.pointer, pages.size), pages.size);
    }

    std::size_t GetSharedPageSize() override { return kSharedHostPage; }
    SharedAllocation AllocateShareable(std::size_t bytes) override {
        return AllocateSharedHostPages(bytes);
    }
    bool CanOpen(SharedKind kind) override { return kind == SharedKind::Host; }
    SharedAllocation OpenShared(const SharedPages& pages) override {
        return OpenSharedHostPages(pages);
    }

    [[nodiscard]] SharedKind GetSharedKind() const noexcept override { return SharedKind::Host; }
    std::shared_ptr<ISharedEvent> CreateSharedEvent() override {
        return std::make_shared<CpuSharedEvent>();
    }
    std::shared_ptr<ISharedEvent> OpenSharedEvent(const IpcHandle& /*handle*/) override {
        return CreateSharedEvent();
    }

    Allocation RegisterHostMemory(void* pointer, std::size_t bytes) override {
        return {{pointer}, bytes, nullptr};
    }

    bool LoadMoveKernel() override { return true; }
    bool IsInKernelReach(const Region& /*region*/, bool /*written*/) override { return true; }
    void LaunchMove(IQueue& /*queue*/, const MoveLaunch& launch) override {
        ForEachMove(launch.dst.base, launch.src.base, launch.table.base, MakeMoveShape(launch),
                    std::memcpy);
    }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        return AllocateHostMemory(request.size, request.alignment);
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override {
        return std::make_shared<CpuQueue>(nullptr);
    }
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override {
        // A handle is also the stream's id, so none may recur, as an address would.
        static std::atomic<std::uintptr_t> handles{0};
        return std::make_shared<CpuQueue>(reinterpret_cast<void*>(++handles));
    }
    std::shared_ptr<IQueue> BorrowQueue(void* native) override {
        return std::make_shared<CpuQueue>(native);
    }
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }

private:
    const DeviceInfo* info_ = &GetHostInfo();
};

}  // namespace

Provider GetCpuProvider() noexcept {
    return {[] { return std::vector<DeviceInfo>{GetHostInfo()}; },
            [](int index, const ExternalHandles* /*handles*/) -> std::shared_ptr<IBackend> {
                CheckDeviceIndex(BackendType::CPU, index, 1);
                HaltOnFork();
                return MakeForkSafe<CpuBackend>();
            }};
}

}  // namespace drv_gpu_lib::detail
