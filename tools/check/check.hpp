#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

// The checks of `drvgpu check`. They use only the library's copies and fills, and bring no kernel.

namespace drv_gpu_lib::check {

class Ballast;

/// Thrown by a check that this device gives no way to make. Any other exception is a fault.
class NotApplicable : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// The device under test, and what its checks share.
struct Subject {
    BackendType type = BackendType::CPU;
    int index = 0;
    /// For the checks' files. Empty if none could be made.
    std::string folder;
    std::shared_ptr<IBackend> backend{};
    /// Made by the first order check.
    std::shared_ptr<Ballast> ballast{};
};

struct Check {
    /// "device", "memory", "copy" or "order".
    std::string group;
    std::string name;
    std::function<void(Subject&)> run;
};

/// The same for every device. The first opens it, and the last closes it.
[[nodiscard]] std::vector<Check> ListChecks();

/// Throws what the check throws, or else what the library passed to its error handler meanwhile.
void RunCheck(const Check& check, Subject& subject);

[[nodiscard]] std::vector<Check> ListMemoryChecks();
[[nodiscard]] std::vector<Check> ListCopyChecks();
[[nodiscard]] std::vector<Check> ListOrderChecks();

// The checks depend on these settings, so they take none from the environment.
[[nodiscard]] MemoryOptions GetCheckMemoryOptions();
inline constexpr TransferOptions kCheckTransferOptions{4, 16 * kMiB, 512 * kKiB, false};

/// Throws NotApplicable, with the library's reason, unless the device has such memory.
void RequireMemory(const IBackend& backend, MemoryType type, unsigned flags = MemoryFlags::Default);

inline void Expect(bool holds, const std::string& fault) {
    if (!holds) throw std::runtime_error(fault);
}

}  // namespace drv_gpu_lib::check
