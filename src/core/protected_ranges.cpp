#include "src/core/protected_ranges.hpp"

#include "DrvGPU/detail/system/process.hpp"
#include "src/core/address_ranges.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct Protected {
    MemoryType type;
    bool is_handle;
};

/// Process-wide, because two backends on one device share its addresses.
RangesOf<Protected>& GetProtectedRanges() {
    static auto* const ranges = new RangesOf<Protected>;
    return *ranges;
}

class Protection {
public:
    Protection(const Allocation& allocation, MemoryType type)
        : owner_(allocation.owner), begin_(allocation.block.pointer) {
        GetProtectedRanges().Add(begin_, allocation.IsOpaque() ? 1 : allocation.size,
                                 {type, allocation.IsOpaque()});
    }
    Protection(const Protection&) = delete;
    Protection& operator=(const Protection&) = delete;
    ~Protection() {
        if (!IsProcessHalted()) GetProtectedRanges().Remove(begin_);
    }

private:
    std::shared_ptr<void> owner_;
    const void* begin_;
};

}  // namespace

void ProtectFromRawFree(Allocation& allocation, MemoryType type) {
    allocation.owner = std::make_shared<Protection>(allocation, type);
}

std::optional<MemoryType> FindProtected(const void* pointer) {
    const auto range = GetProtectedRanges().Find(pointer);
    return range ? std::optional(range->value.type) : std::nullopt;
}

bool IsProtectedHandle(const void* pointer) {
    const auto range = GetProtectedRanges().Find(pointer);
    return range && range->value.is_handle;
}

}  // namespace drv_gpu_lib::detail
