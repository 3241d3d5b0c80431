#include <algorithm>
#include <map>
#include <utility>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/detail/core/traits.hpp"
#include "backends/opencl/memory.hpp"
#include "backends/opencl/move_kernel.hpp"
#include "backends/opencl/queue.hpp"
#include "backends/opencl/shaped_copies.hpp"
#include "backends/opencl/sharing.hpp"
#include "backends/providers.hpp"
#include "backends/release.hpp"

namespace drv_gpu_lib::detail {
namespace {

class ClBackend final : public IBackend,
                        public ITraits,
                        public ClShapedCopies,
                        public ClMoveKernel,
                        public ClSharing,
                        public IStreamPriority,
                        public IHandleImport,
                        public IPointerImport,
                        public IMigration {
public:
    /// `queue` is the application's, or null to create one.
    ClBackend(const std::shared_ptr<ClContext>& context, cl_command_queue queue)
        : ClShapedCopies(context),
          ClMoveKernel(context),
          ClSharing(context, &memory_),
          context_(context),
          api_(context->GetApi()),
          memory_(context),
          default_queue_(std::make_shared<ClQueue>(context, queue != nullptr
                                                                ? context->RetainQueue(queue)
                                                                : context->CreateQueue(false))) {
        // clEnqueueSVMMigrateMem came in 2.1, and an older driver has no entry for it.
        const std::string version = GetClText(api_, context->GetDevice(), CL_DEVICE_VERSION);
        can_migrate_ = api_.EnqueueSVMMigrateMem != nullptr && version >= "OpenCL 2.1" &&
                       !GetDeviceInfo().integrated;
        const std::string extensions = GetClText(api_, context_->GetDevice(), CL_DEVICE_EXTENSIONS);
        tells_free_memory_ = extensions.find("cl_amd_device_attribute_query") != std::string::npos;
        has_priorities_ = api_.CreateCommandQueueWithProperties != nullptr &&
                          version >= "OpenCL 2.0" &&
                          extensions.find("cl_khr_priority_hints") != std::string::npos;
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::OPENCL; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override {
        return context_->GetInfo();
    }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override {
        RequireRunningProcess();
        return tells_free_memory_ ? FindFreeClMemory(api_, context_->GetDevice()) : std::nullopt;
    }
    [[nodiscard]] void* GetNativeContext() const noexcept override {
        return context_->GetContext();
    }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return context_->GetDevice(); }
    [[nodiscard]] bool IsDivisible(MemoryType type) const noexcept override {
        if (type == MemoryType::Device || type == MemoryType::Shared) return false;
        return type == MemoryType::Host || GetDeviceInfo().sharing.fine_grain;
    }
    /// We hold a reference to each queue that we know, so its handle cannot be reused.
    [[nodiscard]] StreamIdentity IdentifyStream(void* native) const override {
        return {reinterpret_cast<std::uintptr_t>(native), /*reliable=*/true, /*per_thread=*/false};
    }
    [[nodiscard]] BackendTraits GetTraits() const noexcept override {
        BackendTraits traits;
        traits.device_memory_is_handle = true;
        traits.shared_memory_is_handle = true;
        traits.maps_coarse_memory = true;
        traits.limits_every_allocation = true;
        traits.releases_cheaply = true;
        traits.releases_lazily = true;
        traits.retains_streams = true;
        traits.timed_events_cover_device = context_->MarksByBarriers();
        traits.counts_queued_uses = context_->CountsQueuedUses();
        traits.identifies_outside_captures = true;
        return traits;
    }

    ForeignMemory ImportHandle(void* handle) override {
        auto* const buffer = static_cast<cl_mem>(handle);
        if (buffer == nullptr) throw InvalidArgument("the cl_mem is null");
        cl_mem_object_type type = 0;
        const cl_int result =
            api_.GetMemObjectInfo(buffer, CL_MEM_TYPE, sizeof type, &type, nullptr);
        if (result == CL_INVALID_MEM_OBJECT) throw InvalidArgument("the handle is not a cl_mem");
        context_->Check(result, "clGetMemObjectInfo");
        if (type != CL_MEM_OBJECT_BUFFER) {
            throw InvalidArgument("the cl_mem is an image or a pipe, not a buffer");
        }
        ForeignMemory memory;
        memory.allocation = {{buffer, buffer}, QueryBuffer<std::size_t>(buffer, CL_MEM_SIZE), {}};
        auto* const home = QueryBuffer<cl_context>(buffer, CL_MEM_CONTEXT);
        if (home != context_->GetContext()) memory.server = GetSibling(home);
        context_->Check(api_.RetainMemObject(buffer), "clRetainMemObject");
        memory.allocation.owner = Own(buffer, [release = api_.ReleaseMemObject](void* dying) {
            release(static_cast<cl_mem>(dying));
        });
        return memory;
    }
    void ReleaseHandle(void* handle) noexcept override {
        ReleaseQuietly([&] { api_.ReleaseMemObject(static_cast<cl_mem>(handle)); });
    }
    bool IsReferenced(void* handle) override {
        return QueryBuffer<cl_uint>(static_cast<cl_mem>(handle), CL_MEM_REFERENCE_COUNT) != 1;
    }

    Allocation CreateView(void* handle, std::size_t offset, std::size_t bytes) override {
        const cl_buffer_region region{offset, bytes};
        cl_int result = CL_SUCCESS;
        cl_mem view = api_.CreateSubBuffer(static_cast<cl_mem>(handle), 0,
                                           CL_BUFFER_CREATE_TYPE_REGION, &region, &result);
        context_->CheckAllocation(result, "clCreateSubBuffer", bytes);
        return {{view, view},
                bytes,
                std::shared_ptr<_cl_mem>(ClRef<cl_mem>(view, {api_.ReleaseMemObject}))};
    }
    Region GetRoot(const Region& region) override { return context_->GetRoot(region); }

    /// OpenCL has no query for a pointer, so the caller's word decides.
    ForeignMemory ImportPointer(void* pointer, std::size_t bytes,
                                std::optional<MemoryType> stated) override {
        if (stated != MemoryType::SVM && stated != MemoryType::Unified) {
            const auto pinned = context_->GetPinned().Find(pointer);
            return {
                {{pointer}, pinned ? pinned->bytes : kUnlimited, {}}, MemoryType::Host, nullptr};
        }
        CheckRequest({bytes, MemoryType::SVM});
        return {memory_.WrapSvm(pointer, bytes), *stated, nullptr};
    }
    std::function<void(void*)> GetDeleter(void* /*pointer*/, MemoryType type) override {
        if (type == MemoryType::Host) {
            throw InvalidArgument("OpenCL cannot free host memory; borrow it, or pass a deleter");
        }
        return [context = context_](void* dying) {
            ReleaseQuietly([&] { context->GetApi().SVMFree(context->GetContext(), dying); });
        };
    }
    Space ClassifyHostRange(const void* pointer, std::size_t bytes) override {
        return context_->GetPinned().Holds(pointer, bytes) ? Space::Pinned : Space::Pageable;
    }

    bool Prefetch(IQueue& queue, void* pointer, std::size_t bytes, Location location) override {
        if (!can_migrate_) return false;
        const void* range = pointer;
        const cl_mem_migration_flags flags =
            location == Location::Host ? CL_MIGRATE_MEM_OBJECT_HOST : 0;
        const cl_int result =
            dynamic_cast<ClQueue&>(queue).TryInOrder([&](cl_command_queue native) {
                return api_.EnqueueSVMMigrateMem(native, 1, &range, &bytes, flags, 0, nullptr,
                                                 nullptr);
            });
        if (result == CL_INVALID_OPERATION) return false;
        context_->Check(result, "clEnqueueSVMMigrateMem", bytes);
        return true;
    }
    bool Advise(void* /*pointer*/, std::size_t /*bytes*/, Advice /*advice*/,
                Location /*location*/) override {
        return false;
    }

    PriorityRange GetPriorities() override {
        return has_priorities_ ? PriorityRange{-1, 1} : PriorityRange();
    }
    std::shared_ptr<IQueue> CreatePriorityQueue(bool timed, int priority) override {
        return std::make_shared<ClQueue>(context_, context_->CreateQueue(timed, priority));
    }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        return memory_.Allocate(request);
    }
    /// OpenCL has no such call. The queues that serve foreign contexts are ours to wait for too.
    void SynchronizeContext() override {
        std::unique_lock lock(mutex_);
        const std::vector<std::weak_ptr<IBackend>> siblings = siblings_;
        lock.unlock();
        for (const std::weak_ptr<IBackend>& weak : siblings) {
            if (const std::shared_ptr<IBackend> sibling = weak.lock()) sibling->Synchronize();
        }
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override { return default_queue_; }
    std::shared_ptr<IQueue> CreateQueue(bool timed) override {
        return std::make_shared<ClQueue>(context_, context_->CreateQueue(timed));
    }
    std::shared_ptr<IQueue> BorrowQueue(void* native) override {
        return std::make_shared<ClQueue>(
            context_, context_->RetainQueue(static_cast<cl_command_queue>(native)));
    }

private:
    template <typename Value>
    [[nodiscard]] Value QueryBuffer(cl_mem buffer, cl_uint what) const {
        return QueryCl<Value>(api_.GetMemObjectInfo, buffer, what, "clGetMemObjectInfo");
    }

    /// The backend for a foreign context. It lives only as long as a buffer needs it.
    std::shared_ptr<IBackend> GetSibling(cl_context context) {
        const std::lock_guard lock(mutex_);
        siblings_.erase(std::remove_if(siblings_.begin(), siblings_.end(),
                                       [](const auto& weak) { return weak.expired(); }),
                        siblings_.end());
        for (const std::weak_ptr<IBackend>& weak : siblings_) {
            std::shared_ptr<IBackend> sibling = weak.lock();
            if (sibling && sibling->GetNativeContext() == context) return sibling;
        }
        const std::vector<cl_device_id> devices = GetContextDevices(api_, context);
        const bool has_ours =
            std::count(devices.begin(), devices.end(), context_->GetDevice()) != 0;
        auto sibling = MakeForkSafe<ClBackend>(
            std::make_shared<ClContext>(api_, context,
                                        has_ours ? context_->GetDevice() : devices.at(0),
                                        GetDeviceInfo().index),
            nullptr);
        siblings_.push_back(sibling);
        return sibling;
    }

    std::shared_ptr<ClContext> context_;
    const ClApi& api_;
    ClMemory memory_;
    std::shared_ptr<IQueue> default_queue_;
    bool can_migrate_ = false;
    bool tells_free_memory_ = false;
    bool has_priorities_ = false;
    std::mutex mutex_;
    std::vector<std::weak_ptr<IBackend>> siblings_;
};

}  // namespace

std::shared_ptr<IBackend> OpenClBackend(const ClApi& api, int index,
                                        const ExternalHandles* handles) {
    if (handles == nullptr) {
        const std::vector<cl_device_id> devices = ListClDevices(api);
        CheckDeviceIndex(BackendType::OPENCL, index, devices.size());
        return MakeForkSafe<ClBackend>(
            std::make_shared<ClContext>(api, nullptr, devices[static_cast<std::size_t>(index)],
                                        index),
            nullptr);
    }
    auto* const context = static_cast<cl_context>(handles->context);
    auto* const device = static_cast<cl_device_id>(handles->device);
    auto* const queue = static_cast<cl_command_queue>(handles->queue);
    if (context == nullptr || device == nullptr || queue == nullptr || index < 0) {
        throw InvalidArgument(
            "adopting OpenCL needs a context, a device, a queue and an index >= 0");
    }
    if (QueryCl<cl_device_id>(api.GetCommandQueueInfo, queue, CL_QUEUE_DEVICE,
                              "clGetCommandQueueInfo") != device) {
        throw InvalidArgument("the queue is on another device than the one given");
    }
    return MakeForkSafe<ClBackend>(std::make_shared<ClContext>(api, context, device, index), queue);
}

std::vector<std::shared_ptr<IBackend>> OpenAllClBackends(const ClApi& api) {
    std::map<cl_platform_id, ClRef<cl_context>> contexts;
    std::vector<std::shared_ptr<IBackend>> backends;
    for (cl_device_id device : ListClDevices(api)) {
        ClRef<cl_context>& context = contexts[GetPlatform(api, device)];
        if (!context) context = CreateClContext(api, GetPlatformDevices(api, device));
        backends.push_back(
            MakeForkSafe<ClBackend>(std::make_shared<ClContext>(api, context.get(), device,
                                                                static_cast<int>(backends.size())),
                                    nullptr));
    }
    return backends;
}

}  // namespace drv_gpu_lib::detail
