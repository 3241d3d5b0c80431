#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <list>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/system/system.hpp"
#include "src/system/threads.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;
constexpr std::size_t kSmallPage = 4 * kKiB;

[[noreturn]] void ThrowHostExhausted(std::size_t bytes) {
    throw OutOfMemory("the host has no room for " + FormatBytes(bytes));
}

std::shared_ptr<void> MapAligned(std::size_t bytes, std::size_t alignment, int protection,
                                 int flags) {
    const std::size_t length = AlignUp(bytes, kSmallPage) + alignment;
    void* const base = mmap(nullptr, length, protection, kAnonymous | flags, -1, 0);
    if (base == MAP_FAILED) ThrowHostExhausted(bytes);
    std::shared_ptr<void> owner(base, [length](void* address) {
        if (!IsForkedChild()) munmap(address, length);
    });
    const auto begin = reinterpret_cast<std::uintptr_t>(base);
    void* const aligned = static_cast<std::byte*>(base) + (AlignUp(begin, alignment) - begin);
    return {owner, aligned};
}

}  // namespace

std::shared_ptr<void> AllocatePageable(std::size_t bytes, std::size_t alignment) {
    // The kernel may promise any amount, and kill the process when it is used.
    if (bytes > GetHostMemory()) ThrowHostExhausted(bytes);
    if (bytes >= kHugePage) {
        std::shared_ptr<void> mapped =
            MapAligned(bytes, std::max(alignment, kHugePage), PROT_READ | PROT_WRITE, 0);
        AdviseHugePages(mapped.get(), bytes);
        return mapped;
    }
    void* pointer = nullptr;
    if (posix_memalign(&pointer, alignment, bytes) != 0) ThrowHostExhausted(bytes);
    return {pointer, std::free};
}

bool AreAddressesLimited() noexcept {
    rlimit limit{};
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

std::shared_ptr<void> ReserveHostAddresses(std::size_t bytes) {
    return MapAligned(bytes, kHugePage, PROT_NONE, MAP_NORESERVE);
}

std::shared_ptr<void> CommitHostPages(void* address, std::size_t bytes) {
    if (mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0) ThrowHostExhausted(bytes);
    const auto decommit = [bytes](void* pages) {
        if (IsForkedChild()) return;
        madvise(pages, bytes, MADV_DONTNEED);
        mprotect(pages, bytes, PROT_NONE);
    };
    return {address, decommit};
}

void AdviseHugePages(void* address, std::size_t bytes) noexcept {
    const auto begin = reinterpret_cast<std::uintptr_t>(address);
    const std::size_t skipped = AlignUp(begin, kHugePage) - begin;
    if (bytes < skipped + kHugePage) return;
    madvise(static_cast<std::byte*>(address) + skipped, (bytes - skipped) & ~(kHugePage - 1),
            MADV_HUGEPAGE);
}

std::shared_ptr<void> AllocateToPin(std::size_t bytes, std::size_t alignment, bool in_children) {
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1
    constexpr std::size_t kShare = 4 * kHugePage;
    std::shared_ptr<void> pages = AllocatePageable(std::max(bytes, kHugePage), alignment);
    auto* const start = static_cast<char*>(pages.get());
    if (!in_children) {
        madvise(start, bytes, MADV_DONTFORK);
    } else if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
                    -1, 0) == MAP_FAILED) {
        ThrowHostExhausted(bytes);
    }
    std::atomic<std::size_t> next{0};
    const auto touch = [&] {
        for (std::size_t begin = next.fetch_add(kShare); begin < bytes;
             begin = next.fetch_add(kShare)) {
            const std::size_t size = std::min(bytes - begin, kShare);
            const auto touch_every = [&](std::size_t step) {
                for (std::size_t at = 0; at < size; at += step)
                    static_cast<volatile char*>(start)[begin + at] = 0;
            };
            // Shared pages become huge only on request, and only around one that is present.
            touch_every(kHugePage);
            if (in_children) madvise(start + begin, size, kCollapse);
            touch_every(kSmallPage);
        }
    };
    std::list<Thread> helpers;
    Succeeds([&] {  // With fewer threads it only takes longer.
        const std::size_t count = std::min<std::size_t>(GetUsableCores() * 3 / 4, bytes / kShare);
        for (std::size_t i = 1; i < count; ++i) helpers.emplace_back("drvgpu-touch", touch);
    });
    touch();
    helpers.clear();
    return pages;
}

}  // namespace drv_gpu_lib::detail
