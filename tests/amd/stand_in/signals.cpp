// Signals, and the two threads that wait for them: the copy engine, and the one that calls
// handlers.

#include <hsa/amd_hsa_signal.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <thread>

#include "tests/amd/stand_in/stand_in.hpp"

namespace drv_gpu_lib::test::hsa {
namespace {

/// The runtime reads a signal's fields through its handle, so they come first.
struct Signal {
    amd_signal_t fields{};
    std::atomic<unsigned> references{1};
};

/// Every change of a signal wakes every waiter.
struct Changes {
    std::mutex mutex;
    std::condition_variable happened;
};

amd_signal_t& GetFields(hsa_signal_t signal) {
    return FromHandle<Signal>(signal.handle)->fields;
}

template <typename Action>
void Change(Action action) {
    Changes& changes = Immortal<Changes>();
    {
        const std::lock_guard lock(changes.mutex);
        action();
    }
    changes.happened.notify_all();
}

void Add(hsa_signal_t signal, hsa_signal_value_t value) {
    Change([&] { __atomic_fetch_add(&GetFields(signal).value, value, __ATOMIC_SEQ_CST); });
}

void Store(hsa_signal_t signal, hsa_signal_value_t value) {
    Change([&] { __atomic_store_n(&GetFields(signal).value, value, __ATOMIC_SEQ_CST); });
}

/// A thread that runs each job when it is ready.
class Worker {
public:
    struct Job {
        std::function<bool()> ready;
        std::function<void()> run;
    };

    Worker() {
        std::thread([this] {
            for (;;) Next().run();
        }).detach();
    }

    void Add(Job job) {
        Change([&] { jobs_.push_back(std::move(job)); });
    }

private:
    Job Next() {
        Job next;
        while (!next.run) {
            WaitUntil([&] {
                const auto job = std::find_if(jobs_.begin(), jobs_.end(),
                                              [](const Job& each) { return each.ready(); });
                if (job == jobs_.end()) return false;
                next = std::move(*job);
                jobs_.erase(job);
                return true;
            });
        }
        return next;
    }

    std::list<Job> jobs_;  // under the mutex of Changes
};

struct CopyEngine : Worker {};
struct Handlers : Worker {};

}  // namespace

std::uint64_t GetTime() noexcept {
    const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    return static_cast<std::uint64_t>(now.count());
}

bool WaitUntil(const std::function<bool()>& ready, std::chrono::nanoseconds most) {
    Changes& changes = Immortal<Changes>();
    std::unique_lock lock(changes.mutex);
    return changes.happened.wait_for(lock, most, ready);
}

hsa_signal_value_t Load(hsa_signal_t signal) noexcept {
    return __atomic_load_n(&GetFields(signal).value, __ATOMIC_SEQ_CST);
}

bool Holds(hsa_signal_condition_t condition, hsa_signal_value_t value,
           hsa_signal_value_t compared) noexcept {
    if (condition == HSA_SIGNAL_CONDITION_EQ) return value == compared;
    if (condition == HSA_SIGNAL_CONDITION_NE) return value != compared;
    return (value < compared) == (condition == HSA_SIGNAL_CONDITION_LT);
}

void Complete(hsa_signal_t signal, std::uint64_t start) {
    if (signal.handle == 0) return;
    GetFields(signal).start_ts = start;
    GetFields(signal).end_ts = GetTime();
    Add(signal, -1);
}

hsa_status_t Schedule(std::uint32_t count, const hsa_signal_t* after, hsa_signal_t done,
                      std::function<void()> work) {
    auto ready = [open = std::vector(after, after + count)]() mutable {
        while (!open.empty() && Load(open.back()) == 0) open.pop_back();
        return open.empty();
    };
    auto run = [done, work = std::move(work)] {
        const std::uint64_t start = GetTime();
        work();
        Complete(done, start);
    };
    Immortal<CopyEngine>().Add({std::move(ready), std::move(run)});
    return HSA_STATUS_SUCCESS;
}

extern "C" {

hsa_status_t hsa_signal_create(hsa_signal_value_t initial_value, std::uint32_t /*num_consumers*/,
                               const hsa_agent_t* /*consumers*/, hsa_signal_t* signal) {
    signal->handle = ToHandle(new Signal);
    GetFields(*signal).kind = AMD_SIGNAL_KIND_USER;
    GetFields(*signal).value = initial_value;
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_amd_signal_create(hsa_signal_value_t initial_value, std::uint32_t num_consumers,
                                   const hsa_agent_t* consumers, std::uint64_t /*attributes*/,
                                   hsa_signal_t* signal) {
    return hsa_signal_create(initial_value, num_consumers, consumers, signal);
}
hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
    if (signal.handle == 0) return HSA_STATUS_ERROR_INVALID_SIGNAL;
    if (auto* const own = FromHandle<Signal>(signal.handle); --own->references == 0) delete own;
    return HSA_STATUS_SUCCESS;
}

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t signal) {
    return Load(signal);
}
hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) {
    return Load(signal);
}
void hsa_signal_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
    Store(signal, value);
}
void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
    Store(signal, value);
}
void hsa_signal_silent_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
    Store(signal, value);
}
void hsa_signal_add_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
    Add(signal, value);
}
void hsa_signal_subtract_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
    Add(signal, -value);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t compare_value,
                                             std::uint64_t timeout_hint,
                                             hsa_wait_state_t /*wait_state_hint*/) {
    constexpr std::uint64_t kLongest = std::uint64_t{1} << 50U;
    hsa_signal_value_t seen = 0;
    WaitUntil([&] { return Holds(condition, seen = Load(signal), compare_value); },
              std::chrono::nanoseconds(std::min(timeout_hint, kLongest)));
    return seen;
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t cond,
                                          hsa_signal_value_t value, hsa_amd_signal_handler handler,
                                          void* arg) {
    ++FromHandle<Signal>(signal.handle)->references;
    const auto seen = std::make_shared<hsa_signal_value_t>();
    const auto run = [=] {
        if (handler(*seen, arg)) hsa_amd_signal_async_handler(signal, cond, value, handler, arg);
        hsa_signal_destroy(signal);
    };
    Immortal<Handlers>().Add({[=] { return Holds(cond, *seen = Load(signal), value); }, run});
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t /*agent*/, hsa_signal_t signal,
                                                 hsa_amd_profiling_dispatch_time_t* time) {
    *time = {GetFields(signal).start_ts, GetFields(signal).end_ts};
    return HSA_STATUS_SUCCESS;
}
hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal,
                                                   hsa_amd_profiling_async_copy_time_t* time) {
    *time = {GetFields(signal).start_ts, GetFields(signal).end_ts};
    return HSA_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace drv_gpu_lib::test::hsa
