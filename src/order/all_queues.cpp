#include "src/order/all_queues.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

namespace drv_gpu_lib::detail {
namespace {

class AllEvents final : public IEvent {
public:
    explicit AllEvents(std::vector<std::shared_ptr<IEvent>> events) noexcept
        : events_(std::move(events)) {}

    bool Query() override {
        return std::all_of(events_.begin(), events_.end(),
                           [](const std::shared_ptr<IEvent>& event) { return event->Query(); });
    }
    void Wait() override {
        for (const std::shared_ptr<IEvent>& event : events_) event->Wait();
    }
    double GetSecondsSince(IEvent& /*start*/) override {
        throw InvalidArgument("an event of several queues has no time");
    }

private:
    std::vector<std::shared_ptr<IEvent>> events_;
};

class AllQueues final : public IQueue {
public:
    AllQueues(const std::shared_ptr<SharedContext>& context,
              std::shared_ptr<IQueue> witness) noexcept
        : context_(context), witness_(std::move(witness)) {}

    [[nodiscard]] void* GetNative() const noexcept override { return nullptr; }
    void Copy(const Region& /*dst*/, const Region& /*src*/, std::size_t /*bytes*/) override {
        RefuseWork();
    }
    void Fill(const Region& /*dst*/, std::size_t /*bytes*/, std::uint32_t /*pattern*/,
              std::size_t /*pattern_bytes*/) override {
        RefuseWork();
    }
    bool Await(IEvent& /*event*/) override { return false; }

    std::shared_ptr<IEvent> Record(bool /*timed*/) override {
        std::vector<std::shared_ptr<IEvent>> events;
        ForEach([&](IQueue& queue) { events.push_back(queue.Record(/*timed=*/false)); });
        return std::make_shared<AllEvents>(std::move(events));
    }
    void Finish() override {
        ForEach([&](IQueue& queue) {
            &queue == witness_.get() ? queue.Record(/*timed=*/false)->Wait() : queue.Finish();
        });
    }
    bool IsIdle() override {
        bool idle = true;
        ForEach([&](IQueue& queue) { idle = idle && queue.IsIdle(); });
        return idle;
    }
    [[nodiscard]] bool HasQuickIdleQuery() const noexcept override { return false; }

private:
    [[noreturn]] static void RefuseWork() {
        throw std::logic_error("work needs a stream, and the whole device is none");
    }

    template <typename Visit>
    void ForEach(Visit visit) const {
        if (const std::shared_ptr<SharedContext> context = context_.lock()) {
            for (const Fence& known : context->GetStreams().GetAll()) {
                if (!known.timeline->IsWholeDevice()) visit(known.timeline->GetQueue());
            }
        }
        if (witness_) visit(*witness_);
    }

    std::weak_ptr<SharedContext> context_;
    std::shared_ptr<IQueue> witness_;
};

}  // namespace

std::shared_ptr<IQueue> MakeAllQueues(const std::shared_ptr<SharedContext>& context,
                                      std::shared_ptr<IQueue> witness) {
    return std::make_shared<AllQueues>(context, std::move(witness));
}

}  // namespace drv_gpu_lib::detail
