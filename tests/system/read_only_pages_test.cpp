#include "src/system/read_only_pages.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <chrono>
#include <future>
#include <locale>
#include <string>

namespace drv_gpu_lib::test {
namespace {

/// As French writes numbers.
class SpacedThousands final : public std::numpunct<char> {
    char do_thousands_sep() const override { return ' '; }
    std::string do_grouping() const override { return "\3"; }
};

TEST(ReadOnlyPages, AreFoundWhateverTheProgramsLocale) {
    void* const pages = mmap(nullptr, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::locale before =
        std::locale::global(std::locale(std::locale::classic(), new SpacedThousands));
    const detail::ReadOnlyPages found(pages, 8192);
    std::locale::global(before);
    EXPECT_TRUE(found.CoversAll());
    EXPECT_FALSE(found.HasShared());
    munmap(pages, 8192);
}

TEST(ReadOnlyPages, AreFoundThoughAnotherThreadHasMadeThemWritableForAMoment) {
    void* const pages = mmap(nullptr, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::future<bool> found;
    detail::ReadOnlyPages(pages, 8192).WhileWritable([&] {
        found = std::async(std::launch::async,
                           [&] { return detail::ReadOnlyPages(pages, 4096).CoversAll(); });
        found.wait_for(std::chrono::milliseconds(100));
    });
    EXPECT_TRUE(found.get());
    munmap(pages, 8192);
}

}  // namespace
}  // namespace drv_gpu_lib::test
