#include "src/pool/type_pool.hpp"

namespace drv_gpu_lib::detail {
namespace {

bool IsCarved(const IBackend& backend, MemoryType type, const TypePoolOptions& options) noexcept {
    return options.pooling && (type == MemoryType::Host || backend.IsDivisible(type));
}

IVirtualMemory* FindVirtualMemory(IBackend& backend, MemoryType type,
                                  const TypePoolOptions& options) {
    if (type != MemoryType::Device || !options.use_virtual_memory) return nullptr;
    auto* const ability = backend.Find<IVirtualMemory>();
    return ability != nullptr && ability->GetPageSize() != 0 ? ability : nullptr;
}

bool TradesSlabs(IBackend& backend, MemoryType type, const TypePoolOptions& options) {
    return type == MemoryType::Device && IsCarved(backend, type, options) &&
           FindVirtualMemory(backend, type, options) == nullptr;
}

}  // namespace

TypePool::TypePool(DeviceContext& device, MemoryType type, const TypePoolOptions& options,
                   LaneTable& lanes, UsageLedger& ledger, Gauge& total_reserved)
    : budget_(options.limit, total_reserved),
      context_{device,
               type,
               budget_,
               ceiling_,
               ledger,
               kept_bytes_,
               uncovered_bytes_,
               options.max_pending,
               FindVirtualMemory(device.GetBackend(), type, options),
               TradesSlabs(device.GetBackend(), type, options)},
      carved_(context_, lanes),
      cache_(context_),
      pooling_(options.pooling),
      carves_(IsCarved(device.GetBackend(), type, options)) {}

/// Gives idle memory back, so that `bytes` more stay under the ceiling if they can.
void TypePool::TradeFor(Lane& lane, std::size_t bytes) {
    const std::size_t excess = ceiling_.GetExcess(budget_.GetReserved().Get(), bytes);
    if (excess == 0 || context_.MayBeCapturing()) return;
    // An idle stream says so at once, whereas an event recorded now would take a moment to pass.
    // A handle with no id may stand for several streams, and has an event for each free.
    Timeline& stream = *lane.GetStream();
    if (stream.GetKind() != Timeline::Kind::Anonymous) static_cast<void>(stream.IsIdle());
    std::size_t released = cache_.Release(excess);
    // Only the first free of a trade has to wait for the device, so it makes room for the next
    // slab too.
    if (released < excess) released += carved_.ReleaseEmptySlabs(lane, {bytes, 2 * bytes});
    ceiling_.NoteTrade(std::min(released, bytes));
}

}  // namespace drv_gpu_lib::detail
