#include "src/system/records.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <set>
#include <thread>
#include <vector>

namespace drv_gpu_lib::test {
namespace {

TEST(Records, LieOnFewPagesAndKeepTheirContentsWhileOthersComeAndGo) {
    constexpr std::size_t kCount = 10'000;
    std::vector<unsigned char*> records(kCount);
    const auto take = [&](std::size_t index) {
        records[index] = static_cast<unsigned char*>(detail::TakeRecord());
        std::memset(records[index], static_cast<int>(index % 251), detail::kRecordBytes);
    };
    std::set<std::uintptr_t> pages;
    for (std::size_t i = 0; i < kCount; ++i) {
        take(i);
        pages.insert(reinterpret_cast<std::uintptr_t>(records[i]) / 4096);
    }
    EXPECT_LE(pages.size(), 2 * kCount * detail::kRecordBytes / 4096);

    // Whole slabs of the first half become unused, and single records of the second.
    const auto goes = [](std::size_t index) { return index < kCount / 2 || index % 3 != 0; };
    std::thread([&] {
        for (std::size_t i = 0; i < kCount; ++i) {
            if (goes(i)) detail::ReturnRecord(records[i]);
        }
    }).join();
    detail::FreeSpareRecords();
    for (std::size_t i = 0; i < kCount; ++i) {
        if (goes(i)) take(i);
    }

    EXPECT_EQ(std::set(records.begin(), records.end()).size(), kCount);
    for (std::size_t i = 0; i < kCount; ++i) {
        EXPECT_EQ(records[i][0], i % 251);
        EXPECT_EQ(records[i][detail::kRecordBytes - 1], i % 251);
        detail::ReturnRecord(records[i]);
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
