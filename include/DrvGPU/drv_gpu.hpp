#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/diagnostics/tags.hpp"
#include "DrvGPU/memory/advisor.hpp"
#include "DrvGPU/memory/buffer.hpp"
#include "DrvGPU/memory/buffer_streams.hpp"
#include "DrvGPU/memory/copy.hpp"
#include "DrvGPU/memory/device_access.hpp"
#include "DrvGPU/memory/external_cl_buffer_adapter.hpp"
#include "DrvGPU/memory/external_pointer_adapter.hpp"
#include "DrvGPU/memory/host_registration.hpp"
#include "DrvGPU/memory/images.hpp"
#include "DrvGPU/memory/managed.hpp"
#include "DrvGPU/memory/memory_manager.hpp"
#include "DrvGPU/memory/memory_pool.hpp"
#include "DrvGPU/memory/migration.hpp"
#include "DrvGPU/memory/pipeline.hpp"
#include "DrvGPU/memory/pitched_buffer.hpp"
#include "DrvGPU/memory/read_only.hpp"
#include "DrvGPU/memory/sharing.hpp"
#include "DrvGPU/version.hpp"

namespace drv_gpu_lib {

/// One device: its backend and its memory manager. It may die before or after its buffers.
class DrvGPU {
public:
    /// Touches no driver; Initialize does.
    explicit DrvGPU(BackendType type = BackendType::AUTO, int device_index = 0,
                    MemoryOptions options = {})
        : parts_(std::make_unique<Parts>()) {
        parts_->type = type;
        parts_->device_index = device_index;
        parts_->options = std::move(options);
    }

    /// On a backend that is already open, such as one of your own. The result is initialised.
    explicit DrvGPU(std::shared_ptr<IBackend> backend, MemoryOptions options = {})
        : DrvGPU(BackendType::AUTO, 0, std::move(options)) {
        Attach(std::move(backend));
    }

    /// On the application's own handles, which are never destroyed. The result is initialised, and
    /// its default stream is the one given. An out-of-order queue is made safe with barriers.
    [[nodiscard]] static DrvGPU CreateFromExternalOpenCL(int device_index, cl_context context,
                                                         cl_device_id device,
                                                         cl_command_queue queue,
                                                         MemoryOptions options = {}) {
        return DrvGPU(AdoptBackend(BackendType::OPENCL, device_index, {context, device, queue}),
                      std::move(options));
    }
    /// `stream` is a hipStream_t or a cudaStream_t. It may be destroyed after the last call
    /// that runs on it.
    [[nodiscard]] static DrvGPU CreateFromExternalROCm(int device_index, void* stream,
                                                       MemoryOptions options = {}) {
        return DrvGPU(AdoptBackend(BackendType::ROCm, device_index, {nullptr, nullptr, stream}),
                      std::move(options));
    }
    [[nodiscard]] static DrvGPU CreateFromExternalCUDA(int device_index, void* stream,
                                                       MemoryOptions options = {}) {
        return DrvGPU(AdoptBackend(BackendType::CUDA, device_index, {nullptr, nullptr, stream}),
                      std::move(options));
    }

    /// Opens the device; a second call does nothing. Throws Unsupported, with the reason, if the
    /// backend is missing, and InvalidArgument for an index that it does not have.
    void Initialize() {
        detail::RequireRunningProcess();
        if (!parts_) throw InvalidArgument("the DrvGPU was moved from");
        const detail::HeldReports reports;
        const std::lock_guard lock(parts_->mutex);
        if (!IsInitialized()) Attach(CreateBackend(parts_->type, parts_->device_index));
    }

    [[nodiscard]] bool IsInitialized() const noexcept {
        return parts_ && parts_->ready.load(std::memory_order_acquire);
    }

    /// These throw InvalidArgument before Initialize.
    [[nodiscard]] MemoryManager& GetMemoryManager() const { return *GetParts().memory; }
    [[nodiscard]] IBackend& GetBackend() const { return *GetParts().backend; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const { return GetBackend().GetDeviceInfo(); }

    /// Waits for all work on the device. Throws DeviceError if some of it failed.
    void Synchronize() const { GetMemoryManager().Synchronize(); }

private:
    struct Parts {
        BackendType type = BackendType::AUTO;
        int device_index = 0;
        MemoryOptions options;
        std::mutex mutex;
        std::atomic<bool> ready{false};
        std::shared_ptr<IBackend> backend;
        std::unique_ptr<MemoryManager> memory;
    };

    void Attach(std::shared_ptr<IBackend> backend) {
        // Buffers share it through shared_from_this, which an aliasing pointer does not set up.
        if (backend && backend->weak_from_this().expired()) {
            IBackend* const address = backend.get();
            backend = std::shared_ptr<IBackend>(
                address, [owner = backend](IBackend* /*same*/) mutable { owner.reset(); });
        }
        static_cast<void>(TransferOptions());  // A bad variable fails here, not at the first copy.
        parts_->memory = std::make_unique<MemoryManager>(backend.get(), parts_->options);
        parts_->backend = std::move(backend);
        parts_->ready.store(true, std::memory_order_release);
    }

    [[nodiscard]] Parts& GetParts() const {
        if (!IsInitialized()) throw InvalidArgument("call DrvGPU::Initialize first");
        return *parts_;
    }

    std::unique_ptr<Parts> parts_;
};

/// The process's one DrvGPU for a device, which the Python package and the libraries that it serves
/// use too. It is opened at the first call, with the settings of the environment, and never closed.
[[nodiscard]] DRVGPU_API DrvGPU& GetSharedDevice(BackendType type = BackendType::AUTO,
                                                 int device_index = 0);

namespace detail {

/// Adds to what a shared device asks, for good, before an allocation fails. True means that memory
/// was freed.
DRVGPU_API void OnSharedShortage(std::function<bool(MemoryManager&)> relieve);

}  // namespace detail

/// Every device of a backend, initialised and with a manager each. Their Shared memory is portable:
/// any of them (on OpenCL, any of one platform) can use it.
[[nodiscard]] inline std::vector<DrvGPU> OpenAllDevices(BackendType type = BackendType::AUTO,
                                                        const MemoryOptions& options = {}) {
    std::vector<DrvGPU> devices;
    for (std::shared_ptr<IBackend>& backend : CreateAllBackends(type))
        devices.emplace_back(std::move(backend), options);
    return devices;
}

/// The device whose manager could allocate the most now. A GPU comes before any other device.
[[nodiscard]] inline DrvGPU& PickMostFreeMemory(std::vector<DrvGPU>& devices) {
    DrvGPU* best = nullptr;
    std::pair<bool, std::size_t> most;
    for (DrvGPU& device : devices) {
        const std::pair rank(device.GetDeviceInfo().is_gpu,
                             device.GetMemoryManager().GetAvailableMemory());
        if (best != nullptr && rank <= most) continue;
        best = &device;
        most = rank;
    }
    if (best == nullptr) throw InvalidArgument("there is no device to pick from");
    return *best;
}

}  // namespace drv_gpu_lib
