#include "backends/gpu/backend.hpp"

#include "backends/hip/amd/driver.hpp"
#include "backends/hip/amd/virtual_memory.hpp"
#include "backends/providers.hpp"
#include "src/order/graphs.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// What AMD's later runtimes have beyond the backend that HIP shares with CUDA.
class AmdBackend final : public GpuBackend, public AmdVirtualMemory, public IBatchCopy {
public:
    AmdBackend(const std::shared_ptr<AmdDriver>& driver, void* default_stream)
        : GpuBackend(driver, default_stream), AmdVirtualMemory(driver), hip_(*driver) {}

    [[nodiscard]] BackendTraits GetTraits() const noexcept override {
        BackendTraits traits = GpuBackend::GetTraits();
        traits.capture_scope = ToString(GetType());
        traits.managed_breaks_captures = hip_.IsAtLeast(7, 0);
        return traits;
    }

    bool CopyBatch(IQueue& queue, const std::vector<RegionCopy>& copies) override {
        if (hip_.GetApi().MemcpyBatchAsync == nullptr || queue.IsCapturing()) return false;
        std::vector<void*> dsts;
        std::vector<void*> srcs;
        std::vector<std::size_t> sizes;
        for (const RegionCopy& copy : copies) {
            dsts.push_back(copy.dst.Address());
            srcs.push_back(copy.src.Address());
            sizes.push_back(copy.bytes);
        }
        std::size_t failed = 0;
        // The runtime takes no attributes, and reads each source in the stream's order.
        hip_.Call("hipMemcpyBatchAsync", 0, hip_.GetApi().MemcpyBatchAsync, dsts.data(),
                  srcs.data(), sizes.data(), copies.size(), nullptr, nullptr, std::size_t{0},
                  &failed, HipDriver::Stream(queue.GetNative()));
        return true;
    }

private:
    AmdDriver& hip_;
};

}  // namespace

std::shared_ptr<IBackend> OpenHipBackend(const HipApi& api, int index,
                                         const ExternalHandles* handles) {
    CheckDeviceIndex(BackendType::ROCm, index, CountHipDevices(api));
    return MakeForkSafe<AmdBackend>(std::make_shared<AmdDriver>(api, index),
                                    handles == nullptr ? nullptr : handles->queue);
}

}  // namespace drv_gpu_lib::detail
