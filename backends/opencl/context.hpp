#pragma once

#include <string>

#include "backends/opencl/api.hpp"
#include "src/core/address_ranges.hpp"

namespace drv_gpu_lib::detail {

[[nodiscard]] cl_platform_id GetPlatform(const ClApi& api, cl_device_id device);
/// All devices of the platform that `device` is on.
[[nodiscard]] std::vector<cl_device_id> GetPlatformDevices(const ClApi& api, cl_device_id device);
[[nodiscard]] std::vector<cl_device_id> GetContextDevices(const ClApi& api, cl_context context);
[[nodiscard]] ClRef<cl_context> CreateClContext(const ClApi& api,
                                                const std::vector<cl_device_id>& devices);

/// One device in one context: what the backend and everything it hands out have in common.
class ClContext {
public:
    /// Retains `context`, or creates one if it is null.
    ClContext(const ClApi& api, cl_context context, cl_device_id device, int index);

    [[nodiscard]] const ClApi& GetApi() const noexcept { return api_; }
    [[nodiscard]] cl_context GetContext() const noexcept { return context_.get(); }
    [[nodiscard]] cl_device_id GetDevice() const noexcept { return device_; }
    [[nodiscard]] const DeviceInfo& GetInfo() const noexcept { return info_; }
    /// For maps and first uses, which must not queue up behind the application's kernels.
    [[nodiscard]] cl_command_queue GetServiceQueue() const noexcept { return service_.get(); }
    /// On Mesa's rusticl 22, clFinish and blocking calls do not wait for what any thread has
    /// already flushed. Only events can be trusted there.
    [[nodiscard]] bool WaitsOnlyForEvents() const noexcept { return waits_only_for_events_; }

    /// On NVIDIA's driver the event of a marker also waits for the kernels of every other queue.
    /// That of a barrier does not, and in a queue that is in order it means the same; but it has no
    /// time.
    [[nodiscard]] bool MarksByBarriers() const noexcept { return marks_by_barriers_; }

    /// PoCL's commands and sub-buffers each hold a reference to their buffers, which the buffer's
    /// count shows.
    [[nodiscard]] bool CountsQueuedUses() const noexcept { return counts_queued_uses_; }
    /// Given a sub-buffer in a copy of a box, PoCL 3 crashes and rusticl 22 copies other bytes.
    /// Both take its parent with an offset.
    [[nodiscard]] bool NeedsRootsForBoxes() const noexcept { return needs_roots_for_boxes_; }

    /// The same bytes of a cl_mem, named by the outermost buffer that holds them.
    [[nodiscard]] Region GetRoot(const Region& region) const;

    void Check(cl_int result, const char* call, std::size_t bytes = 0) const {
        if (result != CL_SUCCESS) CheckCl(result, call, bytes, description_);
    }
    /// As Check, for calls where running out of resources means running out of memory.
    void CheckAllocation(cl_int result, const char* call, std::size_t bytes) const;

    /// A priority of -1 or 1 needs cl_khr_priority_hints.
    [[nodiscard]] ClRef<cl_command_queue> CreateQueue(bool timed, int priority = 0) const;
    /// Refuses a queue of another context.
    [[nodiscard]] ClRef<cl_command_queue> RetainQueue(cl_command_queue queue) const;
    [[nodiscard]] ClRef<cl_mem> CreateBuffer(std::size_t bytes, void* host = nullptr) const;

    /// Runs one command on the service queue, and waits for it.
    template <typename Enqueue>
    void RunService(const char* call, std::size_t bytes, Enqueue enqueue) const {
        cl_event raw = nullptr;
        CheckAllocation(enqueue(GetServiceQueue(), &raw), call, bytes);
        const ClRef<cl_event> event(raw, {api_.ReleaseEvent});
        AwaitService(raw, call, bytes);
    }

    /// The driver cannot say what a host address is, so we remember our own.
    [[nodiscard]] AddressRanges& GetPinned() noexcept { return pinned_; }
    [[nodiscard]] AddressRanges& GetCoarseSvm() noexcept { return coarse_svm_; }

private:
    void AwaitService(cl_event event, const char* call, std::size_t bytes) const;

    ClApi api_;
    cl_device_id device_;
    DeviceInfo info_;
    std::string description_;
    ClRef<cl_context> context_;
    ClRef<cl_command_queue> service_;
    bool waits_only_for_events_ = false;
    bool marks_by_barriers_ = false;
    bool counts_queued_uses_ = false;
    bool needs_roots_for_boxes_ = false;
    AddressRanges pinned_;
    AddressRanges coarse_svm_;
};

}  // namespace drv_gpu_lib::detail
