#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "DrvGPU/detail/order/timeline.hpp"
#include "DrvGPU/detail/pool/heap_nodes.hpp"

namespace drv_gpu_lib::detail {

/// What was freed on a bare handle since its last event. Only that stream may use these bytes. The
/// heap merges them with their neighbours, so they are listed here, to keep the rest usable by all.
class UncoveredFrees {
public:
    [[nodiscard]] bool IsEmpty() const noexcept { return count_ == 0; }
    [[nodiscard]] std::size_t GetBytes() const noexcept { return bytes_; }
    /// The newest ticket of those listed.
    [[nodiscard]] Ticket GetTicket() const noexcept { return ticket_; }

    /// False, with nothing changed, if the list is full or would have more than `most_bytes`.
    [[nodiscard]] bool TryAdd(const Range& range, Ticket ticket, std::size_t most_bytes) noexcept {
        const Span span{range.begin, range.End()};
        const bool again = count_ != 0 && spans_[count_ - 1].begin <= span.begin &&
                           span.end <= spans_[count_ - 1].end;
        if (!again) {
            if (count_ == spans_.size() || bytes_ + range.size > most_bytes) return false;
            spans_[count_++] = span;
            bytes_ += range.size;
        }
        ticket_ = ticket;
        return true;
    }

    void Clear() noexcept { count_ = bytes_ = 0; }

    /// The longest part of `range` that has none of the listed bytes.
    [[nodiscard]] Range FindCovered(const Range& range) const noexcept {
        std::array<Span, kMostSpans> inside{};
        const auto end = std::copy_if(
            spans_.begin(), spans_.begin() + static_cast<std::ptrdiff_t>(count_), inside.begin(),
            [&](const Span& span) { return span.begin < range.End() && range.begin < span.end; });
        std::sort(inside.begin(), end, [](Span a, Span b) { return a.begin < b.begin; });
        Range longest{range.begin, 0, range.zone};
        std::uintptr_t from = range.begin;
        const auto consider = [&](std::uintptr_t to) {
            if (to > from + longest.size) longest = {from, to - from, range.zone};
        };
        for (auto span = inside.begin(); span != end; ++span) {
            consider(span->begin);
            from = std::max(from, span->end);
        }
        consider(range.End());
        return longest;
    }

private:
    struct Span {
        std::uintptr_t begin;
        std::uintptr_t end;
    };
    /// An event for this many frees adds a few nanoseconds to each.
    static constexpr std::size_t kMostSpans = 64;

    std::size_t count_ = 0;
    std::size_t bytes_ = 0;
    Ticket ticket_ = 0;
    std::array<Span, kMostSpans> spans_{};
};

}  // namespace drv_gpu_lib::detail
