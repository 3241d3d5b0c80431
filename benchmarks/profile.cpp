// The device's memory profile, as `drvgpu bench` shows it.

#include "tools/profile/profile.hpp"

#include <algorithm>
#include <iostream>

#include "benchmarks/harness.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// "stride 2" as "stride_2", and "device 16 KiB" as "device_16_KiB".
std::string JoinWords(std::string name) {
    std::replace(name.begin(), name.end(), ' ', '_');
    return name;
}

}  // namespace

void RegisterProfile(const std::shared_ptr<IBackend>& backend) {
    const std::size_t on_host = CreateBackend(BackendType::CPU)->GetFreeMemory().value_or(kGiB);
    const std::size_t room =
        std::min(MemoryManager(backend.get()).GetAvailableMemory(), on_host) / 2;
    std::shared_ptr<tools::Profiler> profiler;
    try {
        profiler = std::make_shared<tools::Profiler>(
            *backend, tools::ProfileScale::For(backend->GetDeviceInfo(), room));
    } catch (const Unsupported& error) {
        std::cerr << "leaving out a profile: " << error.what() << '\n';
        return;
    }
    for (const tools::ProfileGroup& group : tools::ListProfile(profiler->GetScale())) {
        for (const tools::ProfileCase& one : group.cases) {
            // The backend is named first, so that it outlives the profiler.
            const auto run = [kept = std::pair(backend, profiler), group, one] {
                const tools::Measurement measurement = one.run(*kept.second);
                kept.second->GetMemory().Trim();
                const bool latency = group.unit == tools::ProfileUnit::Nanoseconds;
                return Result{measurement.seconds / (latency ? measurement.amount : 1),
                              {{group.GetUnitName(), group.GetValue(measurement)}}};
            };
            Register(backend, "profile/" + group.key + "/" + JoinWords(one.name), run);
        }
    }
}

}  // namespace drv_gpu_lib::benchmarks
