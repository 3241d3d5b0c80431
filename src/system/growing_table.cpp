#include "DrvGPU/detail/system/growing_table.hpp"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// From this size a table is a mapping. It asks for no huge pages: supplying one takes longer than
/// the driver's slowest call. A heap of 200,000 blocks would be a quarter faster with them.
constexpr std::size_t kLeastMapped = 32 * kKiB;
constexpr std::align_val_t kTableAlignment{64};

void* MapTable(std::size_t bytes) {
    void* const mapped =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    return mapped;
}

void FreeTable(void* data, std::size_t bytes) noexcept {
    if (bytes < kLeastMapped) {
        ::operator delete(data, kTableAlignment);
    } else {
        munmap(data, bytes);
    }
}

}  // namespace

GrowingTable::~GrowingTable() {
    FreeTable(data_, bytes_);
}

void* GrowingTable::Grow(std::size_t bytes) {
    if (bytes <= bytes_) return data_;
    // Sanitizers know of a range only if it came from mmap, so mremap is not left to choose one.
    void* const larger =
        bytes < kLeastMapped ? ::operator new(bytes, kTableAlignment) : MapTable(bytes);
    if (bytes_ < kLeastMapped) {
        if (data_ != nullptr) std::memcpy(larger, data_, bytes_);
        FreeTable(data_, bytes_);
    } else if (mremap(data_, bytes_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, larger) == MAP_FAILED) {
        FreeTable(larger, bytes);
        throw std::bad_alloc();
    }
    data_ = larger;
    bytes_ = bytes;
    return data_;
}

}  // namespace drv_gpu_lib::detail
