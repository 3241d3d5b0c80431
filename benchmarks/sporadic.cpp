// Copies of pageable memory that come one at a time, to a thread that has been asleep.

#include <cstring>

#include "benchmarks/copy_rig.hpp"
#include "benchmarks/paced.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// Gives memory of the arena that no recent copy has used.
std::byte* TakeCold(const tools::HostArena& arena, std::size_t bytes) {
    static std::size_t offset = 0;
    const std::size_t start = offset + bytes <= arena.size ? offset : 0;
    offset = start + bytes;
    return arena.data + start;
}

/// The timed copies cannot be checked without warming what they use, so one more of each is.
Result TimeColdCopies(CopyRig& rig, tools::CopyDirection direction, std::size_t bytes,
                      std::size_t rounds,
                      const std::vector<std::pair<std::string, tools::HostCopy>>& copies) {
    const tools::HostArena arena = rig.GetPageable();
    std::vector<PacedStep> steps;
    std::vector<tools::HostContender> contenders;
    for (const auto& [name, copy] : copies) {
        steps.push_back({name, [&, run = copy] { run(TakeCold(arena, bytes), bytes); }});
        contenders.push_back({copy, arena});
    }
    Result result = TimePaced(rounds, steps);
    tools::CheckHostCopies(rig.GetDevice(), direction, bytes, contenders);
    return result;
}

Result TimeSporadic(CopyRig& rig, tools::CopyDirection direction, std::size_t size) {
    VendorCopies& vendor = *rig.GetVendor();
    void* const device = rig.GetDevice().Data();
    const bool upload = direction == tools::CopyDirection::Upload;
    std::vector<std::pair<std::string, tools::HostCopy>> copies = {
        {"DrvGPU", tools::GetOwnCopy(rig.GetDevice(), direction)},
        {"driver", [&](std::byte* host, std::size_t bytes) {
             upload ? vendor.UploadPlainly(device, host, bytes)
                    : vendor.DownloadPlainly(host, device, bytes);
         }}};
    if (upload) {
        copies.emplace_back("driver-and-wait", [&](std::byte* host, std::size_t bytes) {
            vendor.Upload(device, 0, host, bytes, /*wait=*/true);
        });
    }
    return TimeColdCopies(rig, direction, size, 100, copies);
}

/// What a real-time program does by hand: memcpy to pinned memory, and a copy from there.
Result TimeBesideMemcpy(CopyRig& rig) {
    std::byte* const pinned = rig.GetPinned(false).data;
    const tools::HostCopy by_hand = [&](std::byte* host, std::size_t bytes) {
        std::memcpy(pinned, host, bytes);
        rig.GetVendor()->Upload(rig.GetDevice().Data(), 0, pinned, bytes, /*wait=*/true);
    };
    const auto direction = tools::CopyDirection::Upload;
    return TimeColdCopies(
        rig, direction, kMiB, 200,
        {{"DrvGPU", tools::GetOwnCopy(rig.GetDevice(), direction)}, {"by-hand", by_hand}});
}

}  // namespace

void RegisterSporadic(const std::shared_ptr<CopyRig>& rig) {
    if (rig->GetVendor() == nullptr) return;
    for (std::size_t bytes = 4 * kKiB; bytes <= 16 * kMiB; bytes *= 4) {
        const std::string row = NameSize(bytes) + "/DrvGPU";
        Register(rig->Share(), "sporadic/up/" + row,
                 [=] { return TimeSporadic(*rig, tools::CopyDirection::Upload, bytes); });
        Register(rig->Share(), "sporadic/down/" + row,
                 [=] { return TimeSporadic(*rig, tools::CopyDirection::Download, bytes); });
    }
    Register(rig->Share(), "sporadic/beside-memcpy/1MiB/DrvGPU",
             [=] { return TimeBesideMemcpy(*rig); });
}

}  // namespace drv_gpu_lib::benchmarks
