#pragma once

#include <atomic>

namespace drv_gpu_lib::detail {

/// Set once the process is exiting, or is the child of a fork. In the first case the drivers may
/// be gone already; in the second, mutexes may be locked for ever. Read it before taking any lock.
extern std::atomic<bool> process_halted;

[[nodiscard]] inline bool IsProcessHalted() noexcept {
    return process_halted.load(std::memory_order_relaxed);
}

[[noreturn]] void ThrowProcessHalted();

inline void RequireRunningProcess() {
    if (IsProcessHalted()) ThrowProcessHalted();
}

/// Halts the library in the children of later forks.
void HaltOnFork();

/// Also halts it at exit. Call this after a driver has started: exit hooks run in reverse order,
/// so ours then runs before the driver's own.
void HaltOnForkOrExit();

}  // namespace drv_gpu_lib::detail
