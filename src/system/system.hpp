#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "DrvGPU/core/sizes.hpp"

// What the library asks of the operating system.

namespace drv_gpu_lib::detail {

/// The variable's value; empty if it is unset or blank.
[[nodiscard]] std::optional<std::string> GetEnvironment(const char* name);

/// Halts the library in the children of later forks.
void HaltOnFork();
/// Also halts it at exit. Call this after a driver has started: exit hooks run in reverse order,
/// so ours then runs before the driver's own.
void HaltOnForkOrExit();

/// Physical memory, or the control group's limit if that is lower.
[[nodiscard]] std::size_t GetHostMemory();
[[nodiscard]] std::optional<std::size_t> GetFreeHostMemory();

/// The processors that the affinity mask and the control group's quota leave to this process.
[[nodiscard]] unsigned GetUsableCores();
[[nodiscard]] std::string GetProcessorName();

/// Pageable memory; large blocks ask for huge pages. Throws OutOfMemory.
[[nodiscard]] std::shared_ptr<void> AllocatePageable(std::size_t bytes, std::size_t alignment);

inline constexpr std::size_t kHugePage = 2 * kMiB;

/// Whether `ulimit -v` is set, so that addresses with nothing behind them have a cost.
[[nodiscard]] bool AreAddressesLimited() noexcept;

/// Host addresses with nothing behind them, and memory behind such addresses, in huge pages.
[[nodiscard]] std::shared_ptr<void> ReserveHostAddresses(std::size_t bytes);
[[nodiscard]] std::shared_ptr<void> CommitHostPages(void* address, std::size_t bytes);

/// Asks for huge pages behind the whole ones in a range.
void AdviseHugePages(void* address, std::size_t bytes) noexcept;

/// Pages for a device to pin, huge ones if possible, and all present. A forked child shares them,
/// or else lacks them: the device keeps using the pages that it pinned, so a fork must not copy
/// any.
[[nodiscard]] std::shared_ptr<void> AllocateToPin(std::size_t bytes, std::size_t alignment,
                                                  bool in_children);

}  // namespace drv_gpu_lib::detail
