#pragma once

#include <array>
#include <cstdint>

#include "DrvGPU/core/sizes.hpp"

namespace drv_gpu_lib::detail {

/// The heads of a heap's free lists, 32 for each doubling of size, and a two-level bitmap that
/// finds the next list with something in it in constant time.
class SizeBins {
public:
    static constexpr unsigned kCount = 896;

    [[nodiscard]] static unsigned Of(std::uint32_t units) noexcept {
        const unsigned shift = FloorLog2(units | 32U) - 5;
        return (shift * 32) + (units >> shift);
    }

    [[nodiscard]] std::uint32_t GetHead(unsigned bin) const noexcept { return heads_[bin]; }

    void Fill(unsigned bin, std::uint32_t head) noexcept {
        heads_[bin] = head;
        words_[bin / 64] |= std::uint64_t{1} << (bin % 64);
        summary_ |= 1U << (bin / 64);
    }

    /// `head` is 0 if the list is now empty.
    void Replace(unsigned bin, std::uint32_t head) noexcept {
        heads_[bin] = head;
        std::uint64_t& word = words_[bin / 64];
        word &= ~(std::uint64_t{head == 0 ? 1U : 0U} << (bin % 64));
        summary_ &= ~((word == 0 ? 1U : 0U) << (bin / 64));
    }

    /// The first bin from `bin` on that is not empty, or kCount. `bin` is at most kCount.
    [[nodiscard]] unsigned FindFrom(unsigned bin) const noexcept {
        const std::uint64_t rest = words_[bin / 64] >> (bin % 64);
        if (rest != 0) return bin + static_cast<unsigned>(__builtin_ctzll(rest));
        const unsigned later = summary_ & (~1U << (bin / 64));
        if (later == 0) return kCount;
        const auto word = static_cast<unsigned>(__builtin_ctz(later));
        return (word * 64) + static_cast<unsigned>(__builtin_ctzll(words_[word]));
    }

    /// Calls `visit(head)` for each list from `bin` on that is not empty, until it gives false.
    template <typename Visit>
    void ForEachFrom(unsigned bin, Visit visit) const {
        unsigned word = bin / 64;
        std::uint64_t bits = words_[word] & (~std::uint64_t{0} << (bin % 64));
        for (unsigned later = summary_ & (~1U << word);; later &= later - 1) {
            for (; bits != 0; bits &= bits - 1) {
                if (!visit(heads_[(word * 64) + static_cast<unsigned>(__builtin_ctzll(bits))]))
                    return;
            }
            if (later == 0) return;
            word = static_cast<unsigned>(__builtin_ctz(later));
            bits = words_[word];
        }
    }

    /// The last bin that is not empty, or 0, which always is.
    [[nodiscard]] unsigned FindLast() const noexcept {
        if (summary_ == 0) return 0;
        const unsigned word = FloorLog2(summary_);
        return (word * 64) + FloorLog2(words_[word]);
    }

private:
    unsigned summary_ = 0;
    std::array<std::uint64_t, (kCount / 64) + 1> words_{};
    std::array<std::uint32_t, kCount> heads_{};
};

}  // namespace drv_gpu_lib::detail
