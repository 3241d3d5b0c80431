#include "DrvGPU/memory/advisor.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>

#include "DrvGPU/memory/migration.hpp"

namespace drv_gpu_lib {
namespace {

/// Up to this much read in place, the fixed cost of a copy is the larger.
constexpr std::size_t kSmallTraffic = 64 * kKiB;

double TimeUploads(IMemoryBuffer& device, unsigned flags) {
    IBackend& backend = detail::GetStorage(device)->GetBackend();
    GPUBuffer pinned(
        detail::AllocateUnpooled(&backend, {device.GetSize(), MemoryType::Shared, flags}));
    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int round = 0; round < 5; ++round) {
        Fill(pinned, pinned.GetSize(), round);
        const auto start = std::chrono::steady_clock::now();
        Copy(device, pinned, pinned.GetSize());
        best =
            std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
    }
    return best.count();
}

bool IsWriteCombinedFaster(IBackend& backend) {
    struct Known {
        std::mutex mutex;
        std::map<std::string, bool> by_device;
    };
    static auto* const known = new Known;
    std::unique_lock lock(known->mutex);
    const auto entry = known->by_device.find(backend.Describe());
    if (entry != known->by_device.end()) return entry->second;
    lock.unlock();
    bool faster = false;
    try {
        GPUBuffer device(&backend, 8 * kMiB);
        // It makes host reads very slow, so it has to win by more than noise.
        faster = 1.15 * TimeUploads(device, MemoryFlags::WriteCombined) < TimeUploads(device, 0);
    } catch (const std::bad_alloc&) {
        return false;
    } catch (const Unsupported&) {
        return false;
    }
    lock.lock();
    return known->by_device.emplace(backend.Describe(), faster).first->second;
}

Recommendation InPlace(MemoryType type, unsigned flags, std::string reason) {
    return {type, flags, Delivery::InPlace, MemoryFlags::Default, std::move(reason)};
}

}  // namespace

Recommendation RecommendMemory(const UsageProfile& usage, const DeviceConditions& conditions) {
    if (usage.reuse == 0 || usage.gpus == 0)
        throw InvalidArgument("a UsageProfile's reuse and gpus are 1 or more");
    const DeviceInfo& device = conditions.device;
    const bool unified = device.Supports(MemoryType::Unified);
    const bool migrates = unified && device.sharing.Migrates();
    const bool pages_on_demand = migrates && !usage.real_time;
    unsigned pinned =
        usage.gpus > 1 && device.portable_pinned ? MemoryFlags::Portable : MemoryFlags::Default;
    if (usage.host == HostAccess::WritesOnly && conditions.write_combined_is_faster) {
        pinned |= MemoryFlags::WriteCombined;
    }
    const auto mapped = [&](const char* reason) {
        return InPlace(MemoryType::Shared, pinned | MemoryFlags::Mapped, reason);
    };

    if (!device.Supports(MemoryType::Shared)) {
        return InPlace(MemoryType::Device, 0,
                       "The device has no pinned memory, so the host copies to and from its own.");
    }
    const bool fits = usage.bytes <= conditions.free_bytes;
    if (!fits && !device.integrated) {
        if (usage.pattern == AccessPattern::Random && usage.reuse > 1 && pages_on_demand) {
            return InPlace(MemoryType::Unified, 0,
                           "It does not fit on the device and is revisited in no order, so let the "
                           "driver keep the busy pages there.");
        }
        return mapped(
            "It does not fit on the device, so kernels read it across the link where it lies.");
    }
    if (usage.host == HostAccess::Never && fits) {
        return InPlace(
            MemoryType::Device, 0,
            "Only kernels touch it, and the device's own memory is the fastest for them.");
    }
    if (device.integrated) {
        constexpr const char* kReason =
            "Host and device share their memory, so any copy would be wasted.";
        return unified ? InPlace(MemoryType::Unified, 0, kReason) : mapped(kReason);
    }
    if (detail::SaturatingMultiply(usage.bytes, usage.reuse) <= kSmallTraffic && !usage.real_time) {
        // Coarse-grain memory is copied whenever it changes hands, and memory that cannot
        // migrate is pinned memory by another name.
        if (!migrates) {
            return mapped("It is so small that reading it across the link costs less than a copy.");
        }
        return {MemoryType::Unified, 0, Delivery::KeepOnHost, 0,
                "It is small and both sides touch it, so one address with no copies and no page "
                "faults is best."};
    }
    if (usage.pattern == AccessPattern::Sparse && usage.reuse <= 2) {
        return mapped(
            "Kernels read so little of it that copying the rest would cost more than the link's "
            "latency.");
    }
    return {
        MemoryType::Device, 0, Delivery::PinnedCopies, pinned,
        usage.real_time
            ? "Pinned copies take a steady time and overlap with kernels, which page faults do not."
            : "Kernels use all of it, so one pinned copy at the link's full rate pays for itself."};
}

Recommendation RecommendMemory(const UsageProfile& usage, MemoryManager& memory) {
    const DeviceInfo& device = memory.GetBackend().GetDeviceInfo();
    const bool matters = usage.host == HostAccess::WritesOnly && !device.integrated;
    return RecommendMemory(usage, {device, memory.GetAvailableMemory(),
                                   matters && IsWriteCombinedFaster(memory.GetBackend())});
}

std::shared_ptr<IMemoryBuffer> AllocateRecommended(MemoryManager& memory, std::size_t bytes,
                                                   const Recommendation& recommendation) {
    auto buffer = memory.AllocateBuffer(bytes, {recommendation.type, {}, recommendation.flags});
    if (recommendation.delivery == Delivery::KeepOnHost) {
        Advise(*buffer, Advice::PreferredLocation, Location::Host);
        Advise(*buffer, Advice::AccessedBy, Location::Device);
    }
    return buffer;
}

}  // namespace drv_gpu_lib
