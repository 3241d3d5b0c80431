// PyTorch's allocator classes. Their ABI changes with each version, so drvgpu.torch compiles this
// file against the installed one.

#include <c10/core/impl/GPUTrace.h>

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>
#include <unistd.h>

#include <string>
#include <unordered_set>
#include <utility>

#include "python/torch/abi/history.hpp"
#include "python/torch/abi/host_allocator.hpp"
#include "python/torch/abi/out_of_memory.hpp"
#include "python/torch/abi/scope.hpp"

namespace drv_gpu_lib::pytorch {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

struct Checkpoint final : caching::AllocatorState {
    PoolId pool;
    std::vector<BlockInfo> blocks;
};

void* ToPointer(const BlockInfo& block) noexcept {
    return reinterpret_cast<void*>(block.address);
}

std::ptrdiff_t GetOffsetInAllocation(void* pointer) {
    constexpr unsigned kCuda12 = 12000;
    int (*get_range)(char** base, std::size_t* size, void* pointer) = nullptr;
    C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(
        "cuMemGetAddressRange", reinterpret_cast<void**>(&get_range), kCuda12, cudaEnableDefault));
    char* base = nullptr;
    TORCH_CHECK(get_range(&base, nullptr, pointer) == 0, "invalid device pointer: ", pointer);
    return static_cast<char*>(pointer) - base;
}

/// For memory that other processes have let go of.
bool RunFreeMemoryCallbacks() {
    bool freed = false;
    for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
        freed = c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute() || freed;
    return freed;
}

class Allocator final : public caching::CUDAAllocator {
public:
    /// Never destroyed: PyTorch frees tensors at any point of the exit.
    static Allocator& Get() {
        static auto* const allocator = new Allocator;
        return *allocator;
    }

    std::string name() override { return "drvgpu"; }
    void init(int device_count) override {
        native_.init(device_count);
        // A wrong setting throws here, where PyTorch makes a Python exception of it.
        const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
        for (int device = 0; device < device_count; ++device) ours_.SetFraction(device, fraction);
        forced_uncached_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false);
        device_count_ = device_count;
    }
    bool initialized() override { return device_count_ != 0; }
    void enable(bool value) override { caching_ = value; }
    [[nodiscard]] bool isEnabled() const override { return caching_; }

    c10::DataPtr allocate(std::size_t bytes) override {
        const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        void* const pointer = Allocate(bytes, ToName(stream));
        return {pointer, pointer, &Delete, stream.device()};
    }
    void* raw_alloc(std::size_t bytes) override {
        return Allocate(bytes, ToName(c10::cuda::getCurrentCUDAStream()));
    }
    void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
        return Allocate(bytes, {stream, c10::cuda::current_device(), /*lasting=*/false});
    }
    void raw_delete(void* pointer) override {
        TORCH_CHECK(pointer == nullptr || ours_.FindBlock(pointer),
                    "invalid device pointer: ", pointer);
        Delete(pointer);
    }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &Delete; }

    using caching::CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
        ours_.RecordStream(data.get(), ToName(stream));
    }

    void emptyCache(MempoolId_t pool) override {
        // We would not see the capture of an external stream, and a wait would break it.
        if (initialized() && !IsCapturingExternally()) ours_.EmptyCache(pool);
    }
    double getMemoryFraction(DeviceIndex device) override {
        return ours_.GetFraction(Check(device));
    }
    void setMemoryFraction(double fraction, DeviceIndex device) override {
        ours_.SetFraction(Check(device), fraction);
    }
    void cacheInfo(DeviceIndex device, std::size_t* largest) override {
        *largest = std::max(*largest, ours_.GetAvailable(device));
    }

    void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                            std::shared_ptr<CUDAAllocator> source) override {
        ours_.RetainPool(device, pool);
        if (!source || source.get() == this) return;
        ours_.ConfigurePool(device, pool, [&](PoolSettings& settings) {
            settings.allocate = [source](std::size_t bytes, void* /*stream*/) {
                const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
                void* const pointer = source->raw_alloc(bytes);
                if (pointer == nullptr) throw std::bad_alloc();
                return std::shared_ptr<void>(pointer,
                                             [source](void* dying) { source->raw_delete(dying); });
            };
        });
    }
    void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) override {
        ours_.ConfigurePool(device, pool,
                            [&](PoolSettings& settings) { settings.use_on_oom = use; });
    }
    void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
        ours_.ConfigurePool(device, pool, [](PoolSettings& settings) { settings.no_split = true; });
    }
    void releasePool(DeviceIndex device, MempoolId_t pool) override {
        ours_.ReleasePool(device, pool);
    }
    int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
        return ours_.CountPoolUsers(device, pool);
    }
    void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                             std::function<bool(cudaStream_t)> filter) override {
        ours_.BeginPool(ToName(c10::cuda::getCurrentCUDAStream(device)), pool,
                        [filter = std::move(filter)](const StreamName& stream) {
                            return filter(static_cast<cudaStream_t>(stream.handle));
                        });
    }
    void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
        ours_.EndPool(device, pool);
    }

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                  const std::unordered_set<void*>& expected) override {
        std::unordered_set<void*> live;
        for (const BlockInfo& block : ours_.ListPool(device, pool)) live.insert(ToPointer(block));
        return live == expected;
    }
    std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                                MempoolId_t pool) override {
        auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = pool;
        checkpoint->blocks = ours_.ListPool(device, pool);
        return checkpoint;
    }
    caching::CheckpointDelta setCheckpointPoolState(
        DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
        const auto* const checkpoint = dynamic_cast<const Checkpoint*>(state.get());
        TORCH_CHECK(checkpoint != nullptr, "the checkpoint is of another allocator");
        caching::CheckpointDelta delta;
        for (const BlockInfo& block :
             ours_.RestorePool(device, checkpoint->pool, checkpoint->blocks))
            delta.ptrs_freed.push_back(ToPointer(block));
        for (const BlockInfo& block : checkpoint->blocks) {
            delta.dataptrs_allocd.emplace_back(ToPointer(block), ToPointer(block), &Delete,
                                               c10::Device(c10::DeviceType::CUDA, device));
        }
        return delta;
    }

    caching::DeviceStats getDeviceStats(DeviceIndex device) override {
        const Statistics ours = ours_.GetStatistics(Check(device));
        caching::DeviceStats stats;
        stats.allocation = stats.active = ToStats(ours.blocks);
        stats.allocated_bytes = stats.active_bytes = ToStats(ours.bytes);
        stats.requested_bytes = ToStats(ours.requested);
        stats.segment = ToStats(ours.segments);
        stats.reserved_bytes = ToStats(ours.reserved);
        stats.num_sync_all_streams = ours.syncs;
        stats.num_alloc_retries = ours.retries;
        stats.num_ooms = ours.failures;
        stats.num_device_alloc = ours.maps;
        stats.num_device_free = ours.unmaps;
        stats.max_split_size = -1;
#if DRVGPU_TORCH_SINCE(13)
        for (const auto& [pool, counts] : ours_.GetPrivateReserved(device))
            stats.reserved_bytes_by_private_pools[pool] = ToStats(counts);
#endif
        return stats;
    }
    void resetAccumulatedStats(DeviceIndex device) override {
        ours_.ResetStatistics(Check(device), Reset::Sums);
    }
    void resetPeakStats(DeviceIndex device) override {
        ours_.ResetStatistics(Check(device), Reset::Peaks);
    }

    caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
        caching::SnapshotInfo snapshot{};
        std::vector<std::size_t> active(static_cast<std::size_t>(device_count_));
        for (const Segment& segment : ours_.ListSegments()) {
            if (pool != PoolId() && pool != segment.pool) continue;
            snapshot.segments.push_back(ToSegmentInfo(segment));
            active.at(static_cast<std::size_t>(segment.device)) +=
                snapshot.segments.back().active_size;
        }
        if (with_traces) {
            snapshot.device_traces.resize(active.size());
            history_.CopyTo(snapshot);
        }
        for (std::size_t device = 0; device < active.size(); ++device)
            history_.Add(History::Entry::SNAPSHOT, static_cast<int>(device),
                         {0, 0, active[device]});
        snapshot.config_metadata.max_split_size = SIZE_MAX;
        snapshot.config_metadata.expandable_segments = true;
        return snapshot;
    }
    std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
        std::vector<caching::StreamSegmentSize> sizes;
        for (const Segment& segment : ours_.ListSegments()) {
            if (segment.device != device) continue;
            sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), segment.is_small,
                               segment.size);
        }
        return sizes;
    }
    void* getBaseAllocation(void* pointer, std::size_t* size) override {
        const auto address = reinterpret_cast<std::uintptr_t>(pointer);
        for (const Segment& segment : ours_.ListSegments()) {
            if (address - segment.address >= segment.size) continue;
            if (size != nullptr) *size = segment.size;
            return reinterpret_cast<void*>(segment.address);
        }
        TORCH_CHECK(false, "invalid device pointer: ", pointer);
    }

    bool isHistoryEnabled() override { return history_.IsEnabled(); }
    void recordHistory(bool enabled, caching::CreateContextFn gather, std::size_t most,
                       History::When when, bool clear,
                       const std::vector<std::string>& skipped) override {
        History::Settings settings{enabled, gather, std::max<std::size_t>(most, 1), when};
        for (const std::string& action : skipped)
            settings.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
        history_.Configure(std::move(settings), clear);
        Listen();
    }
    void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
        history_.AddTracker(std::move(tracker));
        Listen();
    }
    void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
        if (history_.IsEnabled()) history_.Annotate(c10::cuda::current_device(), notes);
    }
    void pushCompileContext(std::string& name) override {
        History::GetNotes().compile_contexts.push_back(name);
    }
    void popCompileContext() override {
        std::vector<std::string>& names = History::GetNotes().compile_contexts;
        if (!names.empty()) names.pop_back();
    }
    void setUserMetadata(const std::string& text) override { History::GetNotes().metadata = text; }
    std::string getUserMetadata() override { return History::GetNotes().metadata; }
    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
        const std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }
#if DRVGPU_TORCH_SINCE(12)
    /// Only a setting of PyTorch's own allocator makes it reject a request.
    void attachOomRejectionObserver(caching::OomRejectionObserver /*observer*/) override {}
    std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
        const std::optional<BlockInfo> block = ours_.FindBlock(pointer);
        return block ? ToContext(block->context) : nullptr;
    }
#endif
#if DRVGPU_TORCH_SINCE(13)
    c10::DataPtr allocateWithAddress(std::size_t /*bytes*/, void* /*address*/) override {
        RefuseFeature("UntypedStorage._resize_with_addr_");
    }
#endif
#if DRVGPU_TORCH_SINCE(14)
    bool supportsUserMetadata() override { return true; }
    void annotateMemory(const void* pointer, const std::string& text) override {
        if (!history_.IsEnabled()) return;
        const auto address = reinterpret_cast<std::uintptr_t>(pointer);
        std::optional<BlockInfo> block = ours_.FindBlock(pointer);
        TORCH_CHECK(block, "invalid device pointer: ", pointer);
        block->context = history_.Gather(History::When::ALLOC);
        for (const Segment& segment : ours_.ListSegments()) {
            if (address - segment.address < segment.size)
                history_.Add(History::Entry::ANNOTATE, segment.device, *block, segment.pool, &text);
        }
    }
#endif

    /// Pooled pages have no CUDA IPC handle. Theirs only names the block, for drvgpu.torch.
    caching::ShareableHandle shareIpcHandle(void* pointer) override {
        TORCH_CHECK(ours_.FindBlock(pointer), "invalid device pointer: ", pointer);
        cudaIpcMemHandle_t handle{};
        if (cudaIpcGetMemHandle(&handle, pointer) == cudaSuccess)
            return {GetOffsetInAllocation(pointer), {handle.reserved, sizeof(handle.reserved)}};
        static_cast<void>(cudaGetLastError());
        return {0, c10::str("drvgpu:", getpid(), ":", pointer)};
    }
    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return native_.getIpcDevPtr(std::move(handle));
    }

    void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
        ours_.OpenToPeer(device, peer);
    }
    cudaError_t memcpyAsync(void* dst, int dst_device, const void* src, int src_device,
                            std::size_t bytes, cudaStream_t stream, bool are_peers) override {
        return are_peers || dst_device == src_device
                   ? cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, stream)
                   : cudaMemcpyPeerAsync(dst, dst_device, src, src_device, bytes, stream);
    }
    void copy_data(void* dst, const void* src, std::size_t bytes) const override {
        C10_CUDA_CHECK(cudaMemcpy(dst, src, bytes, cudaMemcpyDeviceToDevice));
    }

private:
    void* Allocate(std::size_t bytes, const StreamName& stream) {
        if (bytes == 0) return nullptr;
        TORCH_CHECK_WITH(OutOfMemoryError, bytes < std::size_t{1} << 60U,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        const Context context = history_.Gather(History::When::STATE);
        Change change;
        for (bool retried = false; change.pointer == nullptr; retried = true) {
            try {
                change = ours_.Allocate(
                    {bytes, stream, context, !caching_ || forced_uncached_, ThreadScope::Get()});
            } catch (const std::bad_alloc& error) {
                if (retried || !RunFreeMemoryCallbacks())
                    Refuse(bytes, stream, context, error.what());
            }
        }
        Report(change, 1);
        if (const c10::impl::PyInterpreter* const sanitizer = c10::impl::GPUTrace::get_trace()) {
            (*sanitizer)
                ->trace_gpu_memory_allocation(c10::kCUDA,
                                              reinterpret_cast<std::uintptr_t>(change.pointer));
        }
        return change.pointer;
    }

    static void Delete(void* pointer) {
        if (pointer == nullptr) return;
        if (const c10::impl::PyInterpreter* const sanitizer = c10::impl::GPUTrace::get_trace()) {
            (*sanitizer)
                ->trace_gpu_memory_deallocation(c10::kCUDA,
                                                reinterpret_cast<std::uintptr_t>(pointer));
        }
        const Allocator& self = Get();
        if (const auto change = self.ours_.Free(pointer, self.history_.Gather(History::When::ALL)))
            Report(*change, -1);
    }

    static void Report(const Change& change, std::int64_t sign) {
        c10::reportMemoryUsageToProfiler(
            change.pointer, sign * static_cast<std::int64_t>(change.size), change.allocated,
            change.reserved, {c10::DeviceType::CUDA, static_cast<DeviceIndex>(change.device)});
    }

    [[noreturn]] void Refuse(std::size_t bytes, const StreamName& stream, const Context& context,
                             const char* reason) {
        const auto device = static_cast<DeviceIndex>(stream.device);
        const auto [free, total] = getMemoryInfo(device);
        const Statistics now = ours_.GetStatistics(device);
        history_.Add(History::Entry::OOM, device, {free, bytes, bytes, stream.handle, context});
        c10::reportOutOfMemoryToProfiler(
            static_cast<std::int64_t>(bytes), static_cast<std::size_t>(now.bytes[0].current),
            static_cast<std::size_t>(now.reserved[0].current), {c10::DeviceType::CUDA, device});
        std::unique_lock lock(mutex_);
        const std::vector<caching::OutOfMemoryObserver> observers = observers_;
        lock.unlock();
        const double fraction = ours_.GetFraction(device);
        const auto allowed = static_cast<std::size_t>(fraction * static_cast<double>(total));
        for (const auto& observer : observers) observer(device, bytes, allowed, free);
        std::size_t in_private_pools = 0;
        for (const auto& [pool, counts] : ours_.GetPrivateReserved(device))
            in_private_pools += static_cast<std::size_t>(counts[0].current);
        C10_THROW_ERROR(
            OutOfMemoryError,
            DescribeShortage({bytes, device, total, free, allowed, in_private_pools}, now, reason));
    }

    void Listen() {
        ours_.SetListener([this](Action action, int device, const BlockInfo& block, PoolId pool) {
            history_.Hear(action, device, block, std::move(pool));
        });
    }

    [[nodiscard]] DeviceIndex Check(DeviceIndex device) const {
        TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", int{device},
                    ": did you call init?");
        return device;
    }

    [[nodiscard]] static bool IsCapturingExternally() {
        const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        return !ToName(stream).lasting &&
               c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
    }

    IDeviceAllocator& ours_ = GetDeviceAllocator();
    /// It opens the tensors of processes that use it.
    caching::CUDAAllocator& native_ = *caching::get();
    History history_;
    std::atomic<int> device_count_{0};
    std::atomic<bool> caching_{true};
    std::atomic<bool> forced_uncached_{false};
    std::mutex mutex_;
    std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// Gives the thread's scope before.
Scope DrvGpuTorchEnterScope(Scope scope) noexcept {
    return ThreadScope::Exchange(scope);
}

/// False, with nothing changed, if PyTorch has begun to use another allocator.
bool DrvGpuTorchInstall() {
    if (caching::get()->initialized()) return false;
    Allocator& allocator = Allocator::Get();
    caching::allocator = &allocator;
    c10::SetAllocator(c10::DeviceType::CUDA, &allocator);
    at::setHostAllocator(c10::DeviceType::CUDA, new HostAllocator);
    return true;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace drv_gpu_lib::pytorch
