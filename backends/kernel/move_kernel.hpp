#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/device_info.hpp"

// What the backends share of the kernel in move.cl.

namespace drv_gpu_lib::detail {

inline constexpr const char* kMoveKernelName = "drvgpu_move";
inline constexpr std::size_t kMoveGroupSize = 256;

[[nodiscard]] const char* GetMoveKernelSource() noexcept;
[[nodiscard]] const char* GetMoveKernelPtx() noexcept;

/// The kernel's last argument.
struct MoveShape {
    /// The offsets in its first three.
    std::uint64_t dst, src, table;
    /// The pieces or rows. A `width` of 0 says that they are in the table.
    std::uint64_t count, width, height;
    std::uint64_t dst_row, dst_slice, src_row, src_slice;
    /// Two to this power threads share each.
    std::uint64_t lane_bits;
};

[[nodiscard]] MoveShape MakeMoveShape(const MoveLaunch& launch) noexcept;

struct KernelGrid {
    unsigned groups;
    unsigned group_size;
};

/// `group_size` is a power of two.
[[nodiscard]] KernelGrid ChooseGrid(const MoveShape& shape, const DeviceInfo& device,
                                    std::size_t group_size) noexcept;

/// The kernel's work for a device that has none: calls `copy(to, from, bytes)` for each piece.
template <typename Copy>
void ForEachMove(const void* dst, const void* src, const void* table, const MoveShape& shape,
                 Copy copy) {
    const auto at = [](const void* base, std::uint64_t offset) {
        return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(base) + offset);
    };
    for (std::uint64_t i = 0; i < shape.count; ++i) {
        const std::uint64_t slice = i / shape.height;
        const std::uint64_t row = i % shape.height;
        const MovePiece piece =
            shape.width == 0
                ? static_cast<const MovePiece*>(at(table, shape.table))[i]
                : MovePiece{(slice * shape.dst_slice) + (row * shape.dst_row),
                            (slice * shape.src_slice) + (row * shape.src_row), shape.width};
        copy(at(dst, shape.dst + piece.dst), at(src, shape.src + piece.src), piece.bytes);
    }
}

/// The kernel as a driver has loaded it for each device. Thread-safe.
class LoadedKernels {
public:
    /// Calls `load` once for a device. Null if that threw.
    [[nodiscard]] void* Find(int device, const std::function<void*()>& load);
    /// For `load`: keeps a code object for as long as the kernels.
    [[nodiscard]] const char* Keep(std::string code);

private:
    struct Entry {
        std::once_flag loaded;
        void* kernel = nullptr;
    };

    std::mutex mutex_;
    std::map<int, Entry> entries_;
    std::list<std::string> codes_;
};

}  // namespace drv_gpu_lib::detail
