#include "backends/gpu/backend.hpp"

#include "DrvGPU/detail/system/process.hpp"
#include "backends/cuda/driver.hpp"
#include "backends/cuda/virtual_memory.hpp"
#include "backends/providers.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// What CUDA has beyond the backend that it shares with HIP.
class CudaBackend final : public GpuBackend, public CudaVirtualMemory, public IBatchCopy {
public:
    CudaBackend(const std::shared_ptr<CudaDriver>& driver, void* default_stream)
        : GpuBackend(driver, default_stream), CudaVirtualMemory(driver), cuda_(*driver) {}

    bool CopyBatch([[maybe_unused]] IQueue& queue,
                   [[maybe_unused]] const std::vector<RegionCopy>& copies) override {
#if CUDA_VERSION >= 13000
        if (cuda_.GetApi().MemcpyBatchAsync == nullptr || queue.IsCapturing()) return false;
        std::vector<CUdeviceptr> dsts;
        std::vector<CUdeviceptr> srcs;
        std::vector<std::size_t> sizes;
        for (const RegionCopy& copy : copies) {
            dsts.push_back(ToCudaAddress(copy.dst.Address()));
            srcs.push_back(ToCudaAddress(copy.src.Address()));
            sizes.push_back(copy.bytes);
        }
        CUmemcpyAttributes attributes{};
        attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        std::size_t first = 0;
        const CudaDriver::Scope scope(cuda_);
        // The call refuses the legacy stream, so the thread's own stands in. An event on the legacy
        // one, before and after, orders that with the other blocking streams too.
        auto* const stream =
            queue.CanCapture() ? static_cast<CUstream>(queue.GetNative()) : nullptr;
        const auto join_blocking_streams = [&] {
            if (stream == nullptr) static_cast<void>(queue.Record(/*timed=*/false));
        };
        join_blocking_streams();
        const CUresult result = cuda_.GetApi().MemcpyBatchAsync(
            dsts.data(), srcs.data(), sizes.data(), copies.size(), &attributes, &first, 1,
            stream == nullptr ? CU_STREAM_PER_THREAD : stream);
        if (result == CUDA_ERROR_NOT_SUPPORTED) return false;
        cuda_.Check(result, "cuMemcpyBatchAsync");
        join_blocking_streams();
        return true;
#else
        return false;
#endif
    }

private:
    CudaDriver& cuda_;
};

}  // namespace

std::shared_ptr<IBackend> OpenCudaBackend(const CudaApi& api, int index,
                                          const ExternalHandles* handles) {
    CheckDeviceIndex(BackendType::CUDA, index, CountCudaDevices(api));
    void* const stream = handles == nullptr ? nullptr : handles->queue;
    return MakeForkSafe<CudaBackend>(
        std::make_shared<CudaDriver>(api, index, static_cast<CUstream>(stream)), stream);
}

}  // namespace drv_gpu_lib::detail
