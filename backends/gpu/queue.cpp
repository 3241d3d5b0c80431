#include "backends/gpu/queue.hpp"

#include <atomic>
#include <mutex>
#include <utility>

#include "backends/release.hpp"
#include "src/system/records.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr std::size_t kSpareEvents = 256;

class GpuEvent final : public IEvent {
public:
    GpuEvent(std::shared_ptr<GpuEventPool> pool, bool timed)
        : pool_(std::move(pool)), event_(pool_->Take(timed)), timed_(timed) {}
    GpuEvent(const GpuEvent&) = delete;
    GpuEvent& operator=(const GpuEvent&) = delete;
    ~GpuEvent() override { pool_->Return(event_, timed_, complete_.load()); }

    [[nodiscard]] void* GetNative() const noexcept { return event_; }
    [[nodiscard]] GpuDriver& GetDriver() const noexcept { return pool_->GetDriver(); }

    bool Query() override {
        if (!pool_->GetLiveDriver().QueryEvent(event_)) return false;
        complete_.store(true, std::memory_order_relaxed);
        return true;
    }
    void Wait() override {
        pool_->GetLiveDriver().WaitEvent(event_);
        complete_.store(true, std::memory_order_relaxed);
    }
    double GetSecondsSince(IEvent& start) override {
        const auto* const earlier = dynamic_cast<const GpuEvent*>(&start);
        if (earlier == nullptr || !earlier->timed_ || !timed_ ||
            earlier->GetDriver().GetContext() != GetDriver().GetContext()) {
            throw InvalidArgument("both events must come from timing streams of one device");
        }
        return static_cast<double>(GetDriver().GetMilliseconds(earlier->event_, event_)) / 1e3;
    }

private:
    std::shared_ptr<GpuEventPool> pool_;
    void* event_;
    bool timed_;
    std::atomic<bool> complete_{false};
};

}  // namespace

std::uint64_t GetThreadSerial() noexcept {
    static std::atomic<std::uint64_t> next{1};
    thread_local const std::uint64_t serial = next.fetch_add(1, std::memory_order_relaxed);
    return serial;
}

GpuEventPool::GpuEventPool(std::shared_ptr<GpuContext> context) : context_(std::move(context)) {
    spare_.reserve(kSpareEvents);
}

GpuEventPool::~GpuEventPool() {
    for (void* const event : spare_) Destroy(event);
}

void GpuEventPool::Destroy(void* event) const noexcept {
    ReleaseQuietly([&] { GetLiveDriver().DestroyEvent(event); });
}

void* GpuEventPool::Take(bool timed) {
    GpuDriver& driver = GetLiveDriver();
    if (!timed) {
        const std::lock_guard lock(lock_);
        if (!spare_.empty()) {
            void* const event = spare_.back();
            spare_.pop_back();
            return event;
        }
    }
    return driver.CreateEvent(timed);
}

void GpuEventPool::Return(void* event, bool timed, bool complete) noexcept {
    if (IsProcessHalted()) return;
    if (!timed && (complete || GetDriver().CanRecordPendingEvent())) {
        const std::lock_guard lock(lock_);
        if (spare_.size() < kSpareEvents) {
            spare_.push_back(event);
            return;
        }
    }
    Destroy(event);
}

GpuQueue::GpuQueue(std::shared_ptr<GpuEventPool> events, void* stream, std::shared_ptr<void> owner)
    : events_(std::move(events)),
      driver_(events_->GetDriver()),
      stream_(stream),
      owner_(std::move(owner)),
      thread_(IsPerThreadStream(stream) ? GetThreadSerial() : 0) {}

void GpuQueue::Copy(const Region& dst, const Region& src, std::size_t bytes) {
    events_->GetLiveDriver().Copy(dst.Address(), src.Address(), bytes, GetNative());
}

void GpuQueue::CopyAndFinish(const Region& dst, const Region& src, std::size_t bytes) {
    events_->GetLiveDriver().CopyAndFinish(dst.Address(), src.Address(), bytes, GetNative());
}

void GpuQueue::Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
                    std::size_t pattern_bytes) {
    events_->GetLiveDriver().Fill(dst.Address(), bytes / pattern_bytes, pattern, pattern_bytes,
                                  GetNative());
}

std::shared_ptr<IEvent> GpuQueue::Record(bool timed) {
    auto event = MakeInRecord<GpuEvent>(events_, timed);
    driver_.RecordEvent(event->GetNative(), GetNative());
    return event;
}

bool GpuQueue::Await(IEvent& event) {
    const auto* const ours = dynamic_cast<const GpuEvent*>(&event);
    if (ours == nullptr || ours->GetDriver().GetType() != driver_.GetType()) return false;
    return events_->GetLiveDriver().AwaitEvent(GetNative(), ours->GetNative());
}

}  // namespace drv_gpu_lib::detail
