#pragma once

#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/order/memory_holder.hpp"

namespace drv_gpu_lib::detail {

/// In a form that can be compared: drivers differ in its case, and in the width of its domain.
[[nodiscard]] std::string GetPciAddress(const DeviceInfo& device);

/// Those that hold memory on one physical device, through any backend of the process.
class Neighbours {
public:
    struct Entry;

    static void Register(const IBackend& backend, const std::shared_ptr<IMemoryHolder>& holder);
    /// Waits for the other threads that are using `holder`, so that its backend may go next.
    static void Unregister(const IMemoryHolder& holder) noexcept;

    /// All on the device of `backend` but `self`, which may be null. The caller holds no lock.
    Neighbours(const IBackend& backend, const IMemoryHolder* self);

    void ReleaseIdle(bool wait) const noexcept;
    /// A sentence for each that holds memory, with a space before it.
    [[nodiscard]] std::string Describe() const;

private:
    const IMemoryHolder* self_;
    std::vector<std::shared_ptr<Entry>> entries_;
};

}  // namespace drv_gpu_lib::detail
