#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <utility>

#include "python/torch/abi/convert.hpp"

namespace drv_gpu_lib::pytorch {

/// The allocator behind pin_memory.
class HostAllocator final : public at::HostAllocator {
public:
    c10::DataPtr allocate(std::size_t bytes) override {
        try {
            void* const pointer = GetPinnedAllocator().Allocate(
                bytes, [] { return ToName(c10::cuda::getCurrentCUDAStream()); });
            return {pointer, pointer, &Delete, c10::DeviceType::CPU};
        } catch (const std::bad_alloc& error) {
            C10_THROW_ERROR(OutOfMemoryError,
                            c10::str("CUDA out of memory. DrvGPU: ", error.what()));
        }
    }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &Delete; }
    void copy_data(void* dst, const void* src, std::size_t bytes) const override {
        default_copy_data(dst, src, bytes);
    }

    bool record_event(void* pointer, void* /*context*/, c10::Stream stream) override {
        return GetPinnedAllocator().RecordStream(pointer, ToName(c10::cuda::CUDAStream(stream)));
    }
    void empty_cache() override { GetPinnedAllocator().EmptyCache(); }

    at::HostStats get_stats() override {
        const PinnedStatistics ours = GetPinnedAllocator().GetStatistics();
        at::HostStats stats;
        stats.active_requests = stats.allocations = ToStat(ours.blocks);
        stats.active_bytes = ToStat(ours.bytes);
        stats.allocated_bytes = ToStat(ours.reserved);
        stats.num_host_alloc = ours.growths;
        stats.num_host_free = ours.releases;
        return stats;
    }
    void reset_accumulated_stats() override { GetPinnedAllocator().ResetStatistics(Reset::Sums); }
    void reset_peak_stats() override { GetPinnedAllocator().ResetStatistics(Reset::Peaks); }

    void begin_allocate_to_pool(c10::MempoolId_t pool,
                                std::function<bool(c10::Stream)> filter) override {
        GetPinnedAllocator().BeginPool(pool, [filter = std::move(filter)](const StreamName& name) {
            return filter(
                c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(name.handle),
                                                 static_cast<c10::DeviceIndex>(name.device)));
        });
    }
    void end_allocate_to_pool(c10::MempoolId_t pool) override {
        GetPinnedAllocator().EndPool(pool);
    }
    void release_pool(c10::MempoolId_t pool) override { GetPinnedAllocator().ReleasePool(pool); }

#if DRVGPU_TORCH_SINCE(14)
    void record_history(bool enabled, caching::CreateContextFn /*gather*/, std::size_t /*most*/,
                        caching::RecordContext /*when*/, bool /*clear*/) override {
        if (enabled) RefuseFeature("record_pinned_host_memory");
    }
    std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
        std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> segments;
        for (const BlockInfo& block : GetPinnedAllocator().ListBlocks()) {
            auto& segment = segments.emplace_back();
            segment.address = block.address;
            segment.size = block.size;
            segment.allocated = segment.active = true;
        }
        return segments;
    }
#endif
#if DRVGPU_TORCH_SINCE(16)
    void create_pool(c10::MempoolId_t /*pool*/) override { RefuseFeature("HostMemPool"); }
#endif

private:
    static void Delete(void* pointer) { GetPinnedAllocator().Free(pointer); }
};

}  // namespace drv_gpu_lib::pytorch
