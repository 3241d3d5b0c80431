#include <algorithm>
#include <vector>

#include "benchmarks/copy_rig.hpp"
#include "tools/workloads/kernels.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

using tools::CopyDirection;

/// `seconds` holds ours, and then the vendor's if there is one.
Result WithDriver(std::size_t bytes, const std::vector<double>& seconds) {
    Result result = WithRate(bytes, seconds.at(0));
    if (seconds.size() > 1) result.AddPeer("driver", WithRate(bytes, seconds[1]));
    return result;
}

Result TimeHost(CopyRig& rig, bool pinned, CopyDirection direction, std::size_t size) {
    IMemoryBuffer& device = rig.GetDevice();
    const auto arena = [&](bool ours) { return pinned ? rig.GetPinned(ours) : rig.GetPageable(); };
    const tools::HostCopy vendor = [&](std::byte* host, std::size_t bytes) {
        if (direction == CopyDirection::Upload) {
            rig.GetVendor()->Upload(device.Data(), 0, host, bytes, /*wait=*/true);
        } else {
            rig.GetVendor()->Download(host, device.Data(), bytes);
        }
    };
    std::vector<tools::HostContender> contenders = {
        {tools::GetOwnCopy(device, direction), arena(true)}};
    if (rig.GetVendor() != nullptr) contenders.push_back({vendor, arena(false)});
    return WithDriver(size,
                      tools::TimeHostCopies(device, direction, size, kDuration / 2, contenders));
}

Result TimeOnDevice(CopyRig& rig, std::size_t size) {
    IMemoryBuffer& dst = rig.GetDevice(0);
    IMemoryBuffer& src = rig.GetDevice(1);
    std::vector<std::function<void()>> copies = {[&] { Copy(dst, src, size); }};
    if (rig.GetVendor() != nullptr) {
        copies.emplace_back([&] { rig.GetVendor()->CopyOnDevice(dst.Data(), src.Data(), size); });
    }
    return WithDriver(
        size, tools::TimeDeviceCopies(dst, src, rig.GetPageable(), size, kDuration / 2, copies));
}

/// Ours from pageable memory, by turns with the driver's from pinned memory.
Result TimeNearLink(CopyRig& rig, std::size_t size) {
    IMemoryBuffer& device = rig.GetDevice();
    const tools::HostCopy pinned = [&](std::byte* host, std::size_t bytes) {
        rig.GetVendor()->Upload(device.Data(), 0, host, bytes, /*wait=*/true);
    };
    const std::vector<double> seconds = tools::TimeHostCopies(
        device, CopyDirection::Upload, size, 2 * kDuration,
        {{tools::GetOwnCopy(device, CopyDirection::Upload), rig.GetPageable()},
         {pinned, rig.GetPinned(false)}});
    Result result = WithRate(size, seconds[0]);
    result.AddPeer("driver-from-pinned", WithRate(size, seconds[1]));
    return result;
}

/// Pinned data goes up, has every bit flipped, and comes down.
Result TimeRoundTrip(CopyRig& rig, bool pipelined) {
    const auto kernels = tools::Kernels::Compile(rig.GetBackend(), R"(
        KERNEL void flip(GLOBAL u64* data, u64 count) {
            if (GLOBAL_ID < count) data[GLOBAL_ID] = ~data[GLOBAL_ID];
        })");
    const auto flip = [&](IMemoryBuffer& buffer, std::size_t words, void* stream) {
        kernels->Run("flip", {words, stream, 256}, {buffer, words});
    };
    const std::size_t bytes = rig.GetLargest();
    MemoryManager memory(&rig.GetBackend());
    std::byte* const input = rig.GetPinned(true).data;
    const auto output = memory.AllocateBuffer(bytes, MemoryType::Shared);
    tools::WritePattern(input, bytes, 5);
    PipelineOptions options;
    options.record_bytes = sizeof(std::uint64_t);
    const double seconds = tools::TimeSteps(kDuration, [&] {
        if (pipelined) {
            const auto kernel = [&](const PipelineChunk& chunk) {
                flip(chunk.input, chunk.records, chunk.stream.GetNative());
            };
            RunPipeline(memory, *output, input, bytes, kernel, options);
            return;
        }
        Copy(rig.GetDevice(), input, bytes);
        flip(rig.GetDevice(), bytes / sizeof(std::uint64_t), nullptr);
        Copy(*output, rig.GetDevice(), bytes);
    });
    auto* const words = output->Data<std::uint64_t>();
    std::transform(words, words + (bytes / sizeof *words), words, std::bit_not<>());
    tools::CheckPattern(output->Data<std::byte>(), bytes, 5);
    return WithRate(bytes, seconds);
}

/// The ceiling of the round trip: an upload and a download at once, with no kernel and no order.
Result TimeBothWays(CopyRig& rig) {
    const std::size_t bytes = rig.GetLargest() / 2;
    const Stream up(rig.GetBackend());
    const Stream down(rig.GetBackend());
    std::byte* const pinned = rig.GetPinned(true).data;
    tools::WritePattern(pinned, bytes, 7);
    Copy(rig.GetDevice(1), pinned, bytes);
    const DevicePointer dst{rig.GetBackend(), rig.GetDevice(0).Data()};
    const DevicePointer src{rig.GetBackend(), rig.GetDevice(1).Data()};
    const double seconds = tools::TimeSteps(kDuration, [&] {
        const Event uploaded = CopyAsync(dst, pinned, bytes, up);
        CopyAsync(pinned + bytes, src, bytes, down).Wait();
        uploaded.Wait();
    });
    tools::CheckPattern(pinned + bytes, bytes, 7);
    return WithRate(bytes, seconds);
}

/// With `cold`, the first allocation of a new manager; else an allocation and its free.
Result TimePinning(CopyRig& rig, std::size_t bytes, bool cold, bool ours) {
    auto memory = std::make_unique<MemoryManager>(&rig.GetBackend());
    const auto allocate = [&]() -> std::shared_ptr<std::byte> {
        if (!ours) return rig.GetVendor()->AllocatePinned(bytes);
        const auto buffer = memory->AllocateBuffer(bytes, MemoryType::Shared);
        return {buffer, buffer->Data<std::byte>()};
    };
    const auto time_first = [&] {
        memory = std::make_unique<MemoryManager>(&rig.GetBackend());
        std::shared_ptr<std::byte> held;
        return tools::TimeOnce([&] { held = allocate(); });
    };
    const double seconds =
        cold ? tools::MedianOf(3, time_first) : tools::TimeSteps(kDuration, allocate);
    const std::shared_ptr<std::byte> block = allocate();
    tools::WritePattern(block.get(), bytes, 9);
    Copy(rig.GetDevice(), block.get(), bytes);
    Copy(rig.GetPageable().data, rig.GetDevice(), bytes);
    tools::CheckPattern(rig.GetPageable().data, bytes, 9);
    return {seconds};
}

}  // namespace

void RegisterTransfer(const std::shared_ptr<CopyRig>& rig) {
    const std::shared_ptr<IBackend>& backend = rig->Share();
    for (std::size_t bytes = 4; bytes <= rig->GetLargest(); bytes *= bytes < 16 * kKiB ? 16 : 4) {
        const std::string row = "/" + NameSize(bytes) + "/DrvGPU";
        for (const bool pinned : {false, true}) {
            const std::string kind = pinned ? "copy/pinned" : "copy/pageable";
            Register(backend, kind + "/up" += row,
                     [=] { return TimeHost(*rig, pinned, CopyDirection::Upload, bytes); });
            Register(backend, kind + "/down" += row,
                     [=] { return TimeHost(*rig, pinned, CopyDirection::Download, bytes); });
        }
        Register(backend, "copy/device/across" + row, [=] { return TimeOnDevice(*rig, bytes); });
    }
    // `time(ours)` is measured for us, and right after for the vendor.
    const auto add_both = [&](const std::string& name, const auto& time) {
        Register(backend, name + "/DrvGPU", [=] { return time(true); });
        if (rig->GetVendor() != nullptr)
            Register(backend, name + "/driver", [=] { return time(false); });
    };
    for (const std::size_t bytes : {rig->GetLargest() / 4, rig->GetLargest()}) {
        if (rig->GetVendor() == nullptr) break;
        Register(backend, "near-link/" + NameSize(bytes) + "/DrvGPU",
                 [=] { return TimeNearLink(*rig, bytes); });
    }
    add_both("pinning/warm/1MiB", [=](bool ours) { return TimePinning(*rig, kMiB, false, ours); });
    add_both("pinning/cold/" + NameSize(rig->GetLargest()),
             [=](bool ours) { return TimePinning(*rig, rig->GetLargest(), true, ours); });
    if (backend->GetType() == BackendType::CPU) return;
    Register(backend, "both-ways/DrvGPU", [=] { return TimeBothWays(*rig); });
    Register(backend, "round-trip/DrvGPU", [=] { return TimeRoundTrip(*rig, true); });
    Register(backend, "round-trip/in-sequence", [=] { return TimeRoundTrip(*rig, false); });
}

}  // namespace drv_gpu_lib::benchmarks
