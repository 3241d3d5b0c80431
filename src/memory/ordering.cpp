#include "src/memory/ordering.hpp"

#include <algorithm>
#include <unordered_map>

namespace drv_gpu_lib::detail {
namespace {

/// The end whose backend does the work unless a Stream names one: best one with device memory.
End* ChooseLeader(End* const* ends, std::size_t count) {
    End* leader = nullptr;
    for (End* const* end = ends; end != ends + count; ++end) {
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

/// The library's own memory, passed as a plain pointer, has lost its device. Refuses it where that
/// would crash, or skip the order that the caller asked for.
void CheckPlainPointer(const End& end, const Channel& channel) {
    const void* const pointer = end.endpoint.region.base;
    if (end.endpoint.backend != nullptr || pointer == nullptr) return;
    if (channel.backend != nullptr && channel.backend->IsDivisible(MemoryType::Device)) return;
    const std::optional<MemoryType> type = FindProtected(pointer);
    if (type == MemoryType::Device) {
        throw InvalidArgument(FormatAddress(pointer) +
                              " is Device memory: pass its buffer, or a DevicePointer");
    }
    if (type && channel.backend == nullptr && !channel.blocking) {
        throw InvalidArgument(
            "plain pointers name no device, and so no default stream: pass a "
            "Stream, or the buffer of " +
            FormatAddress(pointer));
    }
}

/// If `other` names the bytes of a mapped Shared buffer by their handle, it gets their host address
/// instead, so that an overlap is seen.
void Unalias(const End& shared, End& other) {
    if (shared.storage == nullptr || !shared.endpoint.region.OnHost() ||
        other.endpoint.region.space != Space::Device) {
        return;
    }
    const Block& block = shared.storage->GetBlock();
    if (block.handle == nullptr) return;
    const Position start = Locate(shared.endpoint.backend, {Space::Device, block.handle, 0});
    const Position place = Locate(other.endpoint.backend, other.endpoint.region);
    if (place.object != start.object) return;
    other.endpoint.region = {Space::Pinned, block.pointer, place.begin - start.begin};
}

}  // namespace

Space GetRawSpace(IBackend& backend, const void* pointer) {
    RequireRunningProcess();
    const MemoryType type = FindProtected(pointer).value_or(MemoryType::Device);
    if (type == MemoryType::Device) return Space::Device;
    if (type == MemoryType::Shared) return Space::Pinned;
    // Coarse-grain SVM stays mapped unless a buffer hands it over.
    const bool mapped = backend.Find<IHandleImport>() != nullptr && !backend.IsDivisible(type);
    return type == MemoryType::Host || mapped ? Space::Pageable : Space::Managed;
}

Operation::Operation(End* const* ends, std::size_t count, const StreamRef* stream) {
    RequireRunningProcess();
    IBackend* const preferred = stream == nullptr ? nullptr : stream->GetBackend();
    const End* const leader = ChooseLeader(ends, count);
    channel_.blocking = stream == nullptr;
    channel_.backend = leader == nullptr ? nullptr : leader->endpoint.backend;
    if (preferred != nullptr) channel_.backend = preferred;
    // A batch says that its plain pointers are host memory, and is spared the look-ups.
    if (count <= 2)
        std::for_each(ends, ends + count, [&](End* end) { CheckPlainPointer(*end, channel_); });
    if (channel_.backend == nullptr) {
        if (stream == nullptr || stream->IsDefault() || count == 0) return;
        throw InvalidArgument("a bare stream handle needs a buffer of the library at one end");
    }

    if (stream != nullptr) {
        channel_.stream = stream->Resolve(*channel_.backend);
        timed_ = stream->IsTimed();
    } else {
        channel_.stream = leader->storage != nullptr ? leader->storage->GetHome()
                                                     : BackendStreams::Default(*channel_.backend);
        if (channel_.stream->GetQueue().IsCapturing()) {
            throw InvalidArgument("a blocking copy would break a graph capture");
        }
    }

    OrderAll(ends, count);
    for (std::size_t i = 0; i + 1 < count; i += 2) {
        Unalias(*ends[i], *ends[i + 1]);
        Unalias(*ends[i + 1], *ends[i]);
    }
}

void Operation::OrderAll(End* const* ends, std::size_t count) const {
    if (count <= 2) {
        for (End* const* end = ends; end != ends + count; ++end) Order(**end);
        return;
    }
    std::unordered_map<const Storage*, const End*> ordered;
    for (End* const* end = ends; end != ends + count; ++end) {
        if ((*end)->storage == nullptr) continue;
        const auto [first, fresh] = ordered.try_emplace((*end)->storage, *end);
        if (fresh) Order(**end);
        (*end)->endpoint.stream = first->second->endpoint.stream;
        (*end)->endpoint.region.space = first->second->endpoint.region.space;
    }
}

void Operation::Order(End& end) const {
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
        const std::shared_ptr<Timeline> home = end.storage->Join();
        if (home != channel_.stream || by_host) home->Finish();
    } else {
        if (by_host) end.storage->Wait();
        end.storage->Use(channel_.stream);
        if (end.endpoint.region.OnHost()) end.storage->MarkHostSideBusy();
    }
    if (!local) end.endpoint.stream = end.storage->GetHome();
}

}  // namespace drv_gpu_lib::detail
