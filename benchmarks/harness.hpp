#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib::benchmarks {

/// How long each figure is measured for, in seconds.
inline constexpr double kDuration = 0.1;

struct Result {
    /// For one operation. Google Benchmark shows it as the time.
    double seconds = 0;
    std::map<std::string, double> counters{};

    /// For a contender that took turns with this one. Its figures become counters
    /// "<name>:<figure>".
    void AddPeer(const std::string& name, const Result& peer) {
        counters[name + ":real_time"] = peer.seconds * 1e9;
        for (const auto& [figure, value] : peer.counters) counters[name + ":" += figure] = value;
    }
};

/// Registers "<backend>/<name>". The workloads time themselves, because they warm up, take a median
/// and verify their data. One that throws is reported as an error, and fails the run.
void Register(const std::shared_ptr<IBackend>& backend, const std::string& name,
              std::function<Result()> run);

struct Contenders;

void RegisterAllocation(const std::shared_ptr<IBackend>& backend, const Contenders& contenders);
void RegisterReplay(const std::shared_ptr<IBackend>& backend, const Contenders& contenders);
void RegisterDiagnostics(const std::shared_ptr<IBackend>& backend, const Contenders& contenders);
void RegisterManyStreams(const std::shared_ptr<IBackend>& backend, const Contenders& contenders);
void RegisterManyHoles(const std::shared_ptr<IBackend>& backend, const Contenders& contenders);
void RegisterPlacement(const std::shared_ptr<IBackend>& backend);
/// These three need CUDA.
void RegisterGraphs(const std::shared_ptr<IBackend>& backend);
void RegisterPages(const std::shared_ptr<IBackend>& backend);
void RegisterSharing(const std::shared_ptr<IBackend>& backend);
/// The program, if it was started as the other process of RegisterSharing.
[[nodiscard]] bool ServeAsReceiver();
void RegisterProfile(const std::shared_ptr<IBackend>& backend);

/// "256MiB".
[[nodiscard]] std::string NameSize(std::size_t bytes);

}  // namespace drv_gpu_lib::benchmarks
