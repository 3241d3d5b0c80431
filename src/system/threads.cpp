#include "src/system/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <thread>
#include <utility>

namespace drv_gpu_lib::detail {

void StartBackgroundThread(const char* name, std::function<void()> run) {
    std::thread([name, run = std::move(run)] {
        sigset_t signals;
        sigfillset(&signals);
        // A bad pointer in a copy must reach the application's own handler.
        sigdelset(&signals, SIGSEGV);
        sigdelset(&signals, SIGBUS);
        pthread_sigmask(SIG_SETMASK, &signals, nullptr);
        cpu_set_t cores;
        if (sched_getaffinity(getpid(), sizeof cores, &cores) == 0) {
            sched_setaffinity(0, sizeof cores, &cores);
        }
        pthread_setname_np(pthread_self(), name);
        run();
    }).detach();
}

}  // namespace drv_gpu_lib::detail
