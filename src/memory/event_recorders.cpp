#include "src/memory/event_recorders.hpp"

#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {

EventRecorders::EventRecorders(std::shared_ptr<IBackend> backend, int descriptor)
    : backend_(std::move(backend)),
      file_(descriptor < 0 ? CreateMemoryFile(sizeof(Page)) : Descriptor::Duplicate(descriptor)),
      page_(std::static_pointer_cast<Page>(MapMemoryFile(file_.Get(), sizeof(Page)))) {}

EventRecorders::~EventRecorders() {
    if (!lock_ || IsProcessHalted()) return;
    FenceSet recorded;
    recorded.Add(last_record_);
    DeviceContext::Of(*backend_).ReleaseAfter(std::move(recorded), std::move(lock_));
}

void EventRecorders::BeginRecord() {
    const std::lock_guard lock(mutex_);
    if (!lock_) {
        number_ = ++page_->numbers_given;
        lock_ = std::make_shared<Descriptor>(LockByte(file_.Get(), number_));
    }
    page_->recorder = number_;
    ++page_->records;
}

void EventRecorders::EndRecord(const TimelinePtr& stream) {
    Fence record = Fence::After(stream);  // The earlier one goes after the lock: that may block.
    const std::lock_guard lock(mutex_);
    std::swap(last_record_, record);
}

bool EventRecorders::HasRecorderGone() const {
    const std::uint32_t recorder = page_->recorder;
    return recorder != 0 && !IsByteLocked(file_.Get(), recorder) && recorder == page_->recorder;
}

}  // namespace drv_gpu_lib::detail
