#include "src/core/suspended_ranges.hpp"

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/core/address_ranges.hpp"
#include "src/core/pool_gate.hpp"

namespace drv_gpu_lib::detail {
namespace {

AddressRanges& GetSuspendedRanges() {
    static auto* const ranges = new AddressRanges;
    return *ranges;
}

}  // namespace

std::atomic<std::size_t> suspended_ranges{0};

std::shared_ptr<void> MarkSuspended(const void* begin, std::size_t bytes) {
    GetSuspendedRanges().Add(begin, bytes, MemoryType::Device);
    ++suspended_ranges;
    return {const_cast<void*>(begin), [](void* dying) {
                if (!IsProcessHalted()) GetSuspendedRanges().Remove(dying);
                --suspended_ranges;
            }};
}

bool IsMarkedSuspended(const void* pointer) {
    return suspended_ranges.load(std::memory_order_relaxed) != 0 &&
           GetSuspendedRanges().Find(pointer).has_value();
}

void RequirePresent(const void* pointer) {
    if (IsMarkedSuspended(pointer)) PoolPass().Enter(pointer);
}

void ThrowSuspended() {
    throw InvalidArgument("the MemoryPool is suspended: call Resume first");
}

}  // namespace drv_gpu_lib::detail
