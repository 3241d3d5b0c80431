#include "backends/opencl/queue.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "src/system/records.hpp"

namespace drv_gpu_lib::detail {

class ClEvent final : public IEvent {
public:
    ClEvent(std::shared_ptr<ClContext> context, ClRef<cl_event> event, bool timed) noexcept
        : context_(std::move(context)), event_(std::move(event)), timed_(timed) {}

    [[nodiscard]] cl_event GetNative() const noexcept { return event_.get(); }
    [[nodiscard]] cl_context GetContext() const noexcept { return context_->GetContext(); }

    [[nodiscard]] cl_int GetStatus() const {
        const auto status = QueryCl<cl_int>(context_->GetApi().GetEventInfo, GetNative(),
                                            CL_EVENT_COMMAND_EXECUTION_STATUS, "clGetEventInfo");
        if (status < 0) context_->Check(status, "a command in the queue");
        return status;
    }

    bool Query() override {
        if (GetStatus() != CL_COMPLETE) return false;
        Wait();  // Seeing the status does not make the command's writes visible; a wait does.
        return true;
    }
    void Wait() override {
        cl_event event = GetNative();
        const cl_int result = context_->GetApi().WaitForEvents(1, &event);
        if (result == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) static_cast<void>(GetStatus());
        context_->Check(result, "clWaitForEvents");
    }
    double GetSecondsSince(IEvent& start) override {
        const auto* const earlier = dynamic_cast<const ClEvent*>(&start);
        if (earlier == nullptr || !earlier->timed_ || !timed_ ||
            earlier->context_->GetDevice() != context_->GetDevice()) {
            throw InvalidArgument("both events must come from timing streams of one device");
        }
        return static_cast<double>(static_cast<cl_long>(GetTime() - earlier->GetTime())) / 1e9;
    }

private:
    [[nodiscard]] cl_ulong GetTime() const {
        return QueryCl<cl_ulong>(context_->GetApi().GetEventProfilingInfo, GetNative(),
                                 CL_PROFILING_COMMAND_END, "clGetEventProfilingInfo");
    }

    std::shared_ptr<ClContext> context_;
    ClRef<cl_event> event_;
    bool timed_;
};

ClQueue::ClQueue(std::shared_ptr<ClContext> context, ClRef<cl_command_queue> queue)
    : context_(std::move(context)),
      api_(context_->GetApi()),
      queue_(std::move(queue)),
      properties_(QueryCl<cl_command_queue_properties>(
          api_.GetCommandQueueInfo, queue_.get(), CL_QUEUE_PROPERTIES, "clGetCommandQueueInfo")) {}

void ClQueue::Barrier() {
    if ((properties_ & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) == 0) return;
    context_->Check(api_.EnqueueBarrierWithWaitList(queue_.get(), 0, nullptr, nullptr),
                    "clEnqueueBarrierWithWaitList");
}

void ClQueue::Copy(const Region& dst, const Region& src, std::size_t bytes) {
    const bool upload = dst.space == Space::Device;
    if (upload && src.space == Space::Device) {
        CopyBuffers(dst, src, bytes);
        return;
    }
    if (!upload && src.space != Space::Device) {
        const Region& host = src.OnHost() ? src : dst;
        if (host.OnHost() && context_->GetCoarseSvm().Find(host.Address())) {
            // An SVM copy would use the device's side of that mapped memory, which is stale.
            const ClRef<cl_mem> relay = context_->CreateBuffer(bytes);
            const Region middle{Space::Device, relay.get(), 0};
            CopyWithBuffer(middle, src, bytes, /*upload=*/true);
            CopyWithBuffer(middle, dst, bytes, /*upload=*/false);
            return;
        }
        InOrder("clEnqueueSVMMemcpy", bytes, [&](cl_command_queue queue) {
            return api_.EnqueueSVMMemcpy(queue, CL_FALSE, dst.Address(), src.Address(), bytes, 0,
                                         nullptr, nullptr);
        });
        return;
    }
    CopyWithBuffer(upload ? dst : src, upload ? src : dst, bytes, upload);
}

/// NVIDIA's driver hands a read into pageable memory to another thread unless the call blocks,
/// which doubles the time of a short one.
void ClQueue::CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) {
    if (dst.OnHost() && src.space == Space::Device && !context_->WaitsOnlyForEvents()) {
        CopyWithHost(src, dst.Address(), bytes, /*upload=*/false, /*block=*/true);
    } else {
        Copy(dst, src, bytes);
        Finish();
    }
}

void ClQueue::CopyWithBuffer(const Region& buffer, const Region& other, std::size_t bytes,
                             bool upload) {
    if (other.OnHost()) {
        CopyWithHost(buffer, other.Address(), bytes, upload);
        return;
    }
    // No command copies between SVM and a buffer, but mapped SVM is host memory.
    InOrder("clEnqueueSVMMap", bytes, [&](cl_command_queue queue) {
        return api_.EnqueueSVMMap(queue, CL_FALSE, upload ? CL_MAP_READ : CL_MAP_WRITE,
                                  other.Address(), bytes, 0, nullptr, nullptr);
    });
    const auto unmap = [&] {
        InOrder("clEnqueueSVMUnmap", bytes, [&](cl_command_queue queue) {
            return api_.EnqueueSVMUnmap(queue, other.Address(), 0, nullptr, nullptr);
        });
    };
    try {
        CopyWithHost(buffer, other.Address(), bytes, upload);
        unmap();
    } catch (...) {
        Succeeds(unmap);  // The first failure is the one to report.
        throw;
    }
}

void ClQueue::CopyBuffers(const Region& dst, const Region& src, std::size_t bytes) {
    InOrder("clEnqueueCopyBuffer", bytes, [&](cl_command_queue queue) {
        return api_.EnqueueCopyBuffer(queue, AsClMem(src), AsClMem(dst), src.offset, dst.offset,
                                      bytes, 0, nullptr, nullptr);
    });
}

void ClQueue::CopyWithHost(const Region& buffer, void* host, std::size_t bytes, bool upload,
                           bool block) {
    const auto enqueue = [&](const Region& target) {
        return TryInOrder([&](cl_command_queue queue) {
            return upload
                       ? api_.EnqueueWriteBuffer(queue, AsClMem(target), CL_FALSE, target.offset,
                                                 bytes, host, 0, nullptr, nullptr)
                       : api_.EnqueueReadBuffer(queue, AsClMem(target), block ? CL_TRUE : CL_FALSE,
                                                target.offset, bytes, host, 0, nullptr, nullptr);
        });
    };
    const char* const call = upload ? "clEnqueueWriteBuffer" : "clEnqueueReadBuffer";
    const cl_int result = enqueue(buffer);
    if (result != CL_INVALID_OPERATION) {
        context_->Check(result, call, bytes);
        return;
    }
    // A foreign buffer may bar the host. Copies between buffers ignore that.
    const ClRef<cl_mem> relay = context_->CreateBuffer(bytes);
    const Region middle{Space::Device, relay.get(), 0};
    if (!upload) CopyBuffers(middle, buffer, bytes);
    context_->Check(enqueue(middle), call, bytes);
    if (upload) CopyBuffers(buffer, middle, bytes);
}

void ClQueue::Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
                   std::size_t pattern_bytes) {
    const auto fill = [&](const Region& part, std::size_t size) {
        InOrder("clEnqueueFillBuffer", size, [&](cl_command_queue queue) {
            return part.space == Space::Device
                       ? api_.EnqueueFillBuffer(queue, AsClMem(part), &pattern, pattern_bytes,
                                                part.offset, size, 0, nullptr, nullptr)
                       : api_.EnqueueSVMMemFill(queue, part.Address(), &pattern, pattern_bytes,
                                                size, 0, nullptr, nullptr);
        });
    };
    // NVIDIA's fill counts in 32 bits: past 2 GiB it leaves bytes out, or faults. Its copy is
    // sound.
    if (dst.space != Space::Device) {
        for (std::size_t at = 0; at < bytes; at += kGiB) fill(dst + at, std::min(kGiB, bytes - at));
    } else if (dst.offset + bytes < 2 * kGiB) {
        fill(dst, bytes);
    } else {
        const std::size_t seed_bytes = std::min(bytes, kMiB);
        const ClRef<cl_mem> seed = context_->CreateBuffer(seed_bytes);
        fill({Space::Device, seed.get(), 0}, seed_bytes);
        CopyBuffers(dst, {Space::Device, seed.get(), 0}, seed_bytes);
        for (std::size_t done = seed_bytes; done < bytes; done *= 2) {
            CopyBuffers(dst + done, dst, std::min(done, bytes - done));
        }
    }
}

std::shared_ptr<ClEvent> ClQueue::Mark() {
    cl_event raw = nullptr;
    constexpr cl_command_queue_properties kNeedMarkers =
        CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE | CL_QUEUE_PROFILING_ENABLE;
    if (context_->MarksByBarriers() && (properties_ & kNeedMarkers) == 0) {
        context_->Check(api_.EnqueueBarrierWithWaitList(queue_.get(), 0, nullptr, &raw),
                        "clEnqueueBarrierWithWaitList");
    } else {
        context_->Check(api_.EnqueueMarkerWithWaitList(queue_.get(), 0, nullptr, &raw),
                        "clEnqueueMarkerWithWaitList");
    }
    ClRef<cl_event> event(raw, {api_.ReleaseEvent});
    // Nothing has to start before a flush, and neither a poll nor another queue's wait is one.
    Flush();
    return MakeInRecord<ClEvent>(context_, std::move(event),
                                 (properties_ & CL_QUEUE_PROFILING_ENABLE) != 0);
}

std::shared_ptr<IEvent> ClQueue::Record(bool /*timed*/) {
    return Mark();
}

bool ClQueue::Await(IEvent& event) {
    const auto* const ours = dynamic_cast<const ClEvent*>(&event);
    if (ours == nullptr || ours->GetContext() != context_->GetContext()) return false;
    cl_event native = ours->GetNative();
    context_->Check(api_.EnqueueBarrierWithWaitList(queue_.get(), 1, &native, nullptr),
                    "clEnqueueBarrierWithWaitList");
    return true;
}

void ClQueue::Flush() {
    context_->Check(api_.Flush(queue_.get()), "clFlush");
}

void ClQueue::Finish() {
    if (context_->WaitsOnlyForEvents()) Mark()->Wait();
    context_->Check(api_.Finish(queue_.get()), "clFinish");
}

/// OpenCL cannot say whether a queue is empty, and an old marker says nothing of what the
/// application has enqueued since. So a fresh marker is given the moment it needs to pass through
/// an empty queue. While the last one is still pending, the answer is no at once.
bool ClQueue::IsIdle() {
    std::unique_lock lock(mutex_);
    std::shared_ptr<ClEvent> probe = idle_probe_;
    lock.unlock();
    if (probe && !probe->Query()) return false;

    probe = Mark();
    const auto start = std::chrono::steady_clock::now();
    for (cl_int status = probe->GetStatus(); status != CL_COMPLETE; status = probe->GetStatus()) {
        // On a CPU device a marker that has left CL_QUEUED waits only for a free thread. On rusticl
        // it needs that thread even to leave.
        const bool unblocked =
            (status != CL_QUEUED || context_->WaitsOnlyForEvents()) && !context_->GetInfo().is_gpu;
        const std::chrono::microseconds patience(unblocked ? 20000 : 500);
        if (std::chrono::steady_clock::now() - start > patience) break;
        std::this_thread::yield();
    }
    const bool idle = probe->Query();
    lock.lock();
    idle_probe_ = idle ? nullptr : std::move(probe);
    return idle;
}

}  // namespace drv_gpu_lib::detail
