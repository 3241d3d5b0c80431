#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/process.hpp"
#include "src/core/address_ranges.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Process-wide, because two backends on one device share its addresses.
AddressRanges& GetProtectedRanges() {
    static auto* const ranges = new AddressRanges;
    return *ranges;
}

class Protection {
public:
    explicit Protection(const Allocation& allocation)
        : owner_(allocation.owner), begin_(allocation.block.pointer) {
        GetProtectedRanges().Add(begin_, allocation.IsOpaque() ? 1 : allocation.size);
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

void ProtectFromRawFree(Allocation& allocation) {
    allocation.owner = std::make_shared<Protection>(allocation);
}

bool IsProtected(const void* pointer) {
    return GetProtectedRanges().Find(pointer).has_value();
}

}  // namespace drv_gpu_lib::detail
