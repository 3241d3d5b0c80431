#include "src/transfer/stream_copy.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace drv_gpu_lib::detail {

#if defined(__x86_64__)
namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kPage = 4096;
// The hardware prefetcher follows one stream in each page, so several pages are read in turn.
constexpr std::size_t kPages = 8;

// NOLINTBEGIN(portability-simd-intrinsics): there is no portable form of a streaming store.
[[gnu::target("avx2")]] inline void StreamLine(char* dst, const char* src) noexcept {
    const auto* const from = reinterpret_cast<const __m256i*>(src);
    auto* const to = reinterpret_cast<__m256i*>(dst);
    const __m256i low = _mm256_loadu_si256(from);
    const __m256i high = _mm256_loadu_si256(from + 1);
    _mm256_stream_si256(to, low);
    _mm256_stream_si256(to + 1, high);
}

/// `dst` is aligned to a line, and `bytes` is a multiple of one.
[[gnu::target("avx2")]] void StreamLines(char* dst, const char* src, std::size_t bytes) noexcept {
    std::size_t done = 0;
    while (bytes - done >= kPage) {
        const std::size_t block = std::min(kPages, (bytes - done) / kPage) * kPage;
        for (std::size_t line = done; line < done + kPage; line += 2 * kLine) {
            for (std::size_t at = line; at < line + block; at += kPage) {
                StreamLine(dst + at, src + at);
                StreamLine(dst + at + kLine, src + at + kLine);
            }
        }
        done += block;
    }
    for (; done < bytes; done += kLine) StreamLine(dst + done, src + done);
    _mm_sfence();
}
// NOLINTEND(portability-simd-intrinsics)

}  // namespace
#endif

void StreamCopy(void* dst, const void* src, std::size_t bytes) noexcept {
#if defined(__x86_64__)
    if (bytes >= 16 * kLine && __builtin_cpu_supports("avx2")) {
        auto* const to = static_cast<char*>(dst);
        const auto* const from = static_cast<const char*>(src);
        const std::size_t head = (kLine - (reinterpret_cast<std::uintptr_t>(dst) % kLine)) % kLine;
        const std::size_t end = head + ((bytes - head) / kLine * kLine);
        std::memcpy(to, from, head);
        StreamLines(to + head, from + head, end - head);
        std::memcpy(to + end, from + end, bytes - end);
        return;
    }
#endif
    std::memcpy(dst, src, bytes);
}

}  // namespace drv_gpu_lib::detail
