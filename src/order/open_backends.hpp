#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "DrvGPU/detail/order/device_context.hpp"

// The backends of the process that are held in a shared_ptr, for calls that name none.

namespace drv_gpu_lib::detail {

/// Whether the backend's driver can tell which pointers are to its memory.
[[nodiscard]] bool KnowsAddresses(IBackend& backend, const BackendTraits& traits);

void ListAsOpen(IBackend& backend, const BackendTraits& traits);

/// The oldest that has a MemoryManager, or null.
[[nodiscard]] std::shared_ptr<IBackend> FindOldestWithManager();
/// One with that native context, or null.
[[nodiscard]] std::shared_ptr<IBackend> FindByContext(const void* context);

/// Finds the device that a plain pointer belongs to, as cudaMemcpyDefault does. It keeps the
/// backends that it gives alive, and its answers, so it is for the pointers of one call.
class PointerOwners {
public:
    /// Null for an address that the host can use. Throws InvalidArgument for a handle of ours.
    [[nodiscard]] IBackend* Find(const void* pointer);

private:
    struct Answer {
        std::uintptr_t granule = UINTPTR_MAX;
        IBackend* owner = nullptr;
    };

    [[nodiscard]] IBackend* Ask(const void* pointer);

    bool listed_ = false;
    std::vector<std::shared_ptr<IBackend>> backends_;
    unsigned granule_bits_ = 63;
    /// Asking a driver takes longer than a small piece of a batch.
    std::vector<Answer> answers_;
};

}  // namespace drv_gpu_lib::detail
