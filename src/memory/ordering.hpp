#pragma once

#include <array>
#include <memory>
#include <type_traits>
#include <vector>

#include "DrvGPU/memory/place.hpp"
#include "DrvGPU/memory/read_only.hpp"
#include "src/core/pool_gate.hpp"
#include "src/core/suspended_ranges.hpp"
#include "src/order/copy_log.hpp"
#include "src/order/moves.hpp"
#include "src/order/open_backends.hpp"
#include "src/transfer/engine.hpp"

namespace drv_gpu_lib::detail {

/// An end of a copy, checked and looked up.
struct Operand {
    Storage* storage = nullptr;
    /// A buffer of a class that is not ours, for which `endpoint` is unused.
    IMemoryBuffer* foreign = nullptr;
    /// The bytes of the buffer, of either kind.
    CopiedRange range;
    Endpoint endpoint;
    /// Whether the end of a blocking operation is also that of a loan of the buffer.
    bool ends_loan = false;
};

/// How a copy reaches a raw allocation, which may be of any type.
[[nodiscard]] Space GetRawSpace(IBackend& backend, const void* pointer);

/// Whether the place is a pointer alone, which names no buffer and no device.
template <typename HostPointer>
[[nodiscard]] bool IsPlainPointer(const Place<HostPointer>& place) noexcept {
    return place.GetBuffer() == nullptr && place.GetBackend() == nullptr;
}

/// Throws InvalidArgument unless `span` bytes can be at the place.
template <typename HostPointer>
[[nodiscard]] Operand Resolve(const Place<HostPointer>& place, std::size_t span) {
    Operand end;
    if (IMemoryBuffer* const buffer = place.GetBuffer()) {
        CheckRange(place.GetOffset(), span, buffer->GetSize());
        CheckRange(0, span, place.GetLimit());
        if constexpr (std::is_same_v<HostPointer, void*>) RequireWritable(*buffer);
        end.storage = GetStorage(*buffer);
        end.range = {place.GetOffset(), place.GetOffset() + span,
                     std::is_same_v<HostPointer, void*>};
        if (end.storage == nullptr) return {nullptr, buffer, end.range, {}};
        RequirePresent(end.storage->GetBlock().pointer);
        end.endpoint.backend = &end.storage->GetBackend();
        end.endpoint.region = end.storage->GetRegion() + place.GetOffset();
        return end;
    }
    if (span != 0 && place.GetPointer() == nullptr) {
        throw InvalidArgument("the pointer for " + std::to_string(span) + " bytes is null");
    }
    CheckRange(place.GetOffset(), span, kLargestRequest);
    CheckRange(0, span, place.GetLimit());
    RequirePresent(place.GetPointer());
    end.endpoint.backend = place.GetBackend();
    const Space space = place.GetBackend() == nullptr
                            ? Space::Pageable
                            : GetRawSpace(*place.GetBackend(), place.GetPointer());
    end.endpoint.region = {space, place.GetPointer(), place.GetOffset()};
    return end;
}

/// Waits for the streams of a buffer; for any other end, for the default stream of its backend, or
/// else of `backend`.
void WaitForEnd(IBackend& backend, const Operand& end);

/// Whether the host itself has to move the bytes of an end, so that a copy of it cannot be
/// asynchronous.
[[nodiscard]] bool IsPageable(IBackend& backend, const Operand& end, std::size_t bytes);

/// The same place, but a DevicePointer if it is a plain pointer to a device's memory.
template <typename HostPointer>
[[nodiscard]] Place<HostPointer> Identify(const Place<HostPointer>& place, PointerOwners& owners) {
    IBackend* const owner = IsPlainPointer(place) ? owners.Find(place.GetPointer()) : nullptr;
    if (owner == nullptr) return place;
    return Place<HostPointer>(DevicePointer{*owner, place.GetPointer(), place.GetOffset()})
        .Limit(place.GetLimit());
}

/// Picks the stream for an operation on some ends, and orders it after their earlier users.
class Operation {
public:
    /// The two ends of each copy come side by side. `stream` is null for a blocking operation.
    Operation(Operand* const* ends, std::size_t count, const StreamRef* stream);

    /// Calls `work(channel)`, which may give true if it has finished the stream. Then it waits, or
    /// records the event that it returns.
    template <typename Work>
    Event Run(Work work) {
        return FinishIfThrows(channel_.stream.get(), [&] {
            const TracedCopy traced(channel_.backend, channel_.stream.get(), channel_.blocking);
            if constexpr (std::is_void_v<decltype(work(channel_))>) {
                work(channel_);
                return Conclude(/*finished=*/false);
            } else {
                return Conclude(work(channel_));
            }
        });
    }

private:
    void IdentifyPlainPointers();
    void HoldOwnStream(Storage& storage);
    void OrderAll();
    void TellOtherDevices() const;
    void Order(Operand& end) const;
    [[nodiscard]] Event Conclude(bool finished);
    /// Calls `visit(storage, range)` for what the operation reads and writes of each buffer.
    template <typename Visit>
    void ForEachRange(Visit visit) const;

    Operand* const* ends_;
    std::size_t count_;
    PointerOwners owners_;
    PoolPass pass_;
    Channel channel_;
    Timeline::Hold hold_;  // for a stream that the caller did not name
    bool timed_ = false;
    /// For a batch: one range around all that it reads of a buffer, and one around all it writes.
    std::vector<std::pair<Storage*, CopiedRange>> batch_ranges_;
};

template <std::size_t kCount, typename Work>
Event RunOrdered(const std::array<Operand*, kCount>& ends, const StreamRef* stream, Work work) {
    return Operation(ends.data(), ends.size(), stream).Run(work);
}

template <typename Work>
Event RunOrdered(std::vector<Operand>& ends, const StreamRef* stream, Work work) {
    std::vector<Operand*> pointers;
    pointers.reserve(ends.size());
    for (Operand& end : ends) pointers.push_back(&end);
    return Operation(pointers.data(), pointers.size(), stream).Run(work);
}

}  // namespace drv_gpu_lib::detail
