#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "DrvGPU/detail/system/api.hpp"
#include "DrvGPU/memory/memory_manager.hpp"

namespace drv_gpu_lib {

/// How kernels go through the data.
enum class AccessPattern : std::uint8_t {
    Sequential,  ///< All of it, with neighbouring threads on neighbouring addresses.
    Random,      ///< Much of it, in no order.
    Sparse,      ///< A hundredth of it or less.
};

enum class HostAccess : std::uint8_t { Never, WritesOnly, Reads };

struct UsageProfile {
    std::size_t bytes = 0;
    AccessPattern pattern = AccessPattern::Sequential;
    /// Reads includes writing too.
    HostAccess host = HostAccess::Reads;
    /// The passes that kernels make over the data each time the host has touched it.
    unsigned reuse = 1;
    /// A deadline makes page faults unacceptable.
    bool real_time = false;
    unsigned gpus = 1;
};

/// How the data gets to the kernels.
enum class Delivery : std::uint8_t {
    /// They use the buffer where it is.
    InPlace,
    /// The host works in a Shared buffer with `host_flags`, and CopyAsync moves the data.
    PinnedCopies,
    /// Unified memory whose pages stay on the host: advise PreferredLocation at the Host and
    /// AccessedBy at the Device.
    KeepOnHost,
};

struct Recommendation {
    MemoryType type = MemoryType::Device;
    unsigned flags = MemoryFlags::Default;
    Delivery delivery = Delivery::InPlace;
    unsigned host_flags = MemoryFlags::Default;
    /// One sentence.
    std::string reason;
};

/// What a recommendation depends on besides the use.
struct DeviceConditions {
    DeviceInfo device;
    std::size_t free_bytes = 0;
    bool write_combined_is_faster = false;
};

[[nodiscard]] DRVGPU_API Recommendation RecommendMemory(const UsageProfile& usage,
                                                        const DeviceConditions& conditions);

/// For the manager's device as it is now. The first question about upload-only data measures
/// write-combined memory there, which takes some tens of milliseconds.
[[nodiscard]] DRVGPU_API Recommendation RecommendMemory(const UsageProfile& usage,
                                                        MemoryManager& memory);

/// The buffer for kernels that a recommendation describes, with its advice applied.
[[nodiscard]] DRVGPU_API std::shared_ptr<IMemoryBuffer> AllocateRecommended(
    MemoryManager& memory, std::size_t bytes, const Recommendation& recommendation);

}  // namespace drv_gpu_lib
