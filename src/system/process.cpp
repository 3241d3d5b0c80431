#include "DrvGPU/detail/system/process.hpp"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "DrvGPU/core/errors.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

std::atomic<bool> process_halted{false};

namespace {

std::atomic<bool> forked_child{false};

void Halt() {
    process_halted.store(true, std::memory_order_relaxed);
}

void HaltChild() {
    forked_child.store(true, std::memory_order_relaxed);
    Halt();
}

}  // namespace

bool IsForkedChild() noexcept {
    return forked_child.load(std::memory_order_relaxed);
}

void ThrowProcessHalted() {
    throw DeviceError("the drivers cannot be used while the process exits, or in a forked child");
}

void HaltOnFork() {
    static std::once_flag once;
    std::call_once(once, [] {
        if (pthread_atfork(nullptr, nullptr, HaltChild) != 0) throw std::bad_alloc();
    });
}

void HaltOnForkOrExit() {
    HaltOnFork();
    if (std::atexit(Halt) != 0) throw std::bad_alloc();
}

}  // namespace drv_gpu_lib::detail
