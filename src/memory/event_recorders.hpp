#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "DrvGPU/detail/order/device_context.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {

/// Tells whether the process that last recorded a SharedEvent is alive, which no driver does.
///
/// The processes share one page of a file. Each recorder takes a number from the page, and locks
/// that byte of the file until its records have completed. The kernel drops the lock of a process
/// that ends. Thread-safe.
class EventRecorders {
public:
    /// With a `descriptor` of -1 it makes the page. The caller keeps its descriptor.
    EventRecorders(std::shared_ptr<IBackend> backend, int descriptor);
    EventRecorders(const EventRecorders&) = delete;
    EventRecorders& operator=(const EventRecorders&) = delete;
    ~EventRecorders();

    [[nodiscard]] int GetDescriptor() const noexcept { return file_.Get(); }

    /// These two bracket a record on `stream`.
    void BeginRecord();
    void EndRecord(const TimelinePtr& stream);

    [[nodiscard]] std::uint64_t CountRecords() const noexcept { return page_->records; }
    [[nodiscard]] bool HasRecorderGone() const;

private:
    struct Page {
        std::atomic<std::uint32_t> numbers_given;
        /// 0 before the first record.
        std::atomic<std::uint32_t> recorder;
        std::atomic<std::uint64_t> records;
    };

    std::shared_ptr<IBackend> backend_;
    Descriptor file_;
    std::shared_ptr<Page> page_;

    std::mutex mutex_;
    std::uint32_t number_ = 0;
    std::shared_ptr<Descriptor> lock_;
    Fence last_record_;
};

}  // namespace drv_gpu_lib::detail
