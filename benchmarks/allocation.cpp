// The cost of an allocation and its free, through each door and for each peer.

#include <array>

#include "benchmarks/contenders.hpp"
#include "benchmarks/harness.hpp"
#include "benchmarks/peers.hpp"
#include "tools/workloads/allocation_workloads.hpp"
#include "tools/workloads/kernels.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

using BackendPtr = std::shared_ptr<IBackend>;

constexpr std::array<std::size_t, 4> kPairSizes = {256, kMiB, 64 * kMiB, kGiB};

void RegisterPairs(const BackendPtr& backend, const Contenders& contenders) {
    for (const std::size_t bytes : kPairSizes) {
        if (bytes > backend->GetDeviceInfo().total_memory / 16) continue;
        contenders.ForEach([&](const auto& one) {
            Register(backend, "pair/" + NameSize(bytes) + "/" + one.name, [=] {
                return Result{tools::TimePair(*one.make(), one.streams, bytes, kDuration)};
            });
        });
    }
}

void RegisterChurn(const BackendPtr& backend, const Contenders& contenders) {
    const bool carved = backend->IsDivisible(MemoryType::Device);
    for (const std::size_t live : {1'000U, 20'000U, 200'000U}) {
        // Blocks average 128 KiB.
        if (live * 160 * kKiB > backend->GetDeviceInfo().total_memory) continue;
        contenders.ForEach([&](const auto& one) {
            if (live > 1'000 && (one.role == Role::Unpooled || !carved)) return;
            // The largest heap only shows how our own cost grows.
            if (live > 20'000 && one.role != Role::RawDoor && one.role != Role::EarlierVersion)
                return;
            Register(backend, "churn/" + std::to_string(live) + "/" + one.name, [=] {
                return Result{tools::TimeChurn(*one.make(), one.streams, live, kDuration)};
            });
        });
    }
}

void RegisterThreads(const BackendPtr& backend, const Contenders& contenders) {
    contenders.ForEach([&](const auto& one) {
        Register(backend, "threads/8/" + one.name, [=] {
            return Result{tools::TimeThreads(*one.make(), one.streams, 8, 2 * kDuration)};
        });
    });
}

void RegisterHandOver(const BackendPtr& backend, const Contenders& contenders) {
    contenders.ForEachRaw([&](const auto& one) {
        if (one.role == Role::Peer || one.role == Role::Unpooled) return;
        Register(backend, "producer-consumer/" + one.name,
                 [=] { return Result{tools::TimeHandOver(*one.make(), one.streams, kDuration)}; });
    });
}

/// Allocates 1 MiB, launches a kernel of some 50 microseconds on it, and drops it.
Result TimeKernelLoop(IBackend& backend) {
    constexpr std::uint32_t kRounds = 1000;
    const auto kernels = tools::Kernels::Compile(backend, R"(
        KERNEL void spin(GLOBAL u32* scratch, GLOBAL u32* rounds, u32 spins) {
            u32 noise = spins;
            for (u32 i = 0; i < spins; ++i) noise = (noise ^ (noise >> 7)) * 31 + i;
            *scratch = noise;
            *rounds += 1;
        })");
    const Stream stream(backend);
    GPUBuffer counter(&backend, sizeof(std::uint32_t));
    std::uint32_t spins = 1000;
    const auto loop = [&](MemoryManager& memory, StreamRef named) {
        Fill(counter, sizeof(std::uint32_t), 0U);
        for (std::uint32_t round = 0; round < kRounds; ++round) {
            const auto scratch = memory.AllocateBuffer(kMiB, named);
            kernels->Run("spin", {1, stream.GetNative(), 1},
                         {tools::KernelArgument::Memory(scratch->Data()), counter, spins});
        }
        stream.Synchronize();
        std::uint32_t rounds = 0;
        Copy(&rounds, counter, sizeof rounds);
        if (rounds != kRounds) throw DeviceError("a kernel of the loop has not run");
    };
    MemoryManager on_stream(&backend);
    MemoryManager on_none(&backend);
    for (int i = 0; i < 3; ++i) {
        spins = static_cast<std::uint32_t>(spins * 50e-6 * kRounds /
                                           tools::TimeOnce([&] { loop(on_stream, stream); }));
    }
    const std::vector<double> seconds = tools::TimeInTurns(
        5 * kDuration, {[&] { loop(on_none, {}); }, [&] { loop(on_stream, stream); }});
    Result result{seconds[0] / kRounds};
    result.AddPeer("DrvGPU", {seconds[1] / kRounds});
    return result;
}

#ifdef DRVGPU_HAS_OPENCL
/// An OpenCL buffer gets its memory at its first use, so that is a part of the cost.
Result TimeFirstUse(IBackend& backend, tools::Allocator& allocator, std::size_t bytes) {
    const Stream stream = Stream::Borrow(backend, backend.GetNativeQueue());
    std::uint32_t value = 0;
    const auto use = [&](void* buffer) {
        ++value;
        FillAsync(DevicePointer{backend, buffer}, sizeof value, value, stream).Wait();
    };
    const double seconds = tools::TimeSteps(kDuration, [&] {
        void* const buffer = allocator.Allocate(bytes, stream);
        use(buffer);
        allocator.Free(buffer, bytes, stream);
    });
    void* const buffer = allocator.Allocate(bytes, stream);
    use(buffer);
    std::uint32_t stored = 0;
    backend.MemcpyDeviceToHost(&stored, buffer, sizeof stored);
    allocator.Free(buffer, bytes, stream);
    if (stored != value) throw DeviceError("the buffer does not hold what was written to it");
    return {seconds};
}

void RegisterFirstUse(const BackendPtr& backend) {
    for (const std::size_t bytes : kPairSizes) {
        if (bytes == kGiB) continue;
        const std::string name = "first-use/" + NameSize(bytes);
        Register(backend, name + "/DrvGPU-no-stream", [=] {
            tools::NoStreamAllocator pool(*backend);
            return TimeFirstUse(*backend, pool, bytes);
        });
        Register(backend, name + "/DrvGPU", [=] {
            tools::PoolAllocator pool(*backend);
            return TimeFirstUse(*backend, pool, bytes);
        });
        Register(backend, name + "/clCreateBuffer",
                 [=] { return TimeFirstUse(*backend, *MakeClCreateBuffer(*backend), bytes); });
    }
}
#endif

}  // namespace

void RegisterAllocation(const BackendPtr& backend, const Contenders& contenders) {
    RegisterPairs(backend, contenders);
    RegisterChurn(backend, contenders);
    RegisterThreads(backend, contenders);
    RegisterHandOver(backend, contenders);
    if (backend->GetDeviceInfo().is_gpu) {
        Register(backend, "kernel-loop/1MiB/DrvGPU-no-stream",
                 [=] { return TimeKernelLoop(*backend); });
    }
#ifdef DRVGPU_HAS_OPENCL
    if (backend->GetType() == BackendType::OPENCL) RegisterFirstUse(backend);
#endif
}

}  // namespace drv_gpu_lib::benchmarks
