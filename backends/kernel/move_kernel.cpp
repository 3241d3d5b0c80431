#include "backends/kernel/move_kernel.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {
namespace {

#include "backends/kernel/move_texts.inc"

}  // namespace

const char* GetMoveKernelSource() noexcept {
    return kMoveSource;
}

const char* GetMoveKernelPtx() noexcept {
    return kMovePtx;
}

MoveShape MakeMoveShape(const MoveLaunch& launch) noexcept {
    // A lane for each wide word, and eight at least for a piece that may go byte by byte.
    const Extent extent = launch.extent;
    const std::size_t lanes =
        std::clamp(extent.width / 16, std::min<std::size_t>(extent.width, 8), kMoveGroupSize);
    return {launch.dst.offset,
            launch.src.offset,
            launch.table.offset,
            extent.height * extent.depth,
            launch.table.base == nullptr ? extent.width : 0,
            extent.height,
            launch.dst_pitch.row,
            launch.dst_pitch.slice,
            launch.src_pitch.row,
            launch.src_pitch.slice,
            FloorLog2(lanes)};
}

KernelGrid ChooseGrid(const MoveShape& shape, const DeviceInfo& device,
                      std::size_t group_size) noexcept {
    // Enough to fill the device; beyond that each thread takes several pieces.
    constexpr std::size_t kThreadsPerUnit = 2048;
    const std::size_t threads =
        AlignUp(std::min<std::size_t>(shape.count << shape.lane_bits,
                                      std::max(device.compute_units, 1U) * kThreadsPerUnit),
                kMoveGroupSize);
    return {static_cast<unsigned>(threads / group_size), static_cast<unsigned>(group_size)};
}

void* LoadedKernels::Find(int device, const std::function<void*()>& load) {
    std::unique_lock lock(mutex_);
    Entry& entry = entries_[device];
    lock.unlock();
    const HeldReports reports;
    // Without the kernel the driver's own copies serve, and they report a lost device.
    std::call_once(entry.loaded, [&] { Succeeds([&] { entry.kernel = load(); }); });
    return entry.kernel;
}

const char* LoadedKernels::Keep(std::string code) {
    const std::lock_guard lock(mutex_);
    return codes_.emplace_back(std::move(code)).c_str();
}

}  // namespace drv_gpu_lib::detail
