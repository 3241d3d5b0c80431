#pragma once

#include <cstddef>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib::detail {

/// Host memory for a table that grows in a time that does not depend on its size: a large one has
/// its pages moved, not copied, and new pages are supplied when they are first written.
class GrowingTable {
public:
    GrowingTable() = default;
    GrowingTable(const GrowingTable&) = delete;
    GrowingTable& operator=(const GrowingTable&) = delete;
    DRVGPU_API ~GrowingTable();

    /// Gives the table's new address, aligned to a cache line. Throws std::bad_alloc, and has then
    /// changed nothing.
    [[nodiscard]] DRVGPU_API void* Grow(std::size_t bytes);

private:
    void* data_ = nullptr;
    std::size_t bytes_ = 0;
};

}  // namespace drv_gpu_lib::detail
