#pragma once

#include <memory>
#include <mutex>

#include "DrvGPU/core/abilities.hpp"
#include "backends/opencl/context.hpp"

namespace drv_gpu_lib::detail {

class ClEvent;

class ClQueue final : public IQueue {
public:
    ClQueue(std::shared_ptr<ClContext> context, ClRef<cl_command_queue> queue);

    [[nodiscard]] void* GetNative() const noexcept override { return queue_.get(); }
    void Copy(const Region& dst, const Region& src, std::size_t bytes) override;
    void CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) override;
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
              std::size_t pattern_bytes) override;
    std::shared_ptr<IEvent> Record(bool timed) override;
    bool Await(IEvent& event) override;
    void Barrier() override;
    void Flush() override;
    void Finish() override;
    bool IsIdle() override;
    [[nodiscard]] bool HasQuickIdleQuery() const noexcept override { return false; }

    /// Enqueues one command, in order even if the queue is out of order, and gives its result.
    template <typename Enqueue>
    [[nodiscard]] cl_int TryInOrder(Enqueue enqueue) {
        Barrier();
        const cl_int result = enqueue(queue_.get());
        Barrier();
        return result;
    }

    template <typename Enqueue>
    void InOrder(const char* call, std::size_t bytes, Enqueue enqueue) {
        context_->Check(TryInOrder(enqueue), call, bytes);
    }

private:
    [[nodiscard]] std::shared_ptr<ClEvent> Mark();
    void CopyBuffers(const Region& dst, const Region& src, std::size_t bytes);
    void CopyWithBuffer(const Region& buffer, const Region& other, std::size_t bytes, bool upload);
    void CopyWithHost(const Region& buffer, void* host, std::size_t bytes, bool upload,
                      bool block = false);

    std::shared_ptr<ClContext> context_;
    const ClApi& api_;
    ClRef<cl_command_queue> queue_;
    cl_command_queue_properties properties_;
    std::mutex mutex_;
    std::shared_ptr<ClEvent> idle_probe_;
};

[[nodiscard]] inline cl_mem AsClMem(const Region& region) noexcept {
    return static_cast<cl_mem>(region.base);
}

}  // namespace drv_gpu_lib::detail
