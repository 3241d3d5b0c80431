#include "src/pool/type_pool.hpp"

#include <utility>

#include "src/core/shared_pages.hpp"
#include "src/pool/pool_group.hpp"

namespace drv_gpu_lib::detail {
namespace {

bool IsCarved(const IBackend& backend, MemoryType type, const TypePoolOptions& options) noexcept {
    return options.pooling && (type == MemoryType::Host || backend.IsDivisible(type));
}

IVirtualMemory* FindVirtualMemory(const TypePool::Owner& owner, MemoryType type,
                                  const TypePoolOptions& options) {
    auto* const ability = owner.home.device.GetBackend().Find<IVirtualMemory>();
    if (type != MemoryType::Device || ability == nullptr || ability->GetPageSize() == 0)
        return nullptr;
    // A MemoryPool needs pages in order to be suspended.
    const bool by_default = owner.tally != nullptr || ability->IsOpenToAllDevices();
    return options.use_virtual_memory.value_or(by_default) ? ability : nullptr;
}

bool TradesSlabs(const TypePool::Owner& owner, MemoryType type, const TypePoolOptions& options) {
    return type == MemoryType::Device && IsCarved(owner.home.device.GetBackend(), type, options) &&
           FindVirtualMemory(owner, type, options) == nullptr;
}

/// A driver allocation for one block. A graph may have a share of it.
class WholeBlock final : public Backing {
public:
    explicit WholeBlock(Chunk chunk) noexcept : chunk_(std::move(chunk)) {}
    [[nodiscard]] bool HasPages() const noexcept override { return false; }

private:
    Chunk chunk_;
};

}  // namespace

TypePool::TypePool(const Owner& owner, MemoryType type, const TypePoolOptions& options,
                   LaneTable& lanes, Budget& budget)
    : context_{owner.home,
               owner.group,
               owner.home.device,
               type,
               budget,
               reserved_,
               ceiling_,
               owner.tally != nullptr ? &owner.tally->by_type[IndexOf(type)] : nullptr,
               suspended_,
               owner.gate,
               kept_bytes_,
               uncovered_bytes_,
               options.max_pending,
               FindVirtualMemory(owner, type, options),
               TradesSlabs(owner, type, options),
               options.pinned_in_children},
      carved_(context_, lanes),
      cache_(context_),
      graphs_(context_),
      own_(context_),
      pooling_(options.pooling),
      carves_(IsCarved(owner.home.device.GetBackend(), type, options)) {}

Block TypePool::AllocateOwn(const TimelinePtr& stream, const PoolRequest& request,
                            const std::optional<CapturePoint>& capture) {
    const bool shareable = (request.flags & MemoryFlags::Shareable) != 0;
    if (capture && !shareable && context_.IsStreamOrdered() && Carves(request.flags)) {
        // It may allocate nowhere else, and only the fence frees the memory of its earlier graphs.
        if (stream->KeepsFrees() && FenceBeforeGrowth(*stream, request.size))
            context_.group.Release(context_.type, 0);
        const CapturingStream user{*stream, *capture};
        own_.TakeBackUnnamed(*stream, capture->capture);
        const std::size_t before = reserved_.Get();
        OwnBlocks::Source source = graphs_.Allocate(user, request);
        own_misses_ += reserved_.Get() > before ? 1 : 0;
        source.stream = stream;
        own_.Add(source, request);
        return {source.pointer};
    }

    if (!capture && FenceBeforeGrowth(*stream, request.size))
        context_.group.Release(context_.type, 0);
    if (shareable && !capture && own_.CountFreed() > kMostPendingShares) {
        Reclaim(Patience::ForDevice);
        context_.group.Release(context_.type, 1);
    }
    const std::size_t bytes =
        shareable ? MeasureShareable(context_.GetBackend(), request.size) : request.size;
    const unsigned flags =
        request.flags & (kDriverFlags | MemoryFlags::Dedicated | MemoryFlags::Shareable);
    Chunk chunk{context_.Claim(bytes),
                context_.AllocateFromDriver(bytes, flags, request.alignment)};
    chunk.charge.Confirm();
    const Block block = chunk.allocation.block;
    const auto backing = std::make_shared<WholeBlock>(std::move(chunk));
    if (capture) context_.home.keep_for_graph(*stream, backing);
    own_.Add(
        {block.pointer, backing, stream, capture ? std::optional(capture->capture) : std::nullopt},
        request);
    ++own_misses_;
    return block;
}

GrowablePages& TypePool::AllocateGrowable(const TimelinePtr& stream, const PoolRequest& request,
                                          std::size_t max_bytes) {
    auto* const memory = context_.GetBackend().Find<IVirtualMemory>();
    if (memory == nullptr || memory->GetPageSize() == 0) {
        throw Unsupported(context_.GetBackend().Describe() +
                          " has no virtual memory, so a buffer cannot grow in place");
    }
    if (FenceBeforeGrowth(*stream, 0)) context_.group.Release(context_.type, 0);
    auto pages = std::make_shared<GrowablePages>(context_, *memory, max_bytes);
    own_.Add({pages->GetPointer(), pages, stream, std::nullopt}, request);
    ++own_misses_;
    return *pages;
}

FreeResult TypePool::Free(const void* pointer, const FreeOrder& order, const Lane* tried) {
    Lane* const lane =
        carves_ ? GetLanes().FindOwner(reinterpret_cast<std::uintptr_t>(pointer)) : nullptr;
    FreeResult result =
        lane != nullptr && lane != tried ? lane->Free(pointer, order) : FreeResult::Unknown;
    if (result == FreeResult::Unknown) result = cache_.Free(pointer, order);
    return result == FreeResult::Unknown ? own_.Free(pointer, order) : result;
}

UnfencedBytes TypePool::MeasureUnfenced() {
    UnfencedBytes bytes;
    if (!context_.device.GetWholeDevice()->IsTransient()) return bytes;
    cache_.MeasureUnfenced(bytes);
    own_.MeasureUnfenced(bytes);
    GetLanes().ForEach([&](Lane& lane) { lane.MeasureUnfenced(bytes); });
    return bytes;
}

/// A program that names no stream would have waited in each cudaFree, so it waits here. But if it
/// has only just done so, the pool grows instead, while that costs little memory. A program that
/// names its stream waits only for a backlog. A stream that keeps its frees does not wait for what
/// its like keep, until a 16th of the budget is of no use to any of them.
bool TypePool::FenceBeforeGrowth(const Timeline& stream, std::size_t bytes) {
    const UnfencedBytes waiting = MeasureUnfenced();
    std::size_t unfenced = waiting.all;
    if (stream.KeepsFrees() || bytes == 0 || waiting.kept < bytes) unfenced -= waiting.kept;
    if (stream.KeepsFrees() && waiting.abandoned <= context_.budget.GetLimit() / 16)
        unfenced -= waiting.abandoned;
    const std::size_t most = context_.GetMaxUnfenced();
    const std::size_t reserved = reserved_.Get();
    const bool cheap = pooling_ && bytes <= most / 32 &&
                       (reserved + bytes <= most || unfenced <= std::min(most, reserved / 64));
    const bool due =
        stream.IsWholeDevice() ? !cheap || !context_.device.HasJustFenced() : unfenced > most;
    if (unfenced == 0 || !due) return false;
    context_.device.FenceDevice();
    return true;
}

void TypePool::Reclaim(Patience patience) {
    carved_.Gather();
    if (patience == Patience::None) return;
    FenceSet fences;
    CollectFences(fences, /*live_too=*/false);
    patience == Patience::ForDevice ? context_.device.Await(fences) : fences.Wait();
    carved_.Gather();
}

std::size_t TypePool::Release(std::size_t wanted) {
    if (wanted != 0) ceiling_.Reset();
    std::size_t released = own_.Release(/*thorough=*/wanted != 0);
    released += graphs_.Release();
    released += cache_.Release(wanted - std::min(wanted, released));
    return released + (released < wanted ? carved_.Release(wanted - released) : 0);
}

std::vector<Chunk*> TypePool::ListChunks() {
    std::vector<Chunk*> chunks;
    ForEachChunk([&](Chunk& chunk) { chunks.push_back(&chunk); });
    return chunks;
}

IdleMemory TypePool::MeasureIdle(bool largest_too) {
    IdleMemory idle;
    if (suspended_) return idle;
    carved_.MeasureIdle(idle, largest_too);
    cache_.MeasureIdle(idle);
    graphs_.MeasureIdle(idle);
    own_.MeasureIdle(idle);
    return idle;
}

/// Gives idle memory back, so that `bytes` more stay under the ceiling if they can.
void TypePool::TradeFor(Lane& lane, std::size_t bytes) {
    const std::size_t excess = ceiling_.GetExcess(reserved_.Get(), bytes);
    if (excess == 0) return;
    // An idle stream says so at once, whereas an event recorded now would take a moment to pass.
    // A handle with no id may stand for several streams, and has an event for each free.
    Timeline& stream = *lane.GetStream();
    if (stream.GetKind() != Timeline::Kind::Anonymous && !stream.IsWholeDevice())
        static_cast<void>(stream.IsIdle());
    std::size_t released = cache_.Release(excess);
    // Only the first free of a trade has to wait for the device, so it makes room for the next
    // slab too.
    if (released < excess) released += carved_.ReleaseEmptySlabs(lane, {bytes, 2 * bytes});
    ceiling_.NoteTrade(std::min(released, bytes));
}

}  // namespace drv_gpu_lib::detail
