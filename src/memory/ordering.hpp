#pragma once

#include <memory>
#include <type_traits>

#include "DrvGPU/memory/place.hpp"
#include "DrvGPU/transfer/engine.hpp"

namespace drv_gpu_lib::detail {

/// An end of a copy, checked and looked up.
struct End {
    Storage* storage = nullptr;
    /// A buffer of a class that is not ours, and the offset in it. `endpoint` is then unused.
    IMemoryBuffer* foreign = nullptr;
    std::size_t offset = 0;
    Endpoint endpoint;
};

/// How a copy reaches a raw allocation, which may be of any type.
[[nodiscard]] Space GetRawSpace(IBackend& backend, const void* pointer);

/// Throws InvalidArgument unless `span` bytes can be at the place.
template <typename HostPointer>
[[nodiscard]] End Resolve(const Place<HostPointer>& place, std::size_t span) {
    End end;
    if (IMemoryBuffer* const buffer = place.GetBuffer()) {
        CheckRange(place.GetOffset(), span, buffer->GetSize());
        CheckRange(0, span, place.GetLimit());
        end.storage = GetStorage(*buffer);
        if (end.storage == nullptr) return {nullptr, buffer, place.GetOffset(), {}};
        end.endpoint.backend = &end.storage->GetBackend();
        end.endpoint.region = end.storage->GetRegion() + place.GetOffset();
        return end;
    }
    if (span != 0 && place.GetPointer() == nullptr) {
        throw InvalidArgument("the pointer for " + std::to_string(span) + " bytes is null");
    }
    CheckRange(place.GetOffset(), span, kLargestRequest);
    CheckRange(0, span, place.GetLimit());
    end.endpoint.backend = place.GetBackend();
    const Space space = place.GetBackend() == nullptr
                            ? Space::Pageable
                            : GetRawSpace(*place.GetBackend(), place.GetPointer());
    end.endpoint.region = {space, place.GetPointer(), place.GetOffset()};
    return end;
}

/// Picks the stream for an operation on some ends, and orders it after their earlier users.
class Operation {
public:
    /// The two ends of each copy come side by side. `stream` is null for a blocking operation.
    Operation(End* const* ends, std::size_t count, const StreamRef* stream);

    /// Calls `work(channel)`, which may give true if it has finished the stream. Then it waits, or
    /// records the event that it returns.
    template <typename Work>
    Event Run(Work work) {
        try {
            bool finished = false;
            if constexpr (std::is_void_v<decltype(work(channel_))>) {
                work(channel_);
            } else {
                finished = work(channel_);
            }
            if (!channel_.stream) return {};
            if (!channel_.blocking) return Event(channel_.stream->GetQueue().Record(timed_));
            if (!finished) channel_.stream->FinishUncaptured();
            return {};
        } catch (...) {
            // What was enqueued may be using the caller's memory.
            if (channel_.stream) Succeeds([&] { channel_.stream->Finish(); });
            throw;
        }
    }

private:
    void OrderAll(End* const* ends, std::size_t count) const;
    void Order(End& end) const;

    Channel channel_;
    bool timed_ = false;
};

}  // namespace drv_gpu_lib::detail
