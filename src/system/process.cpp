#include "DrvGPU/core/process.hpp"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {

std::atomic<bool> process_halted{false};

namespace {

void Halt() {
    process_halted.store(true, std::memory_order_relaxed);
}

}  // namespace

void ThrowProcessHalted() {
    throw DeviceError("the drivers cannot be used while the process exits, or in a forked child");
}

void HaltOnFork() {
    static std::once_flag once;
    std::call_once(once, [] {
        if (pthread_atfork(nullptr, nullptr, Halt) != 0) throw std::bad_alloc();
    });
}

void HaltOnForkOrExit() {
    HaltOnFork();
    if (std::atexit(Halt) != 0) throw std::bad_alloc();
}

}  // namespace drv_gpu_lib::detail
