#pragma once

#include <list>
#include <map>
#include <mutex>

#include "backends/hip/driver.hpp"

namespace drv_gpu_lib::detail {

/// HIP on AMD's runtime, whose events and streams do not keep the promises of IEvent and Stream.
///
/// Note [AMD's events]
/// An event keeps the address of its stream. hipEventQuery and hipEventSynchronize read that stream
/// even after its destruction, and from ROCm 6.3 they invalidate a capture that it has begun since.
/// hipEventElapsedTime never looks at it, and also says whether an event is complete. So every
/// event is a timed one, a query asks for the time from the event to itself, and a wait polls.
///
/// Note [AMD's streams]
/// hipStreamDestroy waits for the stream, and for other streams that share its hardware queue. So a
/// stream that is given back is kept. Once idle it serves as a new one, and it is destroyed after
/// the next wait for the whole device, or with the backend.
class AmdDriver final : public HipDriver {
public:
    using HipDriver::HipDriver;
    AmdDriver(const AmdDriver&) = delete;
    AmdDriver& operator=(const AmdDriver&) = delete;
    ~AmdDriver() override;

    void SynchronizeContext() override;
    void Register(void* pointer, std::size_t bytes, bool read_only) override;
    PointerFacts Examine(const void* pointer) override;

    void* CreateStream(int priority) override;
    void DestroyStream(void* stream) override;
    bool QueryStream(void* stream) override;
    void FinishStream(void* stream) override;
    bool AwaitEvent(void* stream, void* event) override;

    void* CreateEvent(bool timed) override;
    void DestroyEvent(void* event) override;
    void RecordEvent(void* event, void* stream) override;
    bool QueryEvent(void* event) override;
    void WaitEvent(void* event) override;
    float GetMilliseconds(void* start, void* end) override;

    void* CreateIpcEvent() override;
    IpcHandle GetIpcHandle(void* event) override;
    void* OpenIpcEvent(const IpcHandle& handle) override;

    /// Before ROCm 6.3 an instance does not keep the user objects of its graph.
    [[nodiscard]] bool HasUserObjects() const noexcept override {
        return HipDriver::HasUserObjects() && IsAtLeast(6, 3);
    }

    bool CopyRows(const Rows& rows, void* stream) override;
    void Fill(void* dst, std::size_t count, std::uint32_t pattern, std::size_t pattern_bytes,
              void* stream) override;

private:
    /// A new event at the end of the stream, if `result` is ROCm 6.0's refusal to look at any
    /// stream while another captures; else null.
    [[nodiscard]] std::shared_ptr<void> RecordIfRefused(hipError_t result, void* stream);
    [[nodiscard]] void* TakeIdleStream(int priority);
    void DestroyNow(void* stream);
    void Destroy(const std::list<void*>& streams) noexcept;

    std::mutex mutex_;
    std::list<void*> kept_;
    std::map<void*, int> priorities_;  // of each stream that we made and have not destroyed
};

}  // namespace drv_gpu_lib::detail
