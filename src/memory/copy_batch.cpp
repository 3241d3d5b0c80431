#include <algorithm>
#include <cstdint>
#include <utility>

#include "DrvGPU/memory/copy.hpp"
#include "src/memory/foreign_copies.hpp"
#include "src/memory/ordering.hpp"

namespace drv_gpu_lib {
namespace {

/// One end of neighbouring items that name the same memory, which is looked up once for them all.
/// All plain pointers count as one memory.
template <typename HostPointer>
class SharedEnd {
public:
    SharedEnd(const Place<HostPointer>& first, detail::PoolPass& pass)
        : first_(first),
          pass_(pass),
          is_plain_(detail::IsPlainPointer(first)),
          capacity_(first.GetBuffer() != nullptr ? first.GetBuffer()->GetSize()
                                                 : detail::kLargestRequest) {}

    [[nodiscard]] bool Holds(const Place<HostPointer>& place) const noexcept {
        return place.GetBuffer() == first_.GetBuffer() &&
               place.GetBackend() == first_.GetBackend() &&
               (is_plain_ || place.GetPointer() == first_.GetPointer());
    }

    /// Checks an item's range, and gives its position: an offset, or a plain pointer's address.
    std::uint64_t Add(const Place<HostPointer>& place, std::size_t bytes) {
        if (place.GetBuffer() == nullptr && place.GetPointer() == nullptr) {
            static_cast<void>(detail::Resolve(place, bytes));  // which refuses any but an empty one
        }
        detail::CheckRange(place.GetOffset(), bytes, capacity_);
        detail::CheckRange(0, bytes, place.GetLimit());
        const std::size_t position =
            place.GetOffset() +
            (is_plain_ ? reinterpret_cast<std::uintptr_t>(place.GetPointer()) : 0);
        if (bytes != 0) {
            if (is_plain_) pass_.Enter(reinterpret_cast<const void*>(position));
            begin_ = std::min(begin_, position);
            end_ = std::max(end_, position + bytes);
        }
        return position;
    }

    /// The position of the lowest byte of all its items.
    [[nodiscard]] std::size_t GetBegin() const noexcept { return std::min(begin_, end_); }

    /// The range from there around them all.
    [[nodiscard]] detail::Operand Resolve() const {
        using Start = Place<HostPointer>;
        const std::size_t begin = GetBegin();
        if (is_plain_) return detail::Resolve(Start(reinterpret_cast<HostPointer>(begin)), 0);
        return detail::Resolve(
            first_.GetBuffer() != nullptr
                ? Start(*first_.GetBuffer(), begin)
                : Start(DevicePointer{*first_.GetBackend(), first_.GetPointer(), begin}),
            end_ - begin);
    }

private:
    const Place<HostPointer>& first_;
    detail::PoolPass& pass_;
    bool is_plain_;
    std::size_t capacity_;
    std::size_t begin_ = kUnlimited;
    std::size_t end_ = 0;
};

/// The items with their plain device pointers as DevicePointers. Empty if they have none.
std::vector<CopyItem> IdentifyAll(const std::vector<CopyItem>& items,
                                  detail::PointerOwners& owners) {
    const auto is_on_device = [&](const auto& place) {
        return detail::IsPlainPointer(place) && owners.Find(place.GetPointer()) != nullptr;
    };
    const auto has_any = [&](const CopyItem& item) {
        return is_on_device(item.dst) || is_on_device(item.src);
    };
    if (std::none_of(items.begin(), items.end(), has_any)) return {};
    std::vector<CopyItem> identified;
    identified.reserve(items.size());
    for (const CopyItem& item : items) {
        identified.push_back(
            {detail::Identify(item.dst, owners), detail::Identify(item.src, owners), item.bytes});
    }
    return identified;
}

Event CopyItems(const std::vector<CopyItem>& given, const StreamRef* stream) {
    detail::RequireRunningProcess();
    detail::PointerOwners owners;
    const std::vector<CopyItem> identified = IdentifyAll(given, owners);
    const std::vector<CopyItem>& items = identified.empty() ? given : identified;
    detail::PoolPass pass;
    std::vector<detail::Operand> ends;
    std::vector<detail::PieceRun> runs;
    std::vector<MovePiece> pieces;
    std::vector<const CopyItem*> foreign;
    pieces.reserve(items.size());
    for (auto item = items.begin(); item != items.end();) {
        const auto first_item = item;
        const std::size_t first = pieces.size();
        SharedEnd dst(item->dst, pass);
        SharedEnd src(item->src, pass);
        // Operation takes two ends for a single copy, and has stricter rules for its pointers.
        const auto limit = item == items.begin() ? item + 1 : items.end();
        for (; item != limit && dst.Holds(item->dst) && src.Holds(item->src); ++item) {
            const MovePiece piece{dst.Add(item->dst, item->bytes), src.Add(item->src, item->bytes),
                                  item->bytes};
            if (piece.bytes != 0) pieces.push_back(piece);
        }
        for (std::size_t i = first; i < pieces.size(); ++i) {
            pieces[i].dst -= dst.GetBegin();
            pieces[i].src -= src.GetBegin();
        }
        const bool to_foreign = ends.emplace_back(dst.Resolve()).foreign != nullptr;
        if (ends.emplace_back(src.Resolve()).foreign != nullptr || to_foreign) {
            pieces.resize(first);
            for (auto each = first_item; each != item; ++each) foreign.push_back(&*each);
        }
        runs.push_back({{}, {}, first, pieces.size() - first});
    }

    const auto copy_foreign = [&](detail::Timeline* after) {
        for (const CopyItem* const item : foreign) {
            if (item->bytes == 0) continue;
            if (after != nullptr) after->Finish();
            detail::CopyForeign(item->dst, detail::Resolve(item->dst, item->bytes), item->src,
                                detail::Resolve(item->src, item->bytes), item->bytes);
        }
    };
    Event done = detail::RunOrdered(ends, stream, [&](const detail::Channel& channel) {
        if (!channel.blocking) copy_foreign(channel.stream.get());
        for (std::size_t i = 0; i < runs.size(); ++i) {
            runs[i].dst = std::move(ends[2 * i].endpoint);
            runs[i].src = std::move(ends[(2 * i) + 1].endpoint);
        }
        runs.erase(std::remove_if(runs.begin(), runs.end(),
                                  [](const detail::PieceRun& run) { return run.count == 0; }),
                   runs.end());
        detail::EnqueueBatch(channel, runs, pieces);
    });
    // A blocking batch holds a stream, which the application's class might want to destroy.
    if (stream == nullptr) copy_foreign(nullptr);
    return done;
}

}  // namespace

void CopyBatch(const std::vector<CopyItem>& items) {
    CopyItems(items, nullptr);
}

Event CopyBatchAsync(const std::vector<CopyItem>& items, StreamRef stream) {
    return CopyItems(items, &stream);
}

}  // namespace drv_gpu_lib
