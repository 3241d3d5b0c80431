#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib::detail {

/// Set once the process is exiting, or is the child of a fork. In the first case the drivers may
/// be gone already; in the second, mutexes may be locked for ever. Read it before taking any lock.
DRVGPU_API extern std::atomic<bool> process_halted;

[[nodiscard]] inline bool IsProcessHalted() noexcept {
    return process_halted.load(std::memory_order_relaxed);
}

/// A child must not even destroy what it inherited: another thread may have been changing it, and
/// some of its memory was not inherited at all.
[[nodiscard]] DRVGPU_API bool IsForkedChild() noexcept;

[[noreturn]] DRVGPU_API void ThrowProcessHalted();

inline void RequireRunningProcess() {
    if (IsProcessHalted()) ThrowProcessHalted();
}

/// std::make_shared for an object that a forked child leaves alone.
template <typename T, typename... Arguments>
[[nodiscard]] std::shared_ptr<T> MakeForkSafe(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [](T* dying) {
                if (!IsForkedChild()) delete dying;
            }};
}

}  // namespace drv_gpu_lib::detail
