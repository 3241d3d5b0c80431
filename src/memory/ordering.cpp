#include "src/memory/ordering.hpp"
#include "DrvGPU/detail/system/spin_lock.hpp"
#include "src/core/protected_ranges.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace drv_gpu_lib::detail {
namespace {

/// The end whose backend does the work unless a Stream names one: best one with device memory.
Operand* ChooseLeader(Operand* const* ends, std::size_t count) {
    Operand* leader = nullptr;
    for (Operand* const* end = ends; end != ends + count; ++end) {
        const Endpoint& endpoint = (*end)->endpoint;
        if (endpoint.backend == nullptr) continue;
        if (!endpoint.region.OnHost()) return *end;
        if (leader == nullptr) leader = *end;
    }
    return leader;
}

bool IsRegistered(const Storage& host) {
    auto* const driver = host.GetBackend().Find<IPointerImport>();
    return driver != nullptr && host.GetSize() != 0 &&
           driver->ClassifyHostRange(host.GetBlock().pointer, host.GetSize()) == Space::Pinned;
}

/// If `other` names the bytes of a mapped Shared buffer by their handle, it gets their host address
/// instead, so that an overlap is seen.
void Unalias(const Operand& shared, Operand& other) {
    if (shared.storage == nullptr || !shared.endpoint.region.OnHost() ||
        other.endpoint.region.space != Space::Device) {
        return;
    }
    const Block& block = shared.storage->GetBlock();
    if (block.handle == nullptr) return;
    const RootedRegion start = Locate(shared.endpoint.backend, {Space::Device, block.handle, 0});
    const RootedRegion place = Locate(other.endpoint.backend, other.endpoint.region);
    if (place.root != start.root) return;
    other.endpoint.region = {Space::Pinned, block.pointer, place.begin - start.begin};
}

/// A copy on no stream would skip the order that its caller asked for.
void RefuseOwnHostMemory(const Operand* end) {
    const void* const pointer = end->endpoint.region.base;
    // Device memory that the host can reach is the CPU backend's, where no work is ever pending.
    if (FindProtected(pointer).value_or(MemoryType::Device) == MemoryType::Device) return;
    throw InvalidArgument(
        "plain pointers to host memory name no device, and so no default stream: pass a Stream, or "
        "the buffer of " +
        FormatAddress(pointer));
}

}  // namespace

void WaitForEnd(IBackend& backend, const Operand& end) {
    if (end.storage != nullptr) {
        end.storage->FinishStreams();
        end.storage->Acquire();
        return;
    }
    IBackend* const owner = end.endpoint.backend;
    DeviceContext::Of(owner != nullptr ? *owner : backend).GetDefaultStream()->Finish();
}

bool IsPageable(IBackend& backend, const Operand& end, std::size_t bytes) {
    if (end.endpoint.region.space != Space::Pageable || bytes == 0) return false;
    auto* const driver = backend.Find<IPointerImport>();
    return driver == nullptr ||
           driver->ClassifyHostRange(end.endpoint.region.Address(), bytes) == Space::Pageable;
}

Space GetRawSpace(IBackend& backend, const void* pointer) {
    RequireRunningProcess();
    const MemoryType type = FindProtected(pointer).value_or(MemoryType::Device);
    if (type == MemoryType::Device) return Space::Device;
    if (type == MemoryType::Shared) return Space::Pinned;
    // Coarse-grain SVM stays mapped unless a buffer hands it over.
    const bool mapped =
        DeviceContext::Of(backend).GetTraits().maps_coarse_memory && !backend.IsDivisible(type);
    return type == MemoryType::Host || mapped ? Space::Pageable : Space::Managed;
}

Operation::Operation(Operand* const* ends, std::size_t count, const StreamRef* stream)
    : ends_(ends), count_(count) {
    RequireRunningProcess();
    // A batch has looked at its plain pointers itself.
    if (count <= 2) IdentifyPlainPointers();
    for (Operand* const* end = ends; end != ends + count; ++end)
        pass_.Enter((*end)->endpoint.region.base);
    IBackend* const preferred = stream == nullptr ? nullptr : stream->GetBackend();
    const Operand* const leader = ChooseLeader(ends, count);
    channel_.blocking = stream == nullptr;
    channel_.backend = leader == nullptr ? nullptr : leader->endpoint.backend;
    if (preferred != nullptr) channel_.backend = preferred;
    if (channel_.backend == nullptr) {
        if (stream == nullptr || count == 0) return;
        if (!stream->IsDefault())
            throw InvalidArgument("a bare stream handle needs a buffer of the library at one end");
        if (count <= 2) std::for_each(ends, ends + count, RefuseOwnHostMemory);
        return;
    }

    if (stream != nullptr) {
        channel_.stream = stream->Resolve(*channel_.backend);
        timed_ = stream->IsTimed();
    } else {
        channel_.stream = DeviceContext::Of(*channel_.backend).GetDefaultStream();
        if (leader->storage != nullptr) HoldOwnStream(*leader->storage);
        RefuseInCapture(*channel_.stream, Uncapturable::BlockingCopy);
    }

    OrderAll();
    if (!channel_.blocking) {
        ForEachRange([&](Storage& storage, const CopiedRange& range) {
            storage.FollowCopies(*channel_.stream, range);
        });
    }
    for (std::size_t i = 0; i + 1 < count; i += 2) {
        Unalias(*ends[i], *ends[i + 1]);
        Unalias(*ends[i + 1], *ends[i]);
    }
}

void Operation::IdentifyPlainPointers() {
    for (std::size_t i = 0; i < count_; ++i) {
        Endpoint& end = ends_[i]->endpoint;
        const Endpoint& other = ends_[count_ - 1 - i]->endpoint;
        // The route of a copy to or from a GPU's memory asks that driver anyway.
        if (end.backend != nullptr ||
            (other.region.space == Space::Device && other.backend != nullptr &&
             ends_[count_ - 1 - i]->storage != nullptr &&
             KnowsAddresses(*other.backend, DeviceContext::Of(*other.backend).GetTraits()))) {
            continue;
        }
        end.backend = owners_.Find(end.region.base);
        if (end.backend != nullptr) end.region.space = Space::Device;
    }
}

/// Another thread may be destroying that stream. The buffer then moves to the default one.
void Operation::HoldOwnStream(Storage& storage) {
    DeviceContext::Of(*channel_.backend).ReleaseFinishedIfAny();  // which cannot run under a hold
    for (Backoff backoff;; backoff.Pause()) {
        channel_.stream = storage.GetOwnStream();
        if (!storage.GetDevice().CanUse(*channel_.stream))
            channel_.stream = storage.GetDevice().GetDefaultStream();
        hold_ = channel_.stream->TryHold();
        if (hold_) return;
    }
}

template <typename Visit>
void Operation::ForEachRange(Visit visit) const {
    for (const auto& [storage, range] : batch_ranges_) visit(*storage, range);
    if (count_ > 2) return;
    for (Operand* const* end = ends_; end != ends_ + count_; ++end) {
        if ((*end)->storage != nullptr) visit(*(*end)->storage, (*end)->range);
    }
}

void Operation::OrderAll() {
    if (count_ <= 2) {
        for (Operand* const* end = ends_; end != ends_ + count_; ++end) Order(**end);
        return;
    }
    struct Ordered {
        const Operand* first;
        std::array<CopiedRange, 2> ranges{{{kUnlimited, 0, false}, {kUnlimited, 0, true}}};
    };
    std::unordered_map<Storage*, Ordered> ordered;
    for (Operand* const* each = ends_; each != ends_ + count_; ++each) {
        Operand& end = **each;
        if (end.storage == nullptr) continue;
        const auto [known, fresh] = ordered.try_emplace(end.storage, Ordered{&end});
        if (fresh) Order(end);
        end.endpoint.stream = known->second.first->endpoint.stream;
        end.endpoint.region.space = known->second.first->endpoint.region.space;
        CopiedRange& around = known->second.ranges[end.range.written ? 1 : 0];
        around.begin = std::min(around.begin, end.range.begin);
        around.end = std::max(around.end, end.range.end);
    }
    for (const auto& [storage, known] : ordered) {
        for (const CopiedRange& range : known.ranges) {
            if (range.begin < range.end) batch_ranges_.emplace_back(storage, range);
        }
    }
}

Event Operation::Conclude(bool finished) {
    if (!channel_.stream) return {};
    if (channel_.blocking) {
        if (!finished) channel_.stream->FinishHeld();
        hold_ = {};  // Writing the trace may call the error handler.
        for (Operand* const* end = ends_; end != ends_ + count_; ++end) {
            if ((*end)->ends_loan && (*end)->storage->IsLent()) (*end)->storage->Wait();
        }
        return {};
    }
    Event done = channel_.stream->Record(timed_);
    ForEachRange([&](Storage& storage, const CopiedRange& range) {
        storage.NoteCopy(channel_.stream, range, done);
    });
    TellOtherDevices();
    return done;
}

/// A wait for a whole device misses this copy if another device runs it. So the copy joins the
/// device's pending releases, which whoever takes the pages of live blocks waits for as well.
void Operation::TellOtherDevices() const {
    IBackend* told = nullptr;
    for (Operand* const* end = ends_; end != ends_ + count_; ++end) {
        IBackend* const owner = (*end)->endpoint.backend;
        if (owner == nullptr || owner == channel_.backend || owner == told ||
            (*end)->endpoint.region.OnHost() || IsCapturing(*channel_.stream)) {
            continue;
        }
        FenceSet copied;
        copied.Add(Fence::After(channel_.stream));
        DeviceContext::Of(*owner).ReleaseAfter(std::move(copied), channel_.stream);
        told = owner;
    }
}

void Operation::Order(Operand& end) const {
    if (end.storage == nullptr) return;
    const bool local =
        end.endpoint.backend->GetNativeContext() == channel_.backend->GetNativeContext();
    if (local && end.storage->GetType() == MemoryType::Host && IsRegistered(*end.storage)) {
        end.endpoint.region.space = Space::Pinned;
    }
    // The host reads and writes memory that this driver has not pinned out of the stream's order.
    const bool by_host =
        end.endpoint.region.space == Space::Pageable || (end.endpoint.region.OnHost() && !local);
    if (channel_.blocking) {
        const std::shared_ptr<Timeline> own = end.storage->Join();
        if (own != channel_.stream || by_host) end.storage->GetDevice().FinishUnnamed(*own);
        if (!end.range.written && end.storage->IsLent()) end.storage->FenceIfExposed();
        // Reading a kernel's results is a wait for it. Writing its input is not.
        end.ends_loan = end.storage->GetType() == MemoryType::Device ? end.storage->Acquire()
                                                                     : !end.range.written;
    } else {
        if (by_host) end.storage->FinishStreams();
        end.storage->Use(channel_.stream);
        if (end.endpoint.region.OnHost()) end.storage->MarkHostSideBusy();
    }
    if (local) return;
    const TimelinePtr own = end.storage->GetOwnStream();
    if (end.storage->GetDevice().CanUse(*own)) end.endpoint.stream = own;
}

}  // namespace drv_gpu_lib::detail
