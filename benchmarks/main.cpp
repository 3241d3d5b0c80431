#include <benchmark/benchmark.h>

#include <algorithm>
#include <iostream>

#include "DrvGPU/interop/device_guard.hpp"
#include "benchmarks/contenders.hpp"
#include "benchmarks/copy_rig.hpp"
#include "benchmarks/harness.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

bool any_failed = false;

void RegisterAll() {
    for (const BackendType type :
         {BackendType::CUDA, BackendType::ROCm, BackendType::OPENCL, BackendType::CPU}) {
        if (ProbeBackend(type).devices.empty()) continue;
        const std::shared_ptr<IBackend> backend = CreateBackend(type);
        benchmark::AddCustomContext(ToString(type), backend->GetDeviceInfo().name);
        const Contenders contenders = ListContenders(*backend);
        RegisterAllocation(backend, contenders);
        RegisterReplay(backend, contenders);
        RegisterDiagnostics(backend, contenders);
        RegisterManyStreams(backend, contenders);
        RegisterManyHoles(backend, contenders);
        RegisterPlacement(backend);
        const auto rig = std::make_shared<CopyRig>(backend);
        RegisterTransfer(rig);
        RegisterScatter(rig);
        RegisterSporadic(rig);
        RegisterFrames(rig);
        RegisterFiles(rig);
#ifdef DRVGPU_CUDA_PEERS
        if (type == BackendType::CUDA) {
            RegisterGraphs(backend);
            RegisterPages(backend);
            RegisterSharing(backend);
        }
#endif
        RegisterProfile(backend);
    }
    benchmark::AddCustomContext("copy_threads", std::to_string(GetTransferOptions().threads));
}

}  // namespace

void Register(const std::shared_ptr<IBackend>& backend, const std::string& name,
              std::function<Result()> run) {
    const auto body = [backend, run = std::move(run)](benchmark::State& state) {
        while (state.KeepRunning()) {
            try {
                // The peers call the vendor's runtime, which acts on the current device.
                const DeviceGuard current(*backend);
                const Result result = run();
                state.SetIterationTime(result.seconds);
                for (const auto& [key, value] : result.counters) state.counters[key] = value;
            } catch (const std::exception& error) {
                any_failed = true;
                state.SkipWithError(error.what());
            }
        }
    };
    benchmark::RegisterBenchmark((ToString(backend->GetType()) + ("/" + name)).c_str(), body)
        ->Iterations(1)
        ->UseManualTime();
}

std::string NameSize(std::size_t bytes) {
    std::string name = FormatBytes(bytes);
    name.erase(std::remove(name.begin(), name.end(), ' '), name.end());
    return name;
}

}  // namespace drv_gpu_lib::benchmarks

int main(int argc, char** argv) {
    benchmark::Initialize(&argc, argv);
    if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
    try {
#ifdef DRVGPU_CUDA_PEERS
        if (drv_gpu_lib::benchmarks::ServeAsReceiver()) return 0;
#endif
        drv_gpu_lib::benchmarks::RegisterAll();
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
    benchmark::RunSpecifiedBenchmarks();
    benchmark::ClearRegisteredBenchmarks();
    benchmark::Shutdown();
    return drv_gpu_lib::benchmarks::any_failed ? 1 : 0;
}
