#include "src/system/threads.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {
namespace {

void CheckThreadCall(int error) {
    if (error != 0) throw std::system_error(error, std::generic_category());
}

int GetNice(pid_t thread) noexcept {
    return getpriority(PRIO_PROCESS, static_cast<id_t>(thread));
}

/// Cores and policy are set before the thread starts. One that began with those of a real-time
/// creator would have to wait for that one's core before it could change them.
void Apply(const ThreadPlacement& placement, pthread_attr_t& attributes) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (const unsigned core : placement.cores) CPU_SET(core, &cores);
    if (!placement.cores.empty() || sched_getaffinity(getpid(), sizeof cores, &cores) == 0) {
        CheckThreadCall(pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores));
    }
    const int own = sched_getscheduler(0);
    if (placement.realtime_priority == 0 && own != SCHED_FIFO && own != SCHED_RR) return;
    const sched_param priority{placement.realtime_priority};
    CheckThreadCall(pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED));
    CheckThreadCall(pthread_attr_setschedpolicy(
        &attributes, placement.realtime_priority == 0 ? SCHED_OTHER : SCHED_FIFO));
    CheckThreadCall(pthread_attr_setschedparam(&attributes, &priority));
}

struct ThreadStart {
    const char* name;
    std::function<void()> run;
    int nice;
};

void* RunThread(void* argument) noexcept {
    const std::unique_ptr<ThreadStart> start(static_cast<ThreadStart*>(argument));
    sigset_t signals;
    sigfillset(&signals);
    // A bad pointer in a copy must reach the application's own handler.
    sigdelset(&signals, SIGSEGV);
    sigdelset(&signals, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
    // Without privilege, a thread cannot be less nice than its creator.
    setpriority(PRIO_PROCESS, 0, start->nice);
    pthread_setname_np(pthread_self(), start->name);
    start->run();
    return nullptr;
}

}  // namespace

Thread::Thread(const char* name, std::function<void()> run, const ThreadPlacement& placement) {
    pthread_attr_t attributes;
    CheckThreadCall(pthread_attr_init(&attributes));
    const std::unique_ptr<pthread_attr_t, int (*)(pthread_attr_t*)> owner(&attributes,
                                                                          pthread_attr_destroy);
    Apply(placement, attributes);
    auto start = std::make_unique<ThreadStart>(
        ThreadStart{name, std::move(run), placement.nice.value_or(GetNice(getpid()))});
    CheckThreadCall(pthread_create(&handle_.emplace(), &attributes, RunThread, start.get()));
    std::ignore = start.release();
}

Thread::~Thread() {
    if (handle_) pthread_join(*handle_, nullptr);
}

void Thread::Detach() noexcept {
    if (handle_) pthread_detach(*handle_);
    handle_.reset();
}

void CheckPlacement(const ThreadPlacement& placement) {
    cpu_set_t granted;
    CPU_ZERO(&granted);
    int nice = 0;
    try {
        const auto report = [&] {
            sched_getaffinity(0, sizeof granted, &granted);
            nice = GetNice(0);
        };
        const Thread trial("drvgpu-trial", report, placement);
    } catch (const std::system_error& error) {
        throw InvalidArgument(
            "the system refuses a thread with these cores and real-time priority " +
            std::to_string(placement.realtime_priority) + ": " + error.what());
    }
    for (const unsigned core : placement.cores) {
        if (CPU_ISSET(core, &granted)) continue;
        throw InvalidArgument("this process cannot run on core " + std::to_string(core));
    }
    if (placement.nice && *placement.nice != nice) {
        throw InvalidArgument("the system refuses a thread the nice value " +
                              std::to_string(*placement.nice));
    }
}

}  // namespace drv_gpu_lib::detail
